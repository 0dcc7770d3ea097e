"""Turns a description of traffic into arrivals; the same seed gives the same ones."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct, structs

from spectre_ray.tools import ToolError

MAX_ARRIVALS = 1_000_000

Positive = Annotated[float, Meta(gt=0)]
NotNegative = Annotated[float, Meta(ge=0)]
TokenCount = Annotated[int, Meta(ge=1)]


class Arrival(Struct, frozen=True):
    at_s: float
    model: str  # empty in a trace that names none
    prompt_tokens: int
    answer_tokens: int


class Burst(Struct, frozen=True, forbid_unknown_fields=True):
    """`rate` more requests a second, for a while."""

    at_s: NotNegative
    duration_s: Positive
    rate: Positive


class Poisson(Struct, frozen=True, kw_only=True, tag="poisson", forbid_unknown_fields=True):
    """One rate is steady; several are a ramp through evenly spaced points."""

    rates: Annotated[list[NotNegative], Meta(min_length=1)]
    duration_s: Positive
    bursts: list[Burst] = []
    prompt_tokens: TokenCount = 64
    answer_tokens: TokenCount = 64


class TraceReplay(Struct, frozen=True, kw_only=True, tag="replay", forbid_unknown_fields=True):
    """A trace from its second `start_s`, for `duration_s` seconds of the run."""

    trace: str
    start_s: NotNegative = 0.0
    duration_s: Positive | None = None
    time_scale: Positive = 1.0  # multiplies times: 2 is half the rate
    length_scale: Positive = 1.0
    sample: Annotated[float, Meta(gt=0, le=1)] = 1.0  # the share of the requests kept
    max_prompt_tokens: TokenCount | None = None
    max_answer_tokens: TokenCount | None = None


class Traffic(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    source: Poisson | TraceReplay
    models: list[str] = []  # most popular first; none leaves the choice to the trace
    zipf: NotNegative = 1.0  # the share of the model of rank k goes as 1 / k**zipf
    seed: Annotated[int, Meta(ge=0)] = 0


def schedule(traffic: Traffic, trace: Sequence[Arrival] = ()) -> list[Arrival]:
    """The arrivals in order of time. A replay needs its `trace`, from `load_trace`."""
    # A stream each, so that another list of models leaves the times as they were.
    timing, choosing = np.random.default_rng(traffic.seed).spawn(2)
    source = traffic.source
    if isinstance(source, Poisson):
        lengths = source.prompt_tokens, source.answer_tokens
        entries = [Arrival(at_s, "", *lengths) for at_s in _poisson_times(source, timing)]
    else:
        entries = _replayed(source, trace, timing)
    if not entries:
        raise ToolError("no request arrives; raise the rate, the duration or the sample")
    if not traffic.models:
        if not entries[0].model:
            raise ToolError("the traffic names no model; list the models, most popular first")
        return entries
    weights = [rank**-traffic.zipf for rank in range(1, len(traffic.models) + 1)]
    ranks = choosing.choice(len(weights), len(entries), p=np.divide(weights, sum(weights)))
    return [
        structs.replace(entry, model=traffic.models[rank])
        for entry, rank in zip(entries, ranks, strict=True)
    ]


def fitted(traffic: Traffic, trace: Sequence[Arrival]) -> Traffic:
    """A window ends with its trace, or the silence after it would dilute every rate."""
    source = traffic.source
    if isinstance(source, Poisson) or not (trace and source.duration_s):
        return traffic
    if source.duration_s <= (trace[-1].at_s - source.start_s) * source.time_scale:
        return traffic
    return structs.replace(traffic, source=structs.replace(source, duration_s=None))


def duration_of(traffic: Traffic, arrivals: Sequence[Arrival]) -> float:
    """The seconds over which requests are offered."""
    return traffic.source.duration_s or arrivals[-1].at_s


def _poisson_times(source: Poisson, rng: np.random.Generator) -> list[float]:
    """Draw at the peak rate, and keep each arrival by the rate at its moment."""
    peak, end_s = max(source.rates), source.duration_s
    most = peak * end_s + sum(burst.rate * burst.duration_s for burst in source.bursts)
    if most > MAX_ARRIVALS:
        raise ToolError(
            f"the traffic has up to {most:.3g} requests and the limit is {MAX_ARRIVALS:,}; "
            "lower the rate or the duration"
        )
    times = rng.uniform(0, end_s, rng.poisson(peak * end_s))
    rates = np.interp(times, np.linspace(0, end_s, len(source.rates)), source.rates)
    parts = [times[rng.uniform(0, peak, len(times)) < rates]]
    for burst in source.bursts:
        count = rng.poisson(burst.rate * burst.duration_s)
        parts.append(burst.at_s + rng.uniform(0, burst.duration_s, count))
    return sorted(at_s for part in parts for at_s in part.tolist() if at_s < end_s)


def _replayed(
    source: TraceReplay, trace: Sequence[Arrival], rng: np.random.Generator
) -> list[Arrival]:
    if trace and source.start_s > trace[-1].at_s:
        raise ToolError(
            f"the replay starts at {source.start_s:g} s and {source.trace} "
            f"ends at {trace[-1].at_s:g} s; start earlier"
        )

    def scaled(tokens: int, most: int | None) -> int:
        wanted = max(1, round(tokens * source.length_scale))
        return min(wanted, most or wanted)

    entries = []
    for entry, draw in zip(trace, rng.random(len(trace)), strict=True):
        at_s = (entry.at_s - source.start_s) * source.time_scale
        if 0 <= at_s < (source.duration_s or np.inf) and draw < source.sample:
            prompt_tokens = scaled(entry.prompt_tokens, source.max_prompt_tokens)
            answer_tokens = scaled(entry.answer_tokens, source.max_answer_tokens)
            entries.append(Arrival(at_s, entry.model, prompt_tokens, answer_tokens))
    return entries
