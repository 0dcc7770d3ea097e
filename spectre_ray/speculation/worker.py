"""One engine in both roles: its leases decide whether a turn is a round or a drafter's step."""

from collections.abc import Callable

from spectre_ray.channel.lease import Address
from spectre_ray.channel.port import Port
from spectre_ray.controller.controller import Mode
from spectre_ray.engine.engine import Engine
from spectre_ray.engine.request import Output
from spectre_ray.speculation.commands import Assign, Cancel, Command, Submit
from spectre_ray.speculation.drafter import Drafter
from spectre_ray.speculation.settings import Borrowing, Lending
from spectre_ray.speculation.status import Borrowed, Status
from spectre_ray.speculation.target import Target


class Worker:
    def __init__(
        self,
        engine: Engine,
        borrowing: Borrowing,
        lending: Lending,
        target_port: Port,
        drafter_port: Port,
        clock: Callable[[], float],
    ) -> None:
        self.engine = engine
        self.target = Target(engine, target_port, borrowing, clock)
        self.drafter = Drafter(engine, drafter_port, lending, clock)

    @property
    def has_work(self) -> bool:
        return bool(self.engine.generations) or self.drafter.has_work

    def obey(self, command: Command) -> None:
        match command:
            case Submit(request):
                self.engine.add(request)
            case Cancel(request_id):
                self.engine.remove(request_id)
            case Assign(policy, borrow, lend):
                self.target.set_policy(policy)
                self.target.remote.set_leases(borrow)
                self.drafter.set_leases(lend)

    def turn(self) -> list[Output]:
        self.drafter.listen()
        failures = self.engine.collect_grammars(may_wait=not self.drafter.has_work)
        return failures + (self.drafter.step() if self.drafter.leases else self.target.round())

    def status(self, address: Address) -> Status:
        controller, remote = self.target.controller, self.target.remote
        payoff = self.target.ledger.payoff
        return Status(
            address=address,
            running=len(self.engine.scheduler.running),
            waiting=len(self.engine.scheduler.waiting),
            kv_blocks_used=self.engine.pool.used,
            draft_sessions=len(self.drafter.lender.sessions),
            lent_s=self.drafter.lent_s,
            policy=controller.policy,
            mode=controller.mode,
            pass_s=controller.pass_s.value,
            rollback_ratio=controller.rollback_ratio.value,
            r_star=controller.r_star,
            totals=remote.totals,
            borrowed=[
                Borrowed(
                    lease=borrower.lease,
                    sessions=len(borrower.sessions),
                    breaker=borrower.breaker.state,
                    tally=borrower.tally,
                    drafted_rows=borrower.accepted_length.samples,
                    accepted_length=borrower.accepted_length.value,
                    draft_step_s=borrower.draft_step_s.value,
                    judged_tokens=borrower.acceptance.rate.samples,
                    acceptance=borrower.acceptance.rate.value,
                )
                for borrower in remote.borrowers.values()
            ],
            lent=list(self.drafter.leases.values()),
            off_reason=controller.off_reason if controller.mode is Mode.OFF else None,
            draft_length=controller.draft_length.value,
            speed_up=payoff.speed_up.value,
            is_compute_bound=payoff.is_compute_bound,
            own_s=self.target.ledger.busy_s + self.drafter.own_s,
            max_model_len=self.engine.limits.max_model_len,
            kv_blocks=self.engine.limits.kv_blocks,
            fallbacks=self.engine.fallbacks,
        )
