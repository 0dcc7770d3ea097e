"""What an engine process tells its replica about itself."""

import numpy as np
from msgspec import Struct, field
from msgspec.structs import replace

from spectre_ray.channel.lease import Address, Lease
from spectre_ray.controller.breaker import BreakerState
from spectre_ray.controller.effort import Effort
from spectre_ray.controller.policy import Mode, Policy
from spectre_ray.speculation.base_target import BaseTarget
from spectre_ray.speculation.ledger import Account, Tally, Totals, Waits
from spectre_ray.speculation.remote import RemoteDrafter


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
    batch_capacity: float = 1.0  # requests like its present ones that it has room for
    own_strain: float = 0.0  # its own users' time per token, over what lending may make it
    idle_s: float | None = None  # since the last round that `speed_up` covers
    accounts: dict[str, Account] = {}  # by the drafter's model, or `COPYING`
    lent_s_by_model: dict[str, float] = {}  # with the host's part, by the target's model
    waits: Waits = field(default_factory=Waits)


def target_status(target: BaseTarget, address: Address, now: float) -> Status:
    """As if its engine were empty and lent to no one. It shares nothing that the target changes."""
    controller, ledger, known = target.controller, target.ledger, target.controller.estimates
    return Status(
        address=address,
        running=0,
        waiting=0,
        kv_blocks_used=0,
        draft_sessions=0,
        lent_s=0.0,
        policy=controller.policy,
        mode=ledger.mode,
        pass_s=known.pass_s.value,
        rollback_ratio=known.rollback_ratio.value,
        r_star=controller.r_star,
        totals=replace(ledger.totals),
        borrowed=[_borrowed(target, each, now) for each in target.drafters.values()],
        lent=[],
        draft_length=known.draft_length.value,
        speed_up=ledger.payoff.speed_up.value,
        is_compute_bound=ledger.payoff.is_compute_bound,
        own_s=ledger.busy_s,
        waits=replace(ledger.waits),
        effort=replace(ledger.effort),
        idle_s=_since(ledger.decoded_at, now),
        accounts={source: replace(each) for source, each in ledger.accounts.items()},
    )


def _borrowed(target: BaseTarget, drafter: RemoteDrafter, now: float) -> Borrowed:
    lease, breaker, ledger = drafter.lease, drafter.breaker, target.ledger
    known, use = target.controller.estimates.drafters[lease.id], ledger.usage[lease.id]
    tally, is_open = ledger.tallies[lease.id], breaker.state is BreakerState.OPEN
    return Borrowed(
        lease=lease,
        sessions=int(np.count_nonzero(drafter.has_session)),
        breaker=breaker.state,
        tally=replace(
            tally,
            rounds=dict(tally.rounds),
            missed_deadlines=breaker.missed_deadlines,
            breaker_trips=breaker.trips,
        ),
        drafted_rows=known.accepted_length.samples,
        accepted_length=known.accepted_length.value,
        draft_step_s=known.step_s.value,
        judged_tokens=known.acceptance.rate.samples,
        acceptance=known.acceptance.rate.value,
        breaker_cause=breaker.cause,
        off_reason=f"its breaker is open: {breaker.cause}" if is_open else use.off_reason,
        idle_s=_since(use.asked_at, now),
    )


def _since(at: float | None, now: float) -> float | None:
    return None if at is None else now - at
