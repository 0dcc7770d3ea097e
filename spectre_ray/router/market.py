"""Every replica as a possible drafter, in arrays, so that a target weighs them all at once."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from spectre_ray.router.eligibility import cannot_pair
from spectre_ray.router.reports import Profile
from spectre_ray.router.snapshot import Snapshot, assumed, crowding

INCUMBENCY = 1.5
"""How much better a newcomer must be, so that noise moves nothing."""

MAX_LENT_SHARE = 0.8
"""Of its time, above which a drafter on a CPU takes on no further target."""

_SLOWER_TOLERATED = 1.5  # a round waits for its slowest drafter
_WORTH_SHARING = 3.0  # times the gain of a drafter that it could have to itself
_FAILING_DISCOUNT = 0.01
_UNCLAIMED, _LOCAL, _SHARER = 1 << 60, 1 << 50, 1 << 30  # what breaks a tie, in order; then the id

Mask: TypeAlias = NDArray[np.bool_]
Gains: TypeAlias = NDArray[np.float64]


class Market:
    def __init__(
        self, snapshot: Snapshot, held: Mapping[str, Collection[str]], withheld: Collection[str]
    ) -> None:
        """`held` has each target's drafters so far, and `withheld` may not lend at all."""
        self._snapshot, self._held = snapshot, held
        self._replicas = replicas = [snapshot.profiles[id_] for id_ in sorted(snapshot.profiles)]
        self._index = {replica.id: index for index, replica in enumerate(replicas)}
        self._node = _codes(replica.node for replica in replicas)
        self._weight = np.array([replica.weight_bytes for replica in replicas])
        self._room = np.array([replica.max_targets for replica in replicas])
        shares = np.array([snapshot.loads[replica.id].lent_share for replica in replicas])
        # On a GPU more rows add little to a step, and a look-ahead fills whatever time it finds.
        on_gpu = np.array([bool(replica.hardware.gpus) for replica in replicas], np.bool_)
        self._has_time = (shares < MAX_LENT_SHARE) | on_gpu
        self._crowding = np.array([crowding(each, snapshot.loads[each.id]) for each in replicas])
        is_unclaimed = ~self._mask(id_ for ids in held.values() for id_ in ids)
        self._standing = _UNCLAIMED * is_unclaimed + np.arange(len(replicas))
        self._local: dict[str, NDArray[np.int64]] = {}  # by node
        self._may_lend = ~self._mask(withheld)
        self._sharers = np.zeros(len(replicas), np.int64)
        self._is_free = np.ones(len(replicas), np.bool_)
        self._defence = np.zeros(len(replicas))

        # Most models differ only in name, so the rules run once for each pair of kinds.
        self._listed = {m for each in replicas for names in _lists(each) for m in names or ()}
        self._kind = _codes(map(self._kind_of, replicas))
        self._examples = [replicas[i] for i in np.unique(self._kind, return_index=True)[1]]
        self._known: dict[tuple[int, str | None], Gains] = {}  # by kind, and model if any
        self._of_model: defaultdict[str, list[int]] = defaultdict(list)
        for index, replica in enumerate(replicas):
            self._of_model[replica.model].append(index)
        self._measured, self._failing = (
            _by_target(snapshot.experience),
            _by_target(snapshot.failing),
        )

    def defend(self, drafter: str, claim: float) -> None:
        """It is kept from any target whose bid is lower."""
        self._defence[self._index[drafter]] = claim

    def take(self, target: Profile, drafter: Profile) -> None:
        self._may_lend[self._index[target.id]] = False
        index = self._index[drafter.id]
        self._sharers[index] += 1
        self._standing[index] -= _SHARER
        self._is_free[index] = False

    def best_free(self, target: Profile, bid: float, first: Profile | None) -> Profile | None:
        """`first` is a drafter that it has been given already."""
        able = self._defence <= bid
        for index in self._indices(self._held.get(target.id, ())):
            able[index] = True
        able &= self._is_free
        if first:
            # By size, since what was measured depends on the batch that each drafter had.
            able &= self._weight <= _SLOWER_TOLERATED * first.weight_bytes
            for index in self._indices(self._failing.get(target.id, ())):
                able[index] = False
        return self._best(target, able)

    def best_shared(self, target: Profile) -> Profile | None:
        able = self._has_time | self._mask(self._held.get(target.id, ()))
        return self._best(target, able & (self._sharers < self._room))

    def would_rather_share(self, target: Profile, free: Profile) -> bool:
        gains, shared = self._gains(target), self.best_shared(target) or free
        return bool(gains[self._index[shared.id]] > _WORTH_SHARING * gains[self._index[free.id]])

    def _best(self, target: Profile, able: Mask) -> Profile | None:
        able[self._index[target.id]] = False
        able &= self._may_lend
        gains = self._gains(target)
        gains *= able
        if not (most := gains[gains.argmax()]):
            return None
        if target.node not in self._local:
            self._local[target.node] = _LOCAL * (self._node == self._node[self._index[target.id]])
        tied = (gains == most).nonzero()[0]
        return self._replicas[int(tied[(self._standing + self._local[target.node])[tied].argmax()])]

    def _gains(self, target: Profile) -> Gains:
        """Zero for a replica that it may not pair with."""
        gains: Gains = self._expected(target) / self._crowding
        for index in self._indices(self._held.get(target.id, ())):
            gains[index] *= INCUMBENCY
        for index in self._indices(self._failing.get(target.id, ())):
            gains[index] *= _FAILING_DISCOUNT
        return gains

    def _expected(self, target: Profile) -> Gains:
        """The same for every replica of a model."""
        kind, gamma = int(self._kind[self._index[target.id]]), target.borrowing.gamma
        if (kind, None) not in self._known:
            by_kind = [
                0.0 if cannot_pair(target, drafter) else assumed(target, drafter).gain(gamma)
                for drafter in self._examples
            ]
            self._known[kind, None] = np.array(by_kind)[self._kind]
        if (kind, target.model) not in self._known:
            gains = self._known[kind, target.model] = self._known[kind, None].copy()
            for model in self._measured.get(target.model, ()):
                for index in self._of_model.get(model, ()):
                    if gains[index]:
                        gains[index] = self._snapshot.expect(target, self._replicas[index]).gain(
                            gamma
                        )
        return self._known[kind, target.model]

    def _kind_of(self, each: Profile) -> Hashable:
        """All that `cannot_pair` and `assumed` look at."""
        name = each.model if each.model in self._listed else None
        language = (
            each.vocabulary,
            each.vocab_size,
            each.spells_bytes,
            each.protocol,
            each.is_emulated,
        )
        size = each.weight_bytes, each.parameters
        return name, _lists(each), language, size, each.borrowing.gamma

    def _indices(self, ids: Iterable[str]) -> list[int]:
        return [self._index[id_] for id_ in ids if id_ in self._index]

    def _mask(self, ids: Iterable[str]) -> Mask:
        mask = np.zeros(len(self._replicas), np.bool_)
        mask[self._indices(ids)] = True
        return mask


def _lists(profile: Profile) -> tuple[frozenset[str] | None, ...]:
    return profile.drafters, profile.targets, profile.permitted_drafters


def _codes(values: Iterable[Hashable]) -> NDArray[np.int64]:
    seen: dict[Hashable, int] = {}
    return np.array([seen.setdefault(value, len(seen)) for value in values], np.int64)


def _by_target(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    grouped = defaultdict(list)
    for target, drafter in pairs:
        grouped[target].append(drafter)
    return grouped
