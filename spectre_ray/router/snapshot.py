"""A fleet at one moment, as placement and scaling see it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from spectre_ray.router.overrides import Overrides
from spectre_ray.router.reports import Load, Profile

_PRIOR_ACCEPTANCE = 0.7


class Pair(NamedTuple):
    target: str
    drafter: str


class Experience(NamedTuple):
    """What one model's drafts have been worth to another."""

    accepted_length: float  # L
    step_cost: float  # T_D / T_T

    def gain(self, gamma: int) -> float:
        """The target's seconds saved per drafter-second: (L−1)·T_T / ((γ−1)·T_D)."""
        return max(self.accepted_length - 1, 0.01) / ((gamma - 1) * self.step_cost)


@dataclass(frozen=True)
class Snapshot:
    profiles: Mapping[str, Profile]  # by replica id
    loads: Mapping[str, Load]
    overrides: Overrides = field(default_factory=Overrides)
    experience: Mapping[Pair, Experience] = field(default_factory=dict)  # by model names
    failing: Collection[Pair] = ()  # whose breaker has lately tripped

    def expect(self, target: Profile, drafter: Profile) -> Experience:
        return self.experience.get(Pair(target.model, drafter.model)) or assumed(target, drafter)


def assumed(target: Profile, drafter: Profile) -> Experience:
    """Until it is measured."""
    length = expected_length(_PRIOR_ACCEPTANCE, target.borrowing.gamma)
    return Experience(length, drafter.weight_bytes / target.weight_bytes)


def expected_length(acceptance: float, gamma: int) -> float:
    """L, if each token is accepted with that chance."""
    return sum(acceptance**i for i in range(gamma))
