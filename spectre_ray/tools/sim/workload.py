"""The requests that every arm of a scenario or a study gets, and what they are judged by."""

from collections.abc import Collection
from pathlib import Path

from msgspec.structs import replace

from spectre_ray.config.validation import ConfigError
from spectre_ray.tools.sim.documents import WorkloadKeys
from spectre_ray.tools.traffic.record import RunSettings, TokenPrice
from spectre_ray.tools.traffic.schedule import (
    Arrival,
    Poisson,
    TraceReplay,
    duration_of,
    fitted,
    schedule,
)
from spectre_ray.tools.traffic.trace import load_trace

_LONGEST_S = 7 * 24 * 3600


class Workload:
    """A `trace` takes the place of Poisson traffic.

    `named` and `prices` are the keys' own, spelt out model by model.
    """

    def __init__(
        self,
        keys: WorkloadKeys,
        trace: Path | None,
        models: Collection[str],
        named: list[str],
        prices: dict[str, TokenPrice],
    ) -> None:
        source, entries = keys.traffic.source, []
        if trace:
            replay = TraceReplay(trace="") if isinstance(source, Poisson) else source
            source = replace(replay, trace=str(trace))
            entries = load_trace(trace, replay.time_scale)
        elif isinstance(source, TraceReplay):
            raise ConfigError("traffic.source has no `rates`; add them, or give --trace")
        named = named or ([] if entries and entries[0].model else list(models))
        self.traffic = fitted(replace(keys.traffic, source=source, models=named), entries)
        self._entries, self._target, self._prices = entries, keys.latency_target, prices

        arrivals = schedule(self.traffic, entries)
        if unknown := {arrival.model for arrival in arrivals}.difference(models):
            raise ConfigError(
                f"the trace names {min(unknown)!r}, which is no model; "
                "add it, or list traffic.models to deal the requests out anew"
            )
        if (duration_s := duration_of(self.traffic, arrivals)) > _LONGEST_S:
            alone = ", with no `rates` beside it" * bool(trace)
            raise ConfigError(
                f"the traffic lasts {duration_s:g} s; "
                f"set traffic.source.duration_s to at most {_LONGEST_S}{alone}"
            )

    def draw(self, label: str, seed: int) -> tuple[RunSettings, list[Arrival]]:
        """A seed always gives the same requests."""
        traffic, target = replace(self.traffic, seed=seed), self._target
        settings = RunSettings(label=label, traffic=traffic, target=target, prices=self._prices)
        return settings, schedule(traffic, self._entries)
