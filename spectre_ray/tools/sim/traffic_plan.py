"""The keys that a scenario and a study share, and their traffic joined with its trace."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace
from pydantic import BeforeValidator, PlainValidator

from spectre_ray.config.validation import ConfigError, unknown_key
from spectre_ray.emulation.costs import Host
from spectre_ray.tools.traffic.record import Slo, TokenPrice
from spectre_ray.tools.traffic.schedule import (
    Arrival,
    Poisson,
    TraceReplay,
    Traffic,
    duration_of,
    fitted,
    schedule,
)
from spectre_ray.tools.traffic.trace import load_trace

_LONGEST_S = 7 * 24 * 3600


def _struct(kind: Any) -> PlainValidator:
    """For a section that `spectre bench` or a profile defines, in msgspec."""

    def convert(value: Any) -> Any:
        if isinstance(value, dict) and (fault := unknown_key(value, kind.__struct_fields__)):
            raise ValueError(fault)
        if key := _not_finite(value):
            raise ValueError(f"{key.lstrip('.')} is not finite; use a number")
        try:
            return msgspec.convert(value, kind, strict=False)
        except msgspec.ValidationError as error:
            cause, _, key = str(error).replace("`", "").partition(" - at $")
            raise ValueError(f"{key.lstrip('.')}: {cause}" if key else cause) from None

    return PlainValidator(convert)


def _not_finite(value: Any, key: str = "", depth: int = 4) -> str | None:
    """msgspec takes infinity for a positive number, and would read it from a word too."""
    if not isinstance(value, dict | list):
        return key if str(value).lower().lstrip("+-") in ("inf", "infinity", "nan") else None
    if key == ".models":
        return None
    steps = value.items() if isinstance(value, dict) else enumerate(value)
    found = (_not_finite(each, f"{key}.{step}", depth - 1) for step, each in steps if depth)
    return next(filter(None, found), None)


def _untagged_source(traffic: Any) -> Any:
    """The source says by its keys which kind it is, and a trace's path comes from the command."""
    if not (isinstance(traffic, dict) and isinstance(source := traffic.get("source"), dict)):
        return traffic
    if "trace" in source:
        raise ValueError("source.trace is not a key; give the trace with --trace")
    trace_keys = (
        key for key in TraceReplay.__struct_fields__ if key not in Poisson.__struct_fields__
    )
    if "rates" in source and (key := next((key for key in trace_keys if key in source), None)):
        raise ValueError(
            f"source has `rates`, for Poisson traffic, and `{key}`, for a trace; "
            f"drop `{key}`, or keep only a trace's keys and give --trace"
        )
    poisson, replay = set(Poisson.__struct_fields__), set(TraceReplay.__struct_fields__) - {"trace"}
    if fault := unknown_key(source, sorted(poisson | replay)):
        raise ValueError(f"source: {fault}")
    is_poisson = source.keys() - replay
    kind = {"type": "poisson"} if is_poisson else {"type": "replay", "trace": ""}
    return traffic | {"source": kind | source}


TrafficKeys = Annotated[Traffic, _struct(Traffic), BeforeValidator(_untagged_source)]
SloKeys = Annotated[Slo, _struct(Slo)]
HostKeys = Annotated[Host, _struct(Host)]
Prices = dict[str, Annotated[TokenPrice, _struct(TokenPrice)]]


@dataclass(frozen=True)
class TrafficPlan:
    traffic: Traffic
    trace: list[Arrival]

    @classmethod
    def of(
        cls, traffic: Traffic, trace: Path | None, models: Collection[str], key: str
    ) -> "TrafficPlan":
        """A trace takes the place of Poisson traffic. `key` is where the file has its traffic."""
        source, entries = traffic.source, []
        if trace:
            replay = TraceReplay(trace="") if isinstance(source, Poisson) else source
            source = replace(replay, trace=str(trace))
            entries = load_trace(trace, replay.time_scale)
        elif isinstance(source, TraceReplay):
            raise ConfigError(f"{key}.source has no `rates`; add them, or give --trace")

        names = traffic.models or ([] if entries and entries[0].model else list(models))
        plan = cls(fitted(replace(traffic, source=source, models=names), entries), entries)
        traffic, arrivals = plan.draw(traffic.seed)
        if unknown := {arrival.model for arrival in arrivals}.difference(models):
            raise ConfigError(
                f"the trace names {min(unknown)!r}, which is no model; "
                f"add it, or list {key}.models to deal the requests out anew"
            )
        if (duration_s := duration_of(traffic, arrivals)) > _LONGEST_S:
            alone = ", with no `rates` beside it" * bool(trace)
            raise ConfigError(
                f"the traffic lasts {duration_s:g} s; "
                f"set {key}.source.duration_s to at most {_LONGEST_S}{alone}"
            )
        return plan

    def draw(self, seed: int) -> tuple[Traffic, list[Arrival]]:
        traffic = replace(self.traffic, seed=seed)
        return traffic, schedule(traffic, self.trace)
