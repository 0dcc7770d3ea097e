"""Frames carry typed messages, and anything else is refused."""

import math

import numpy as np
import pytest
from msgspec import msgpack
from msgspec.structs import replace

from spectre_ray.channel.messages import (
    GRADES,
    MAX_FRAME_BYTES,
    PROTOCOL_VERSION,
    Close,
    FrameError,
    Lost,
    Ready,
    Spelling,
    decode,
    encode,
    grades_of,
)
from spectre_ray.engine.request import Sampling
from spectre_ray.engine.slots import MAX_REQUESTS, MAX_RUN
from tests.channel.frames import ask, contents, cutoff, ints, opening, reply, tokens

Q = [(5, 0.1), (6, 0.9)]
MESSAGES = [
    opening(1, [5, 6], position=9, sampling=Sampling(0.8, 0.9, 40, seed=-7), cache_salt=b"salt"),
    opening(1, [5], propose=True, int8=True),
    ask([513, 2], 9, 4, [7], [8, 9], round=2),
    ask([1], 9, 4, [7], cutoff=cutoff(3, 0.5, 0.1, 0.2)),
    ask([1], 9, 0),
    reply([1], [[5]], Q),
    reply([1], [[5, 6]], spelling=Spelling(tokens(2, 0), b"ab")),
    reply([1, 2], [[5], [6, 7]], grades=np.array([7, 0, 1, 2], np.uint8)),
    Close(ints(1, 2)),
    Ready(ints(1, 2), ints(9, 12), 0.001),
    Ready(ints(), ints()),
    Lost(ints(1)),
]


@pytest.mark.parametrize("message", MESSAGES, ids=lambda message: type(message).__name__)
def test_a_whole_frame_decodes_and_no_part_of_one_does(message):
    frame = encode(message)
    assert contents(decode(frame)) == contents(message)
    for length in range(len(frame)):
        with pytest.raises(FrameError):
            decode(frame[:length])


UNSOUND = {
    "no context": opening(1, []),
    "a negative token in a context": opening(1, [-1]),
    "more context than positions": opening(1, [5, 6], position=1),
    "a negative session": opening(-1, [5]),
    "top_p": opening(1, [5], sampling=Sampling(top_p=1.5)),
    "no rows": ask([], 0, 1),
    "a row twice": ask([1, 1 + MAX_REQUESTS], 0, 1),
    "rows out of order": ask([2, 1], 0, 1),
    "a short column": ask([1, 2], 0, 1, bases=ints(0)),
    "a negative base": ask([1], -1, 1),
    "a base past every position": ask([1], 2**31, 1),
    "counts whose sum overflows": replace(ask(range(4), 0, 1), committed=ints(*[2**62] * 4)),
    "a negative token": ask([1], 0, 1, [-1]),
    "a token too few": ask([1], 0, 1, [5, 6], tokens=tokens(5)),
    "a token too many": ask([1], 0, 1, tokens=tokens(5)),
    "too many drafts": ask([1], 0, MAX_RUN + 1),
    "too many assumed": ask([1], 0, 1, [], [5] * (MAX_RUN + 1)),
    "drafts for some rows": ask([1, 2], 0, 1, counts=ints(1, 0)),
    "a cutoff and no grades": ask([1], 0, 1, cutoff=cutoff(), graded=False),
    "a grade too few": ask([1], 0, 1, cutoff=replace(cutoff(), chances=np.ones(GRADES - 1))),
    "a chance above one": ask([1], 0, 1, cutoff=cutoff(chance=1.5)),
    "a chance of nan": ask([1], 0, 1, cutoff=cutoff(chance=math.nan)),
    "a price of nan": ask([1], 0, 1, cutoff=cutoff(step_price=math.nan)),
    "no steps": ask([1], 0, 1, cutoff=cutoff(steps=0)),
    "a reply for no rows": replace(reply([1], [[5]]), sessions=ints(), counts=ints()),
    "an empty draft": reply([1, 2], [[5], []]),
    "a draft past its row": reply([1], [[5]], counts=ints(2)),
    "too long a draft": reply([1], [[5] * (MAX_RUN + 1)]),
    "a ragged table": reply([1, 2], [[5], [6]], tokens=tokens(5, 6, 7)),
    "a negative draft": reply([1], [[-1]]),
    "a grade short": reply([1], [[5, 6]], grades=np.zeros(1, np.uint8)),
    "no such grade": reply([1], [[5]], grades=np.array([GRADES], np.uint8)),
    "a time of nan": reply([1], [[5]], busy_s=math.nan),
    "a proposal short": reply([1], [[5]], Q, proposal_tokens=tokens(5, 6)),
    "a proposal of nan": reply([1], [[5]], [(5, math.nan)]),
    "a negative proposal": reply([1], [[5]], [(5, 1.5), (6, -0.5)]),
    "a spelling short": reply([1], [[5, 6]], spelling=Spelling(tokens(2), b"ab")),
    "a spelling past its text": reply([1], [[5]], spelling=Spelling(tokens(3), b"ab")),
    "a negative spelling": ask([1], 0, 1, [5, 6], spelling=Spelling(tokens(3, -1), b"ab")),
    "closing nothing": Close(ints()),
    "a position short": Ready(ints(1, 2), ints(9)),
    "more lost than slots": Lost(np.arange(MAX_REQUESTS + 1)),
}


@pytest.mark.parametrize("fault", UNSOUND)
def test_values_out_of_bounds_are_refused(fault):
    with pytest.raises(FrameError, match="malformed"):
        decode(encode(UNSOUND[fault]))


NOT_ARRAYS = {
    "a part of an entry": msgpack.encode(bytes(7)),
    "a list": msgpack.encode([1]),
    "text": msgpack.encode("8 bytes."),
    "nothing": msgpack.encode(None),
    "an extension": msgpack.encode(msgpack.Ext(1, bytes(8))),
    "a map with a map for a key": b"\x81\x80\x01",
    "a time past the calendar": b"\xc7\x0c\xff" + bytes(4) + b"\x7f" * 8,
    "lists without end": b"\x91" * 100_000,
}


@pytest.mark.parametrize("value", NOT_ARRAYS)
def test_anything_else_in_an_arrays_place_is_refused(value):
    head = bytes([PROTOCOL_VERSION]) + b"\x92" + msgpack.encode("Lost")
    assert decode(head + msgpack.encode(bytes(8))).sessions.tolist() == [0]
    with pytest.raises(FrameError, match="malformed"):
        decode(head + NOT_ARRAYS[value])


def test_the_largest_reply_fits_a_frame():
    frame = encode(reply(range(MAX_REQUESTS), [[5] * MAX_RUN] * MAX_REQUESTS, Q))
    assert len(frame) <= MAX_FRAME_BYTES
    assert decode(frame).shape == (MAX_REQUESTS, 32)


def test_confidences_from_0_to_1_take_every_grade_in_order():
    grades = grades_of(np.linspace(0, 1, 1001)).tolist()
    assert grades == sorted(grades)
    assert set(grades) == set(range(GRADES))


def test_one_more_token_is_worth_its_reach_above_the_price_of_its_place():
    chances, shares = np.array([0.2, 0.9, *[0] * 6]), np.array([0.5, 0.5, *[0] * 6])
    rule = replace(cutoff(token_price=0.19), chances=chances, shares=shares)
    grades = np.array([[0, 0], [1, 0], [1, 1], [1, 0]], np.uint8)

    worth = rule.worth(grades, counts=ints(0, 1, 2, 2))

    assert worth == pytest.approx([(0.01 + 0.71) / 2, (0.81 - 0.19) / 2, (0.729 - 0.19) / 2, 0])
