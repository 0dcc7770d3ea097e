"""What a pass costs, by the shape of its plan, and what the host adds around it."""

import re
from bisect import bisect_left
from collections.abc import Mapping
from itertools import pairwise
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from spectre_ray.engine.plan import Plan, Shape

SHORTEST_PASS_S, LONGEST_PASS_S = 1e-6, 600
MOST_PASS_TOKENS = 1_000_000
MOST_CONTEXT_S = 0.01

PassSeconds = Annotated[float, Meta(ge=SHORTEST_PASS_S, le=LONGEST_PASS_S)]
ContextSeconds = Annotated[float, Meta(ge=0, le=MOST_CONTEXT_S)]
HostSeconds = Annotated[float, Meta(ge=0, le=1)]
Point = tuple[Annotated[int, Meta(ge=1, le=MOST_PASS_TOKENS)], PassSeconds]

_TIMING = re.compile(r"\s*([0-9]{1,6})\s*[:=]\s*([0-9]+\.?[0-9]*|\.[0-9]+)\s*(?:ms)?\s*")


class CostError(Exception):
    """Costs that cannot be used. The message names the cause."""


class PassCosts(Struct, frozen=True, forbid_unknown_fields=True):
    """Of one set of weights on one device."""

    points: list[Point]
    """Tokens in a pass with no context, and its seconds. Straight lines join and continue them."""

    context_s: ContextSeconds = 0.0  # for each token of KV that is read
    attention_s: ContextSeconds = 0.0  # for each pair of a token and a token of its context
    head_share: Annotated[float, Meta(ge=0, lt=1)] = 0.0  # of a token's work; prefill skips it

    def __post_init__(self) -> None:
        sizes = [tokens for tokens, _ in self.points]
        if len(sizes) < 2 or any(a >= b for a, b in pairwise(sizes)):
            raise ValueError(f"passes of {sizes} tokens are timed; give two or more rising sizes")

    def seconds(self, shape: Shape) -> float:
        points = self.points
        index = min(max(1, bisect_left(points, (shape.tokens,))), len(points) - 1)
        (fewer, fewer_s), (more, more_s) = points[index - 1 : index + 1]
        slope = (more_s - fewer_s) / (more - fewer)
        if shape.tokens > more:
            slope, fewer, fewer_s = max(0.0, slope), more, more_s
        weights_s = fewer_s + slope * max(0.0, shape.tokens - fewer)
        return weights_s + self.context_s * shape.context + self.attention_s * shape.attention

    def plan_seconds(self, plan: Plan) -> float:
        """Of its first pass, and of each further step of its chains."""
        counts, ends = plan.counts, plan.starts + plan.counts
        tokens = float(counts.sum() - self.head_share * (counts - plan.picks).sum())
        first = Shape(tokens, int(ends.sum()), float(counts @ (plan.starts + (counts + 1) / 2)))
        if (longest := plan.steps.max()) == 1:
            return self.seconds(first)
        further = np.arange(1, longest)[:, None]
        is_going = plan.steps > further
        steps = zip(
            is_going.sum(1).tolist(), (is_going * (ends + further)).sum(1).tolist(), strict=True
        )
        return self.seconds(first) + sum(self.seconds(Shape(rows, kv, kv)) for rows, kv in steps)


class Costs(Struct, frozen=True, forbid_unknown_fields=True):
    """Of one model, from a profile, typed timings or a roofline."""

    exact: PassCosts
    assumptions: str  # a phrase that says where the figures come from
    on_gpu: bool = False  # which sets the engine's default limits
    int8: PassCosts | None = None  # of a drafter's copy, if it keeps one

    def seconds(self, plan: Plan) -> float:
        copy = self.int8 if plan.int8 else None
        return (copy or self.exact).plan_seconds(plan)


class Host(Struct, frozen=True, forbid_unknown_fields=True):
    """Python's time that no pass hides, and the channel's."""

    round_s: HostSeconds = 4e-4  # for a target's round, and for a drafter's step or chain of steps
    row_s: HostSeconds = 2e-6
    drafted_row_s: HostSeconds = 2e-6  # more for a row that verifies a draft
    latency_s: HostSeconds = 4e-4  # of a message, one way

    @property
    def assumptions(self) -> str:
        return (
            f"{self.round_s * 1e3:g} ms a round, {self.row_s * 1e3:g} ms a row, "
            f"{self.drafted_row_s * 1e3:g} ms more for a row with a draft, "
            f"and {self.latency_s * 1e3:g} ms a message"
        )

    def seconds(self, plan: Plan) -> float:
        drafted = int(np.count_nonzero(plan.picks > 1))
        return self.round_s + self.row_s * len(plan.slots) + self.drafted_row_s * drafted


def typed(pass_ms: Mapping[int, float], *, on_gpu: bool, context_us: float = 0.0) -> Costs:
    """From milliseconds by the tokens in a pass, and microseconds for each token of context."""
    timings = sorted(pass_ms.items())
    spelt = ", ".join(f"{ms:g} ms for {tokens}" for tokens, ms in timings)
    if len(timings) < 2 or timings[0][0] != 1:
        raise CostError(f"the timings are {spelt}; give one for 1 token, and at least one more")
    if timings[-1][0] > MOST_PASS_TOKENS:
        raise CostError(f"the timings are {spelt}; time at most {MOST_PASS_TOKENS:,} tokens")
    if not all(SHORTEST_PASS_S <= ms / 1e3 <= LONGEST_PASS_S for _, ms in timings):
        raise CostError(
            f"the timings are {spelt}; "
            f"use {SHORTEST_PASS_S * 1e3:g} to {LONGEST_PASS_S * 1000:,} ms"
        )
    if not 0 <= context_us / 1e6 <= MOST_CONTEXT_S:
        raise CostError(f"context_us is {context_us:g}; use 0 to {MOST_CONTEXT_S * 1e6:,.0f}")
    if any(later < 0.8 * earlier for (_, earlier), (_, later) in pairwise(timings)):
        raise CostError(
            f"the timings are {spelt}; they must not fall by over a fifth, "
            "so give each whole pass's time, not a token's"
        )
    context = f"{context_us:g} microseconds a token" if context_us else "nothing"
    return Costs(
        PassCosts([(tokens, ms / 1e3) for tokens, ms in timings], context_us / 1e6),
        f"typed timings of a pass by its tokens ({spelt}), with context costing {context}",
        on_gpu,
    )


def parse_timings(text: str) -> dict[int, float]:
    """Reads "1:18,8:19,64:25" as milliseconds by tokens."""
    timings: dict[int, float] = {}
    for part in text.split(","):
        if not (found := _TIMING.fullmatch(part)) or int(found[1]) in timings:
            raise CostError(
                f"{part!r} is not a new TOKENS:MILLISECONDS pair; write them as 1:18,8:19.5,64:25"
            )
        timings[int(found[1])] = float(found[2])
    return timings
