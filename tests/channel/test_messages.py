"""Frames carry typed messages, and anything else is refused."""

import pytest

from spectre_ray.channel.messages import (
    Ask,
    Close,
    Cutoff,
    FrameError,
    Lost,
    Open,
    Reply,
    decode,
    encode,
)
from spectre_ray.engine.plan import Draft, Proposal
from spectre_ray.engine.request import Sampling

CHANCES = [0.1, 0.2, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9]
MESSAGES = [
    Open(1, [5, 6], 9, Sampling(0.8, 0.9, 40, seed=-7), True, b"salt"),
    Ask(1, 2, 9, [7], [8, 9], 4),
    Reply(1, 2, 12, Draft([5], [Proposal([5, 6], [0.1, 0.9])]), 0.01, 0.02),
    Open(1, [5], 1, Sampling(), False, b"", int8=True),
    Ask(1, 2, 9, [7], [], 4, Cutoff(CHANCES, [0.1, 0.2], guesses=1)),
    Reply(1, 2, 12, Draft([5], [], [0.7]), 0.01, 0.02),
    Close(1),
    Lost(1),
]


@pytest.mark.parametrize("message", MESSAGES, ids=lambda message: type(message).__name__)
def test_a_whole_frame_decodes_and_no_part_of_one_does(message):
    frame = encode(message)
    assert decode(frame) == message
    for length in range(len(frame)):
        with pytest.raises(FrameError):
            decode(frame[:length])


@pytest.mark.parametrize(
    "message",
    [
        Open(1, [], 0, Sampling(), False, b""),
        Open(1, [-1], 1, Sampling(), False, b""),
        Open(1, [5], 1, Sampling(top_p=1.5), False, b""),
        Ask(1, 1, 0, [2**31], [], 1),
        Ask(1, 1, 0, [], [], 65),
        Ask(1, 1, 0, [], [], 1, Cutoff(CHANCES[1:], [])),
        Ask(1, 1, 0, [], [], 1, Cutoff(CHANCES, [], guesses=2)),
        Reply(1, 1, 0, Draft([5], [], [float("nan")]), 0, 0),
        Reply(1, 1, 0, Draft(), float("nan"), 0),
    ],
)
def test_values_out_of_bounds_are_refused(message):
    with pytest.raises(FrameError, match="malformed"):
        decode(encode(message))


@pytest.mark.parametrize("guess", [[], [0.0]], ids=["a repair", "a look-ahead"])
@pytest.mark.parametrize(
    ("confidences", "ends"),
    [
        ([], False),  # the first token is drafted whatever its floor
        ([0.7], False),  # a reach of 0.5
        ([0.6], True),  # 0.3
        ([0.7, 1.0], False),  # 0.45
        ([0.7, 0.7], True),  # 0.25
        ([1.0, 1.0, 1.0], True),  # no floors are left
    ],
)
def test_a_cutoff_ends_a_draft_whose_reach_is_below_the_next_floor(guess, confidences, ends):
    assert Cutoff(CHANCES, [1.0, 0.4, 0.3], len(guess)).ends(guess + confidences) is ends
