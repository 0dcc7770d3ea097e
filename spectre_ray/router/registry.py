"""The placement router's soft state: reports in, leases out. All of it is rebuilt from reports."""

import math
import secrets
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from msgspec.structs import replace

from spectre_ray.channel.lease import Lease
from spectre_ray.controller.breaker import BreakerState
from spectre_ray.controller.policy import Policy
from spectre_ray.router.journal import Journal
from spectre_ray.router.overrides import Overrides
from spectre_ray.router.placement import Placement
from spectre_ray.router.reports import REPORT_PERIOD_S, REPORT_TTL_S, Orders, Profile, Report
from spectre_ray.router.savings import Savings
from spectre_ray.router.scaling import Demand, Pool
from spectre_ray.router.snapshot import Pair, Snapshot, expected_length
from spectre_ray.router.steering import Steering
from spectre_ray.worker.commands import Assign

SETTLE_S = 4 * REPORT_PERIOD_S
"""A router that is new, or has stalled, only listens for this long: its picture is partial."""

_DECISION_PERIOD_S = REPORT_PERIOD_S / 2
_STALL_S = REPORT_TTL_S - 2 * REPORT_PERIOD_S
_OFFER_TIMEOUT_S = 10.0
_TRUSTED_ROWS = 100
_TRUSTED_TOKENS = 30
_FAILURE_TTL_S = 60.0
_POOL_TTL_S = 15.0


class Registry:
    def __init__(
        self,
        own_models: Collection[str] = (),
        placement: str = "default",
        gpu_prices: Mapping[str, float] | None = None,
    ) -> None:
        """`own_models` are those that have not joined from another application."""
        self.own_models = own_models
        self.reports: dict[str, Report] = {}
        self.leases: dict[Pair, Lease] = {}
        self.draining: Collection[str] = ()
        self.overrides = Overrides()
        self.journal = Journal()
        self.steering, self._gpu_prices = Steering(self.journal, placement), gpu_prices or {}
        self.savings = Savings(self._gpu_prices)
        self._pairs_of: dict[str, list[Pair]] = {}  # by either end
        self._pools: dict[str, tuple[Pool, float]] = {}
        self._heard_at: dict[str, float] = {}
        self._settled_at = math.inf
        self._last_report_at = -math.inf
        self._unoffered_since: dict[Pair, float] = {}
        self._decided_at = -math.inf
        self._failures: dict[Pair, tuple[str, float]] = {}  # the latest's cause and time

    @property
    def placement(self) -> Placement:
        return self.steering.placement

    @property
    def pools(self) -> dict[str, Pool]:
        return {name: pool for name, (pool, _) in self._pools.items()}

    def is_settled(self, now: float) -> bool:
        return now >= self._settled_at

    def report(self, report: Report, now: float) -> Orders | None:
        """Returns the replica's orders, or none if it should keep those it has."""
        profile = report.profile
        if profile.id not in self.reports and self._is_namesake(profile):
            return Orders(Assign(profile.borrowing.policy), self.overrides)
        if profile.id not in self.reports and self.is_settled(now):
            reason = "it asks for drafts from outside" if profile.outside else "its model is loaded"
            self.journal.note(now, "joined", f"{profile.id} has joined", reason)
        self.reports[profile.id], self._heard_at[profile.id] = report, now
        if now >= self._last_report_at + _STALL_S:
            self._settled_at = now + SETTLE_S
        self._last_report_at = now
        if report.overrides.revision > self.overrides.revision:
            self.overrides = report.overrides
        self._learn(report, now)
        self.savings.add(report, now)
        if not self.is_settled(now):
            self.leases |= {Pair(held.target, held.drafter): held for held in report.status.lent}
            return None
        self.decide_if_due(now)

        leases = [self.leases[pair] for pair in self.pairs_of(profile.id)]
        lend = tuple(lease for lease in leases if lease.drafter == profile.id)
        offered = (self._offer(lease) for lease in leases if lease.target == profile.id)
        policy = self.overrides.policy(profile.model, profile.borrowing.policy)
        if self.overrides.is_paused(profile.model):
            policy = Policy.OFF  # or `auto` would go on copying
        return Orders(Assign(policy, tuple(filter(None, offered)), lend), self.overrides)

    def report_outside(self, report: Report, now: float) -> Assign | None:
        """As `report`. Raises `ValueError` with the cause if the target may not join."""
        profile, status = report.profile, report.status
        if (grant := profile.outside) and profile.id not in self.reports:
            if self._is_namesake(profile):
                raise ValueError(f"the name {profile.model!r} is taken; choose another")
            others = [each.profile.joined_from for each in self.reports.values()]
            if others.count(profile.joined_from) >= grant.max_targets:
                raise ValueError(f"this key has its max_servers of {grant.max_targets} already")
        claimed = {each.lease.id: each for each in status.borrowed}
        borrowed = [
            replace(claimed[lease.id], lease=lease)
            for lease in self.leases.values()
            if lease.target == profile.id and lease.id in claimed
        ]
        status = replace(status, borrowed=borrowed)
        orders = self.report(replace(report, status=status, overrides=self.overrides), now)
        return orders.assign if orders else None

    def pairs_of(self, replica_id: str) -> list[Pair]:
        return self._pairs_of.get(replica_id, [])

    def absent(self) -> list[Profile]:
        """The models that could be woken, and have no replica yet."""
        present = {report.profile.model for report in self.reports.values()}
        return [pool.profile for name, pool in self.pools.items() if name not in present]

    def announce(self, pools: Iterable[Pool], now: float) -> None:
        """A pool that is not announced again is soon forgotten."""
        self._pools |= {pool.profile.model: (pool, now) for pool in pools}

    def demands(self, now: float) -> dict[str, Demand] | None:
        """None while the picture is partial. With no replica awake, there is nothing to miss."""
        self.decide_if_due(now)
        if self.reports and not self._is_current(now):
            return None
        return self.steering.scale(self.snapshot(now), self.pools, now)

    def leave(self, replica_id: str, now: float) -> None:
        self._heard_at[replica_id] = -math.inf
        self.decide(now)

    def decide_if_due(self, now: float) -> None:
        if now >= self._decided_at + _DECISION_PERIOD_S:
            self.decide(now)

    def decide(self, now: float) -> None:
        self._forget(now)
        if not self._is_current(now):
            return
        self._unoffered_since = {
            pair: self._unoffered_since.get(pair, now)
            for pair, lease in self.leases.items()
            if not self._offer(lease)
        }
        for pair, since in self._unoffered_since.items():
            if now >= since + _OFFER_TIMEOUT_S:
                self._failures[pair] = "the drafter has not opened its channel", now
        self.steering.place(self.snapshot(now), self.leases, now)
        pairings, self._decided_at = self.placement.pairings, now
        self.leases = {pair: self._standing(pair) or self._grant(pair) for pair in pairings}
        self._pairs_of = defaultdict(list)
        for pair in pairings:
            for end in pair:
                self._pairs_of[end].append(pair)

    def snapshot(self, now: float) -> Snapshot:
        return Snapshot(
            profiles={id_: report.profile for id_, report in self.reports.items()},
            loads={id_: report.load for id_, report in self.reports.items()},
            overrides=self.overrides,
            experience=self.steering.experience(now),
            failing={pair: cause for pair, (cause, _) in self._failures.items()},
            draining=self.draining,
            gpu_prices=self._gpu_prices,
        )

    def _is_namesake(self, profile: Profile) -> bool:
        """Whether its model's name is another application's, whose allow-lists would admit it."""
        if profile.joined_from is None:
            return False
        others = (report.profile for report in self.reports.values())
        return profile.model in self.own_models or any(
            other.model == profile.model and other.joined_from != profile.joined_from
            for other in others
        )

    def _is_current(self, now: float) -> bool:
        return self.is_settled(now) and now < self._last_report_at + _STALL_S

    def _standing(self, pair: Pair) -> Lease | None:
        """Its lease, unless the target's key has been given another limit since."""
        lease, limit = self.leases.get(pair), self.reports[pair.target].profile.max_sessions
        return lease if lease and lease.max_sessions == limit else None

    def _grant(self, pair: Pair) -> Lease:
        target, drafter = self.reports[pair.target], self.reports[pair.drafter]
        is_local = target.profile.node == drafter.profile.node
        return Lease(
            id=secrets.token_hex(16),
            target=pair.target,
            drafter=pair.drafter,
            transport="ipc" if is_local else "tcp",
            target_key=target.status.address.public_key,
            drafter_key=drafter.status.address.public_key,
            window=drafter.profile.window,
            shares_cores=target.profile.takes_turns_with(drafter.profile),
            through_text=not target.profile.shares_vocabulary_with(drafter.profile),
            is_outside=target.profile.outside is not None,
            max_sessions=target.profile.max_sessions,
        )

    def _offer(self, lease: Lease) -> Lease | None:
        """A target gets its lease only once the drafter holds it, so it is never turned away."""
        drafter = self.reports.get(lease.drafter)
        if drafter is None or lease not in drafter.status.lent:
            return None
        address = drafter.status.address
        endpoint = address.ipc if lease.transport == "ipc" else address.tcp
        return replace(lease, endpoint=endpoint) if endpoint else None

    def _learn(self, report: Report, now: float) -> None:
        for borrowed in report.status.borrowed:
            pair = Pair(borrowed.lease.target, borrowed.lease.drafter)
            if borrowed.breaker is BreakerState.OPEN:
                self._note_trip(pair, borrowed.breaker_cause or "", now)
            drafter, pass_s = self.reports.get(pair.drafter), report.status.pass_s
            length, step_s = borrowed.accepted_length, borrowed.draft_step_s
            is_trusted = borrowed.drafted_rows >= _TRUSTED_ROWS
            if report.status.policy is Policy.AUTO:  # whose own lengths follow the load
                length = expected_length(borrowed.acceptance or 0, report.profile.borrowing.gamma)
                is_trusted = borrowed.judged_tokens >= _TRUSTED_TOKENS
            if drafter and length and step_s and pass_s and is_trusted:
                ends = (report.profile, report.load), (drafter.profile, drafter.load)
                self.steering.learn(*ends, length, step_s / pass_s, now)

    def _note_trip(self, pair: Pair, cause: str, now: float) -> None:
        """Once for a run of trips, which would otherwise fill the journal."""
        if pair not in self._failures:
            subject = f"{pair.target} has opened its breaker on {pair.drafter}"
            self.journal.note(now, "tripped", subject, cause)
        self._failures[pair] = cause, now

    def _forget(self, now: float) -> None:
        for id_ in [id_ for id_, at in self._heard_at.items() if now >= at + REPORT_TTL_S]:
            is_silent = self._heard_at.pop(id_) > -math.inf
            reason = "it has stopped reporting" if is_silent else "it has handed its leases back"
            if report := self.reports.pop(id_, None):
                reason += ", or its key is being refused" if report.profile.outside else ""
                self.journal.note(now, "left", f"{id_} has left", reason)
        self._pools = {n: entry for n, entry in self._pools.items() if now < entry[1] + _POOL_TTL_S}
        self._failures = {p: f for p, f in self._failures.items() if now < f[1] + _FAILURE_TTL_S}
