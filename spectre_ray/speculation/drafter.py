"""A lent replica's step: its own decodes, joined by whichever other work is due."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from spectre_ray.channel.lease import Lease
from spectre_ray.channel.messages import Message, Open
from spectre_ray.channel.port import Port
from spectre_ray.controller.effort import Effort
from spectre_ray.engine.engine import Engine
from spectre_ray.engine.plan import Plan
from spectre_ray.engine.slots import Ints
from spectre_ray.speculation.fairness import Allowance, StepBudget, Valve, Work
from spectre_ray.speculation.rhythm import PAUSE_STEPS
from spectre_ray.speculation.sessions import Sessions
from spectre_ray.speculation.settings import Lending
from spectre_ray.speculation.translation import Language, Translator

_SWEEP_PERIOD_S = 0.25
_SIT_OUT_SHARE = 0.8  # of the longest that own users may wait for a token


class Drafter:
    def __init__(
        self,
        engine: Engine,
        port: Port,
        settings: Lending,
        clock: Callable[[], float],
        effort: Effort,
    ) -> None:
        self.leases: dict[str, Lease] = {}
        self.sessions = Sessions(engine.slots, engine.pool, engine.limits.max_model_len, self._send)
        self._translators: dict[str, Translator] = {}  # by lease id
        self.lent_s = 0.0  # in steps that had work for a target
        self.own_s = 0.0  # in the others
        self.heard_s = 0.0  # on the last messages
        self._engine, self._port, self._settings, self._clock = engine, port, settings, clock
        self._valve = Valve(settings.fairness_steps)
        self._budget = StepBudget(settings.longest_step_s, engine.limits.free_tokens)
        self.allowance = Allowance(engine.limits.free_tokens, effort)
        self._sat_out_s = 0.0  # by own decodes, since their last step
        self._last: tuple[Plan, Plan, float] | None = None  # a step with own rows, until observed
        self._own_step_s = 0.0  # of the last one with own decodes alone
        self._pause_s = 0.0  # in place of the last step
        self._turns = 0  # of targets at the head of a step that is too small for them all
        self._swept_at = clock()
        engine.scheduler.reclaim = self.sessions.evict

    def configure(self, settings: Lending) -> None:
        self._settings = settings
        self._valve.steps, self._budget.max_step_s = (
            settings.fairness_steps,
            settings.longest_step_s,
        )

    def set_leases(self, leases: Sequence[Lease]) -> None:
        self.leases = {lease.id: lease for lease in leases}
        self._sweep()  # first, while their targets can still be told
        self._translators = {
            lease.id: self._translators.get(lease.id)
            or Translator(
                Language.of(self._engine),
                lease.window,
                partial(self._port.send, lease.id),
                self.sessions.is_full,
            )
            for lease in leases
            if lease.through_text
        }
        self._port.set_leases(leases)

    def listen(self) -> None:
        """Between steps, so a newer ask stops a draft that a commit has made useless."""
        pause_s, self._pause_s = self._pause_s, 0.0
        messages, started = self._port.receive(pause_s), self._clock()
        for lease_id, received in messages:
            if not (message := (lease := self.leases[lease_id]).confine(received)):
                continue
            if isinstance(message, Open) and not lease.is_outside and self.sessions.is_full():
                self.sessions.evict(among=[k for k, each in self.leases.items() if each.is_outside])
            translator = self._translators.get(lease_id)
            if own := translator.receive(message) if translator else message:
                self.sessions.receive(lease_id, own, self._clock())
        self.heard_s = self._clock() - started
        if self.leases and self._clock() >= self._swept_at + _SWEEP_PERIOD_S:
            self._sweep()

    def step(self, meanwhile: Callable[[], None]) -> bool:
        """Says whether there was anything to run. `meanwhile` is called while the device works."""
        engine = self._engine
        if self._makes_way():
            return False
        own, lent = self._plan()
        if not (plan := own.join(lent) if own and lent else own or lent):
            self.sessions.review(self._clock())
            return False

        started, has_sat_out = self._clock(), not own and (engine.scheduler.pending == 1).any()
        finish = engine.runner.launch(engine.slots, plan)
        self.sessions.review(started)
        self.sessions.publish()
        steps, tokens = int(plan.steps.max()), int((plan.counts + plan.steps - 1).sum())
        if self._last:
            self.allowance.observe(*self._last, self._settings)
        meanwhile()
        own_picks, lent_picks = finish().split(len(own.slots) if own else 0)
        now = self._clock()

        if lent:
            self.sessions.commit(lent, lent_picks, now - started, tokens, now)
        if own:
            engine.commit(own, own_picks)
            self.allowance.charge(self._sat_out_s)
        self._sat_out_s = self._sat_out_s + now - started if has_sat_out else 0.0
        self._last = (plan, own, now - started) if own else None
        self._budget.observe(tokens / steps, (now - started) / steps, bool(lent and lent.picks[0]))
        self.lent_s += (now - started) * bool(lent)
        self.own_s += (now - started) * (not lent)
        if not lent and tokens == len(plan.slots):
            self._own_step_s = now - started
        return True

    def _send(self, lease_id: str, message: Message) -> None:
        if translator := self._translators.get(lease_id):
            translator.send(message)
        else:
            self._port.send(lease_id, message)

    def _makes_way(self) -> bool:
        """For an ask that is about to come, if its own users can spare the time."""
        gap_s = self._sat_out_s + (PAUSE_STEPS + 1) * self._own_step_s
        has_time = gap_s <= self._settings.longest_step_s
        if has_time and self._engine.scheduler.running and not self.sessions.has_work:
            self._pause_s = self.sessions.rhythm.pause_s(self._clock(), self._own_step_s)
        return self._pause_s > 0

    def _plan(self) -> tuple[Plan | None, Plan | None]:
        """Returns its own rows and the lent ones."""
        engine, scheduler, sessions = self._engine, self._engine.scheduler, self.sessions
        pending = engine.slots.length - engine.slots.computed
        decodes = int(np.count_nonzero(pending[: engine.slots.requests] == 1))
        drafting, opening = sessions.drafting, sessions.prefilling
        queues = {
            Work.DRAFT: len(drafting),
            Work.SESSION_PREFILL: len(opening),
            Work.OWN_PREFILL: len(scheduler.running) - decodes,
        }
        work = self._valve.choose([work for work, length in queues.items() if length])

        # A step is never cut short. So keep it brief if own users decode, and keep prefill
        # brief if an ask may arrive behind it.
        spare = max(1, engine.limits.max_batch_tokens - decodes)
        if decodes or (work is not Work.DRAFT and len(sessions) > len(opening)):
            spare = min(spare, self._budget.spare_tokens(decodes, self._sat_out_s))

        if work is Work.OWN_PREFILL:
            return scheduler.plan(decodes + spare), None
        own = scheduler.plan(decodes) if decodes else None
        if work is Work.SESSION_PREFILL:  # the last token waits for the first ask
            return own, sessions.plan(*self._share(opening, pending - 1, spare))
        if work is None:
            return own, None

        lent = sessions.plan(*self._share(drafting, pending, spare))
        if lent.int8 and engine.has_int8_copy and self._can_sit_out():
            return None, lent
        if all(engine.runner.can_chain(engine.slots, each) for each in (own, lent) if each):
            lent = sessions.chain(lent, self._budget.most_steps)
            if own:  # a long context is read once in a chain, and not in every step
                rides = own.starts <= self.allowance.longest_rider
                own = scheduler.chain(own, np.where(rides, lent.steps.max(), 1))
        return own, lent

    def _can_sit_out(self) -> bool:
        """Whether own decodes can wait for one more draft step, which then reads the int8 copy."""
        gap_s = self._sat_out_s + self._budget.last_step_s + self._own_step_s
        is_timed = self._own_step_s > 0 and not self._engine.runner.is_async
        return is_timed and gap_s <= _SIT_OUT_SHARE * self._settings.longest_step_s

    def _share(self, slots: Ints, pending: Ints, budget: int) -> tuple[Ints, Ints]:
        """If not all fit, targets take turns, a session each, and take turns at being first."""
        if (counts := pending[slots]).sum() <= budget:
            return slots, counts
        queues = [each for each in self.sessions.by_lease(slots).values() if len(each)]
        self._turns += 1
        turns = [
            np.arange(len(each)) * len(queues) + (index + self._turns) % len(queues)
            for index, each in enumerate(queues)
        ]
        slots = np.concatenate(queues)[np.concatenate(turns).argsort()]
        counts = np.minimum(pending[slots], budget - pending[slots].cumsum() + pending[slots])
        return slots[counts > 0], counts[counts > 0]

    def _sweep(self) -> None:
        now = self._clock()
        self.sessions.keep_only(self.leases, now - self._settings.session_idle_s)
        self.allowance.review(len(self.sessions), now - self._swept_at)
        self.sessions.limit(round(self.allowance.sessions))
        self.sessions.review(now)
        self._swept_at = now
