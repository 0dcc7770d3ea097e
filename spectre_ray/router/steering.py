"""A fleet's decisions over time, and their journal. The router and the simulator both run it."""

from collections.abc import Collection, Mapping

from msgspec.structs import replace

from spectre_ray.router.custom import Advice, OwnPolicies, admitted
from spectre_ray.router.journal import Journal, why_ended
from spectre_ray.router.placement import Placement, place
from spectre_ray.router.reports import Load, Profile
from spectre_ray.router.scaling import Demand, Patience, Pool, demands
from spectre_ray.router.snapshot import Experience, Pair, Snapshot, crowding

# After which a drafter gets another try, if it did poorly and if it did well.
_POOR_TTL_S, _GOOD_TTL_S = 600.0, 3600.0
_SETTLED_S = 30.0  # of a pairing, before its target's speed-up is put down to it


class Steering:
    def __init__(self, journal: Journal, placement: str = "default") -> None:
        self.journal, self.own = journal, OwnPolicies(placement)
        self.placement = Placement({}, {})
        self.demands: dict[str, Demand] = {}
        self._advice, self._patience = Advice(), Patience()
        self._counts: dict[str, int] = {}
        self._paired_at: dict[Pair, float] = {}
        self._experience: dict[Pair, tuple[Experience, float]] = {}  # until when

    def experience(self, now: float) -> dict[Pair, Experience]:
        self._experience = {p: each for p, each in self._experience.items() if now < each[1]}
        return {pair: experience for pair, (experience, _) in self._experience.items()}

    def learn(
        self,
        target: tuple[Profile, Load],
        drafter: tuple[Profile, Load],
        length: float,
        step_cost: float,
        now: float,
    ) -> None:
        (profile, load), models = target, Pair(target[0].model, drafter[0].model)
        before, _ = self._experience.get(models, (None, 0.0))
        speed_up = before.measured_speed_up if before else None
        paired_at = self._paired_at.get(Pair(profile.id, drafter[0].id), now)
        if load.requests >= 1 and now >= paired_at + _SETTLED_S:
            speed_up = load.speed_up
        found = Experience(length, step_cost / crowding(*drafter), speed_up)
        ttl_s = _GOOD_TTL_S if found.pays(profile.borrowing.gamma) else _POOR_TTL_S
        self._experience[models] = found, now + ttl_s

    def place(self, snapshot: Snapshot, current: Collection[Pair], now: float) -> None:
        if function := self.own.placement:
            pairs = current if self._advice.pairs is None else self._advice.pairs
            known, self.placement = self.placement, admitted(snapshot, pairs, current, function)
            for pair, reason in self.placement.skipped.items():
                if pair not in known.skipped:
                    subject = f"{function} chose {pair.drafter} to draft for {pair.target} in vain"
                    self.journal.note(now, "skipped", subject, reason)
        else:
            self.placement = place(snapshot, current)
        pairings = self.placement.pairings
        for pair in sorted(set(current) - pairings.keys()):
            subject = f"{pair.drafter} no longer drafts for {pair.target}"
            reason = why_ended(pair, snapshot, pairings, function)
            self.journal.note(now, "unpaired", subject, reason, pair)
        for pair, reason in pairings.items():
            if pair not in current:
                self.journal.note(now, "paired", f"{pair.drafter} drafts for {pair.target}", reason)
        self._paired_at = {pair: self._paired_at.get(pair, now) for pair in pairings}

    def scale(self, snapshot: Snapshot, pools: Mapping[str, Pool], now: float) -> dict[str, Demand]:
        self._note_counts(snapshot, pools, now)
        pairings = [p for p in self.placement.pairings if snapshot.profiles.keys() >= set(p)]
        hopeful = self._patience.hopeful(pools, now)
        found = self._patience.limit(demands(snapshot, pairings, hopeful), now)
        for name, demand in found.items():
            if demand.wanted_by and not self.demands.get(name, Demand()).wanted_by:
                reason = f"it would save {demand.wanted_by} more than it costs"
                self.journal.note(now, "wanted", f"A replica of {name} is wanted", reason)
        chosen = self._advice.counts
        self.demands = {n: replace(demand, chosen=chosen.get(n)) for n, demand in found.items()}
        return self.demands

    def follow(self, advice: Advice, now: float) -> None:
        """It holds until the next. What a failed policy decides stays as it is meanwhile."""
        for function in advice.faults.keys() - self._advice.faults.keys():
            subject = f"{function} has failed, and changes nothing until it answers"
            self.journal.note(now, "failed", subject, advice.faults[function])
        self._advice = advice

    @property
    def faults(self) -> Mapping[str, str]:
        return self._advice.faults

    def _note_counts(self, snapshot: Snapshot, pools: Mapping[str, Pool], now: float) -> None:
        for name, pool in pools.items():
            if (before := self._counts.get(name, pool.count)) != pool.count:
                subject = f"{name} goes from {before} to {pool.count} replica(s)"
                reason = _why_scaled(snapshot, pool, self.demands.get(name, Demand()))
                self.journal.note(now, "scaled", subject, reason)
        self._counts = {name: pool.count for name, pool in pools.items()}


def _why_scaled(snapshot: Snapshot, pool: Pool, demand: Demand) -> str:
    ids = [id_ for id_, each in snapshot.profiles.items() if each.model == pool.profile.model]
    if pool.is_custom and demand.chosen is not None:
        return f"{pool.policy} chose {demand.chosen}"
    if pool.policy == "lending" and demand.least >= pool.count > 0:
        return f"{demand.least} pay for themselves as drafters"
    if pool.policy == "lending" and demand.needed is not None and pool.count:
        return f"its latency target needs {demand.needed:.1f}"
    if not ids and pool.count:
        return "a request is waiting for it"
    requests = sum(snapshot.loads[id_].sustained_requests for id_ in ids)
    return f"it has {requests:.1f} requests in flight"
