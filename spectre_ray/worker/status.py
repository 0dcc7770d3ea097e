"""What an engine process tells its replica about itself."""

from msgspec import Struct, field

from spectre_ray.channel.lease import Address, Lease
from spectre_ray.controller.breaker import BreakerState
from spectre_ray.controller.effort import Effort
from spectre_ray.controller.policy import Mode, Policy
from spectre_ray.speculation.ledger import Account, Tally, Totals


class Borrowed(Struct, frozen=True):
    """A lease as its target has found it."""

    lease: Lease
    sessions: int
    breaker: BreakerState
    tally: Tally
    drafted_rows: int
    accepted_length: float | None
    draft_step_s: float | None
    judged_tokens: int = 0  # by `auto`, verified or not
    acceptance: float | None = None  # of those
    breaker_cause: str | None = None
    off_reason: str | None = None  # if it is being left alone
    idle_s: float | None = None  # since it was last asked for drafts, if it ever was


class Status(Struct, frozen=True, tag=True):
    address: Address
    running: int
    waiting: int
    kv_blocks_used: int
    draft_sessions: int
    lent_s: float
    policy: Policy
    mode: Mode
    pass_s: float | None
    rollback_ratio: float | None
    r_star: float | None
    totals: Totals
    borrowed: list[Borrowed]
    lent: list[Lease]
    draft_length: float | None = None
    speed_up: float | None = None
    is_compute_bound: bool = False
    own_s: float = 0.0  # in rounds and steps for its own users alone; `lent_s` has the others
    max_model_len: int = 0
    kv_blocks: int = 0
    fallbacks: dict[str, str] = {}  # why each of these GPU kernels is not in use
    effort: Effort = field(default_factory=Effort)
    seats: float = 1.0  # requests like its present ones that it has room for
    own_strain: float = 0.0  # its own users' time per token, over what lending may make it
    idle_s: float | None = None  # since the last round that `speed_up` covers
    accounts: dict[str, Account] = {}  # by the drafter's model, or `COPYING`
    lent_s_by_model: dict[str, float] = {}  # with the host's part, by the target's model
