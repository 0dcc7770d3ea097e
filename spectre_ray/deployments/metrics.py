"""The replicas' and the router's metrics, for Ray's exporter. docs/operations.md describes each.

No label holds a request's text or another replica's id, so a replica's series are bounded by the
number of models. The engine process does none of this: it all comes from what it sends anyway.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from statistics import fmean

from ray.util import metrics

from spectre_ray.controller.breaker import BreakerState
from spectre_ray.deployments.names import model_of_replica
from spectre_ray.engine.request import Output
from spectre_ray.router.reports import Profile
from spectre_ray.speculation.ledger import COPYING
from spectre_ray.worker.status import Borrowed, Status

_FIRST_TOKEN_S = [0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120]
_INTER_TOKEN_S = [0.002, 0.004, 0.007, 0.01, 0.015, 0.025, 0.04, 0.06, 0.1, 0.15, 0.25, 0.5, 1, 2.5]
_TOKENS_PER_SAMPLE = 16  # of that histogram, which has no way to count many at once
_FRESH_S = 10.0  # after which an estimate is not set again, so that Ray's exporter drops it
_REMEMBERED_S, _MOST_REMEMBERED = 3600.0, 4096  # outside targets

_GAUGES = {
    "emulated": "1 if the replica's device is emulated, and so its other figures are",
    "running_requests": "Requests in the batch",
    "waiting_requests": "Requests in the queue",
    "kv_cache_usage_ratio": "Share of the KV pool that live requests and sessions hold",
    "draft_sessions": "Targets' requests that this replica drafts for",
    "speed_up_ratio": "Estimated decode speed over that of plain decoding",
    "pairings": "Drafters that this replica borrows, by the state of their breaker",
    "pairing_rollback_ratio": "r",
    "pairing_rollback_threshold_ratio": "r*",
    "pairing_accepted_length": "L",
    "pairing_target_pass_seconds": "T_T",
    "pairing_draft_step_seconds": "T_D",
    "model_state": "1 for the state that the model is in",
    "replica_price_per_hour": "From gpu_prices",
}
_COUNTERS = {
    "requests": "Answers that have ended, by outcome",
    "prompt_tokens": "Prompt tokens taken in",
    "cached_prompt_tokens": "Prompt tokens found in the prefix cache",
    "generated_tokens": "Tokens committed",
    "busy_seconds": "The engine's time, by whom it worked for",
    "draft_wait_seconds": "Time between the passes of rounds that had a drafter",
    "pairing_drafted_tokens": "Draft tokens verified",
    "pairing_accepted_tokens": "Draft tokens accepted",
    "pairing_rounds": "Rounds, by mode",
    "pairing_missed_deadlines": "Deadlines that the drafter missed",
    "pairing_breaker_trips": "Times that the breaker opened",
    "ledger_plain_seconds": "What the rounds with drafts would have taken without, by estimate",
    "ledger_target_seconds": "What the rounds with drafts took",
    "ledger_drafter_seconds": "The drafter's time in steps for this model",
}
_MODEL_STATES = ("ready", "starting", "asleep")
_OUTCOMES = ("stop", "length", "error", "cancelled")


def label(name: str) -> str:
    """Ray takes only ASCII."""
    return name.encode("ascii", "backslashreplace").decode()


def _gauge(name: str, labels: tuple[str, ...]) -> metrics.Gauge:
    return metrics.Gauge(f"spectre_{name}", _GAUGES[name], labels)


def _is_fresh(idle_s: float | None) -> bool:
    return idle_s is not None and idle_s < _FRESH_S


class _Counter(metrics.Counter):
    def add(self, amount: float, tags: dict[str, str]) -> None:
        """Unlike `inc` it takes zero. Prometheus sees no rise in a series that is born above it."""
        self._record(amount, tags)


class Refusals:
    """A replica's, or a gateway's."""

    def __init__(self, owner: str) -> None:
        self._tags = {"replica": label(owner), "outcome": "refused"}
        self._counter = _Counter("spectre_requests", _COUNTERS["requests"], ("model", *self._tags))

    def count(self, model: str, is_refused: bool) -> None:
        self._counter.add(is_refused, {"model": label(model)} | self._tags)


class FleetMetrics:
    """The router's: for a model that may have no replica, and for targets outside Ray."""

    def __init__(self) -> None:
        self._state = _gauge("model_state", ("model", "state"))
        self._price = _gauge("replica_price_per_hour", ("model",))
        self._outside: dict[str, tuple[Metrics, float]] = {}  # by id, with when it last reported

    def record_outside(self, profile: Profile, status: Status, now: float) -> None:
        """It is remembered through a silence, or its totals would be counted twice."""
        if profile.id not in self._outside:
            recent = [each for each in self._outside.items() if now < each[1][1] + _REMEMBERED_S]
            self._outside = dict(recent[-_MOST_REMEMBERED:])
            self._outside[profile.id] = Metrics(profile.model, profile.id, is_emulated=False), now
        its_own, _ = self._outside.pop(profile.id)
        self._outside[profile.id] = its_own, now
        its_own.record(status)

    def record(self, states: Mapping[str, str], prices: Mapping[str, float | None]) -> None:
        for model, state in states.items():
            tags = {"model": label(model)}
            self._price.set(prices.get(model), tags)
            for each in _MODEL_STATES:
                self._state.set(int(each == state), tags | {"state": each})


class Metrics:
    def __init__(self, model: str, replica_id: str, is_emulated: bool) -> None:
        self._is_emulated = is_emulated
        self._tags = {"model": label(model), "replica": label(replica_id)}
        self._first_token = self._histogram("time_to_first_token_seconds", _FIRST_TOKEN_S)
        self._inter_token = self._histogram("inter_token_seconds", _INTER_TOKEN_S)
        self._until_sample = 0  # tokens, of any request
        self._gauges: dict[str, metrics.Gauge] = {}
        self._counters: dict[str, _Counter] = {}
        self._totals: dict[str, dict[tuple[str, ...], float]] = {}  # by lease id, or "" for own
        self._drafters: set[str] = set()  # the models that it has ever borrowed
        for outcome in _OUTCOMES:
            self._count("requests", 0, outcome=outcome)
        for name in ("prompt_tokens", "cached_prompt_tokens", "generated_tokens"):
            self._count(name, 0)

    async def timed(
        self, outputs: AsyncGenerator[Output, None], arrived_at: float, is_resumed: bool
    ) -> AsyncGenerator[Output, None]:
        """Passes a request's outputs on. An output's tokens share the wait for it equally."""
        last_at, outcome = None, "error"
        try:
            async with aclosing(outputs):
                async for output in outputs:
                    now, count = time.monotonic(), len(output.tokens)
                    if last_at is not None:
                        for _ in range(self._until_sample, count, _TOKENS_PER_SAMPLE):
                            self._inter_token.observe((now - last_at) / count, self._tags)
                        self._until_sample = (self._until_sample - count) % _TOKENS_PER_SAMPLE
                    elif not is_resumed:
                        self._first_token.observe(now - arrived_at, self._tags)
                        self._count("prompt_tokens", output.usage.prompt_tokens)
                        self._count("cached_prompt_tokens", output.usage.cached_tokens)
                    self._count("generated_tokens", count)
                    last_at, outcome = now, output.finish_reason or "error"
                    yield output
        except (asyncio.CancelledError, GeneratorExit):
            outcome = "cancelled" if outcome == "error" else outcome
            raise
        finally:
            self._count("requests", 1, outcome=outcome)

    def record(self, status: Status) -> None:
        self._set("emulated", int(self._is_emulated))
        self._set("running_requests", status.running)
        self._set("waiting_requests", status.waiting)
        if status.kv_blocks:  # an outside target's are not known
            self._set("kv_cache_usage_ratio", status.kv_blocks_used / status.kv_blocks)
        self._set("draft_sessions", status.draft_sessions)
        self._set("speed_up_ratio", status.speed_up if _is_fresh(status.idle_s) else None)
        self._follow_total("", "busy_seconds", status.own_s, work="own")
        self._follow_total("", "busy_seconds", status.lent_s, work="draft")
        self._follow_total("", "draft_wait_seconds", status.waits.wait_s)
        self._record_ledger(status)

        by_model = defaultdict(list)
        for borrowed in status.borrowed:
            by_model[label(model_of_replica(borrowed.lease.drafter))].append(borrowed)
        self._drafters |= by_model.keys()
        for drafter in self._drafters:
            self._record_pairings(status, drafter, by_model[drafter])
        for ended in self._totals.keys() - {"", *(each.lease.id for each in status.borrowed)}:
            del self._totals[ended]

    def _record_ledger(self, status: Status) -> None:
        """A counter cannot fall, so the saving, which can, is the difference of two."""
        for drafter, account in status.accounts.items():
            labels = {
                "drafter": label(drafter),
                "source": "copy" if drafter == COPYING else "drafter",
            }
            self._follow_total("", "ledger_plain_seconds", account.plain_s, **labels)
            self._follow_total("", "ledger_target_seconds", account.target_s, **labels)
        for target, lent_s in status.lent_s_by_model.items():
            labels = {"model": label(target), "drafter": self._tags["model"]}
            self._follow_total("", "ledger_drafter_seconds", lent_s, **labels)

    def _record_pairings(self, status: Status, drafter: str, held: list[Borrowed]) -> None:
        for state in BreakerState:
            count = sum(borrowed.breaker is state for borrowed in held)
            self._set("pairings", count, drafter=drafter, breaker=state.value)
        in_use = [borrowed for borrowed in held if _is_fresh(borrowed.idle_s)]
        figures = {
            "rollback_ratio": [status.rollback_ratio],
            "rollback_threshold_ratio": [status.r_star],
            "target_pass_seconds": [status.pass_s],
            "accepted_length": [borrowed.accepted_length for borrowed in in_use],
            "draft_step_seconds": [borrowed.draft_step_s for borrowed in in_use],
        }
        for name, values in figures.items():
            if in_use and (known := [value for value in values if value is not None]):
                self._set(f"pairing_{name}", fmean(known), drafter=drafter)
        for borrowed in held:
            lease, tally = borrowed.lease.id, borrowed.tally
            totals = {
                "drafted_tokens": tally.drafted,
                "accepted_tokens": tally.accepted,
                "missed_deadlines": tally.missed_deadlines,
                "breaker_trips": tally.breaker_trips,
            }
            for name, total in totals.items():
                self._follow_total(lease, f"pairing_{name}", total, drafter=drafter)
            for mode, total in tally.rounds.items():
                self._follow_total(lease, "pairing_rounds", total, drafter=drafter, mode=mode.value)

    def _follow_total(self, owner: str, name: str, total: float, **labels: str) -> None:
        seen, key = self._totals.setdefault(owner, {}), (name, *labels.values())
        self._count(name, max(0, total - seen.get(key, 0)), **labels)
        seen[key] = max(total, seen.get(key, 0))

    def _count(self, name: str, amount: float, **labels: str) -> None:
        tags = self._tags | labels
        if name not in self._counters:
            self._counters[name] = _Counter(f"spectre_{name}", _COUNTERS[name], tuple(tags))
        self._counters[name].add(amount, tags)

    def _set(self, name: str, value: float | None, **labels: str) -> None:
        tags = self._tags | labels
        if name not in self._gauges:
            self._gauges[name] = _gauge(name, tuple(tags))
        self._gauges[name].set(value, tags)

    def _histogram(self, name: str, boundaries: list[float]) -> metrics.Histogram:
        description = name.removesuffix("_seconds").replace("_", " ").capitalize()
        return metrics.Histogram(f"spectre_{name}", description, boundaries, tuple(self._tags))
