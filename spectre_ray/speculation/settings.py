"""How a replica borrows and lends. The fleet config's keys of the same names set these."""

from dataclasses import dataclass
from enum import StrEnum

from spectre_ray.controller.policy import Policy

_MOST_SLOWDOWN, _LEAST_SLOWDOWN = 1.5, 1.15


class Verification(StrEnum):
    SHARED_NOISE = "shared_noise"
    REJECTION = "rejection"


class Compression(StrEnum):
    AUTO = "auto"
    ON = "on"
    OFF = "off"


@dataclass(frozen=True)
class Borrowing:
    policy: Policy = Policy.AUTO
    gamma: int = 5
    verification: Verification = Verification.SHARED_NOISE
    compression: Compression = Compression.AUTO
    breaker_misses: int = 3
    breaker_rounds: int = 100


@dataclass(frozen=True)
class Lending:
    fairness_steps: int = 10
    max_step_s: float = 0.05
    session_idle_s: float = 30.0
    own_token_s: float | None = None  # its own users' target for the time per token

    @property
    def longest_step_s(self) -> float:
        return min(self.max_step_s, self.own_token_s or self.max_step_s)

    def allowed_token_s(self, unlent_s: float) -> float:
        """The time per token to which lending may slow users who would have had `unlent_s`."""
        if self.own_token_s:
            return max(self.own_token_s, _LEAST_SLOWDOWN * unlent_s)
        return max(self.max_step_s, _MOST_SLOWDOWN * unlent_s)
