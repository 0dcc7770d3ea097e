"""Messages from plain lists, and a way to compare them."""

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple, replace

from spectre_ray.channel.messages import GRADES, Ask, Cutoff, Open, Reply
from spectre_ray.engine.plan import PROPOSAL_TOKENS
from spectre_ray.engine.request import Sampling


def ints(*values):
    return np.array(values, np.int64)


def tokens(*values):
    return np.array(values, np.int32)


def opening(session, context, **fields):
    return replace(Open(session, tokens(*context), len(context), Sampling(), False, b""), **fields)


def ask(sessions, base, count, committed=(), assumed=(), **fields):
    """Of round 1, and the same for each of the sessions."""
    values = base, len(committed), len(assumed), count
    columns = [np.full(len(sessions), value, np.int64) for value in values]
    run = tokens(*[*committed, *assumed] * len(sessions))
    return replace(Ask(1, ints(*sessions), *columns, run, "cutoff" in fields), **fields)


def cutoff(steps=1, chance=0.5, token_price=0.0, step_price=0.0):
    """Every grade has the same chance."""
    return Cutoff(
        steps, np.full(GRADES, chance), np.full(GRADES, 1 / GRADES), token_price, step_price
    )


def reply(sessions, drafts, proposal=None, **fields):
    """Of round 1. `proposal` has the pairs of a token and its chance, for every position."""
    width = max(map(len, drafts))
    table = tokens(*(token for draft in drafts for token in [*draft, *[0] * width][:width]))
    counts, grades = ints(*map(len, drafts)), np.zeros(len(table), np.uint8)
    message = Reply(1, ints(*sessions), counts, table, grades, 0.01, 0.01)
    if proposal:
        best, chances = zip(*proposal, *[(0, 0.0)] * (PROPOSAL_TOKENS - len(proposal)), strict=True)
        message = replace(
            message,
            proposal_tokens=np.tile(tokens(*best), len(table)),
            proposal_chances=np.tile(np.array(chances, np.float64), len(table)),
        )
    return replace(message, **fields)


def contents(value):
    """In a form that `==` can compare."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.tolist()
    return (type(value), *map(contents, astuple(value))) if isinstance(value, Struct) else value
