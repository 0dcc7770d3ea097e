"""What a run earned and what hardware it spent, as pure functions of its record."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping

from msgspec import Struct

from spectre_ray.tools.bench.stats import ratio
from spectre_ray.tools.bench.traffic.figures import by_model, is_good, spans
from spectre_ray.tools.bench.traffic.result import ANY_MODEL, Outcome, Price, Request, Run

HOUR_S = 3600


class Economics(Struct, frozen=True, kw_only=True):
    """A device is a GPU or, in a fleet that has none, a replica."""

    on_gpus: bool
    device_hours: float | None  # None if the fleet's status was never read
    # The parts of it in which a model had no request of its own, and so could have slept.
    drafting_only_hours: float | None
    idle_hours: float | None
    revenue: float | None  # None without prices
    revenue_by_model: dict[str, float]
    good_revenue: float | None  # from the requests that met the target
    revenue_per_device_1000_s: float | None
    good_revenue_per_device_1000_s: float | None
    unpriced: list[str]


def economics_of(run: Run) -> Economics:
    """Every model's requests earn and every replica costs, the tail's as much as the head's."""
    prices, requests = run.settings.prices, by_model(run)
    on_gpus = any(r.gpus for s in run.snapshots for r in (s.models or {}).values())
    device_s, drafting_s, idle_s = _device_seconds(run, on_gpus) or (None, None, None)
    earned = {model: revenue_of(own, prices) for model, own in requests.items() if prices}
    revenue = sum(earned.values()) if prices else None
    good = (request for request in run.requests if is_good(request, run.settings.target))
    good_revenue = revenue_of(good, prices) if prices else None
    thousands_s = ratio(device_s, 1000)
    return Economics(
        on_gpus=on_gpus,
        device_hours=ratio(device_s, HOUR_S),
        drafting_only_hours=ratio(drafting_s, HOUR_S),
        idle_hours=ratio(idle_s, HOUR_S),
        revenue=revenue,
        revenue_by_model=earned,
        good_revenue=good_revenue,
        revenue_per_device_1000_s=ratio(revenue, thousands_s),
        good_revenue_per_device_1000_s=ratio(good_revenue, thousands_s),
        unpriced=[model for model in earned if model not in prices and ANY_MODEL not in prices],
    )


def revenue_of(requests: Iterable[Request], prices: Mapping[str, Price]) -> float:
    """Only a whole answer is paid for."""
    total = 0.0
    for request in requests:
        price = prices.get(request.model) or prices.get(ANY_MODEL)
        if price and request.outcome is Outcome.OK:
            total += request.prompt_tokens * price.input + request.answer_tokens * price.output
    return total / 1e6


def _device_seconds(run: Run, on_gpus: bool) -> tuple[float, float, float] | None:
    """In all; of models that only drafted; and of models that did nothing."""
    if not (covered := list(spans(run))):
        return None
    requests = by_model(run)
    busy = {model: _Busy(own) for model, own in requests.items()}
    never = _Busy([])
    total_s = drafting_s = idle_s = 0.0
    for start_s, end_s, snapshot in covered:
        drafters = {pair.drafter for pair in snapshot.pairings if pair.count}
        for model, replicas in (snapshot.models or {}).items():
            devices = replicas.total * (replicas.gpus if on_gpus else 1)
            own = busy.get(model, never)
            free_s = max(0.0, end_s - start_s - (own.until(end_s) - own.until(start_s)))
            total_s += devices * (end_s - start_s)
            if model in drafters:
                drafting_s += devices * free_s
            else:
                idle_s += devices * free_s
    return total_s, drafting_s, idle_s


class _Busy:
    """The time in which at least one of some requests was in flight."""

    def __init__(self, requests: Iterable[Request]) -> None:
        self._starts, self._ends, self._before = [0.0], [0.0], [0.0]
        for start_s, end_s in sorted((r.at_s, r.at_s + r.latency_s) for r in requests):
            if start_s > self._ends[-1]:
                self._before.append(self._before[-1] + self._ends[-1] - self._starts[-1])
                self._starts.append(start_s)
                self._ends.append(end_s)
            self._ends[-1] = max(self._ends[-1], end_s)

    def until(self, at_s: float) -> float:
        index = bisect_right(self._starts, at_s) - 1
        return self._before[index] + min(at_s, self._ends[index]) - self._starts[index]
