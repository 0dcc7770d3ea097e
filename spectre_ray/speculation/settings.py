"""How a replica borrows and lends. The fleet config's keys of the same names set these."""

from dataclasses import dataclass
from enum import StrEnum

from spectre_ray.controller.policy import Policy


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
