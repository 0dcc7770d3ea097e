"""The traffic that a scenario or a study describes, joined with its trace."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from spectre_ray.config.validation import ConfigError
from spectre_ray.tools.bench.traffic.schedule import (
    Arrival,
    Poisson,
    Replay,
    Traffic,
    duration_of,
    fitted,
    schedule,
)
from spectre_ray.tools.bench.traffic.trace import Entry, load_trace

_LONGEST_S = 7 * 24 * 3600


@dataclass(frozen=True)
class Offer:
    traffic: Traffic
    trace: list[Entry]

    @classmethod
    def of(cls, traffic: Traffic, trace: Path | None, models: Collection[str], key: str) -> "Offer":
        """A trace takes the place of Poisson traffic. `key` is where the file has its traffic."""
        source, entries = traffic.source, []
        if trace:
            replay = Replay(trace="") if isinstance(source, Poisson) else source
            source = replace(replay, trace=str(trace))
            entries = load_trace(trace, replay.time_scale)
        elif isinstance(source, Replay):
            raise ConfigError(f"{key}.source has no `rates`; add them, or give --trace")

        names = traffic.models or ([] if entries and entries[0].model else list(models))
        offer = cls(fitted(replace(traffic, source=source, models=names), entries), entries)
        traffic, arrivals = offer.draw(traffic.seed)
        if unknown := {arrival.model for arrival in arrivals}.difference(models):
            raise ConfigError(
                f"the trace names {min(unknown)!r}, which is no model; "
                f"add it, or list {key}.models to deal the requests out anew"
            )
        if (duration_s := duration_of(traffic, arrivals)) > _LONGEST_S:
            raise ConfigError(
                f"the traffic lasts {duration_s:g} s; "
                f"set {key}.source.duration_s to at most {_LONGEST_S}"
                + ", with no `rates` beside it"
                * bool(trace)
            )
        return offer

    def draw(self, seed: int) -> tuple[Traffic, list[Arrival]]:
        traffic = replace(self.traffic, seed=seed)
        return traffic, schedule(traffic, self.trace)
