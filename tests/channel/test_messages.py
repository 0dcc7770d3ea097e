"""Frames carry typed messages, and anything else is refused."""

import pytest

from spectre_ray.channel.messages import Ask, Close, FrameError, Lost, Open, Reply, decode, encode
from spectre_ray.engine.plan import Draft, Proposal
from spectre_ray.engine.request import Sampling

MESSAGES = [
    Open(1, [5, 6], 9, Sampling(0.8, 0.9, 40, seed=-7), True, b"salt"),
    Ask(1, 2, 9, [7], [8, 9], 4),
    Reply(1, 2, 12, Draft([5], [Proposal([5, 6], [0.1, 0.9])]), 0.01, 0.02),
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
        Reply(1, 1, 0, Draft(), float("nan"), 0),
    ],
)
def test_values_out_of_bounds_are_refused(message):
    with pytest.raises(FrameError, match="malformed"):
        decode(encode(message))
