"""A fleet at one moment, as placement and scaling see it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from spectre_ray.router.eligibility import cannot_lend
from spectre_ray.router.overrides import Overrides
from spectre_ray.router.reports import Load, Profile

LEAST_SPEED_UP = 1.1
_PRIOR_ACCEPTANCE, _PRIOR_THROUGH_TEXT = 0.7, 0.5


class Pair(NamedTuple):
    target: str
    drafter: str


class Experience(NamedTuple):
    """What one model's drafts have been worth to another."""

    accepted_length: float  # L
    step_cost: float  # T_D / T_T, on a drafter with no users of its own
    measured_speed_up: float | None = None

    def gain(self, gamma: int) -> float:
        """The target's seconds saved per drafter-second: (L−1)·T_T / ((γ−1)·T_D)."""
        return max(self.accepted_length - 1, 0.01) / ((gamma - 1) * self.step_cost)

    def speed_up(self, gamma: int, stretch: float = 1.0) -> float:
        """If each draft step took `stretch` times as long."""
        waits = (gamma - 1) * self.step_cost
        usual = self.measured_speed_up or self.accepted_length / (1 + waits)
        return usual * (1 + waits) / (1 + stretch * waits)

    def pays(self, gamma: int) -> bool:
        return self.accepted_length / (1 + (gamma - 1) * self.step_cost) > LEAST_SPEED_UP


@dataclass(frozen=True)
class Snapshot:
    profiles: Mapping[str, Profile]  # by replica id
    loads: Mapping[str, Load]
    overrides: Overrides = field(default_factory=Overrides)
    experience: Mapping[Pair, Experience] = field(default_factory=dict)  # by model names
    failing: Mapping[Pair, str] = field(default_factory=dict)  # lately, with the cause
    draining: Collection[str] = ()  # replicas that are finishing their requests, and get no more
    gpu_prices: Mapping[str, float] = field(default_factory=dict)

    def expect(self, target: Profile, drafter: Profile) -> Experience:
        return self.experience.get(Pair(target.model, drafter.model)) or assumed(target, drafter)

    def cannot_lend(self, id_: str, is_lent: bool) -> str | None:
        if id_ in self.draining:
            return "is draining"
        return cannot_lend(self.profiles[id_], self.loads[id_], is_lent, self.overrides)


def crowding(drafter: Profile, load: Load) -> float:
    """How much longer its own users make a draft step. It has steps, so that equals stay equal."""
    return 1 + int(2 * load.sustained_requests / drafter.usual_requests) / 4


def assumed(target: Profile, drafter: Profile) -> Experience:
    """Until it is measured."""
    prior = _PRIOR_ACCEPTANCE if drafter.shares_vocabulary_with(target) else _PRIOR_THROUGH_TEXT
    length = expected_length(prior, target.borrowing.gamma)
    return Experience(length, drafter.weight_bytes / target.weight_bytes)


def expected_length(acceptance: float, gamma: int) -> float:
    """L, if each token is accepted with that chance."""
    return sum(acceptance**i for i in range(gamma))
