"""The `auto` policy's tactics: turns a round's rows into numbers for `Auto`, and back."""

from collections.abc import Mapping
from math import prod
from weakref import WeakSet

from spectre_ray.channel.lease import Lease
from spectre_ray.channel.messages import Cutoff
from spectre_ray.controller.auto import Auto, Prices
from spectre_ray.controller.controller import Controller, Mode
from spectre_ray.controller.deadline import GRACE_S
from spectre_ray.controller.lengths import lengths
from spectre_ray.engine.engine import Engine
from spectre_ray.engine.generation import Generation
from spectre_ray.engine.plan import NO_DRAFT, Draft, Outcome, Plan
from spectre_ray.speculation.borrower import Borrower, Order, Terms
from spectre_ray.speculation.compression import compressed_length
from spectre_ray.speculation.drafts import RemoteDrafts
from spectre_ray.speculation.forecast import Forecaster, Offer
from spectre_ray.speculation.stopwatch import Timing
from spectre_ray.speculation.tactics import RowOrders, shape_of

_SURE_COPY = 0.85  # a copy this likely is not worth waiting to improve on
_MAX_BACKLOG = 24  # tokens; a drafter further behind catches up before anyone waits for it
_COMPRESS_AT = 0.25  # of a session's worth, if its prefill would take that much


class AutoTactics:
    def __init__(self, engine: Engine, remote: RemoteDrafts, controller: Controller) -> None:
        self._auto = Auto(engine.limits.free_tokens)
        self.pass_cost = self._auto.pass_cost
        self._forecaster = Forecaster()
        self._engine = engine
        self._remote = remote
        self._controller = controller
        self._probes: WeakSet[Generation] = WeakSet()  # to be asked for a token, come what may
        self._leases: list[Lease] = []
        # This round's:
        self._prices = Prices(0, 0, 0, [])
        self._gains: dict[tuple[float, ...], float] = {}  # by odds, which new requests share
        self._offers: dict[Generation, Offer] = {}
        self._backlogs: dict[Generation, int] = {}  # of the rows that were waited for
        self._rows_ahead = 0
        self._has_heard = False  # from a look-ahead

    def begin(self) -> None:
        running = self._engine.scheduler.running
        if (leases := [each.lease for each in self._remote.borrowers.values()]) != self._leases:
            self._leases = leases
            self._auto.meet_drafters(any(lease.shares_cores for lease in leases))
        if running:
            self._gains = {}
            tokens = min(sum(row.pending for row in running), self._engine.limits.max_batch_tokens)
            context = sum(len(row.tokens) for row in running)
            self._prices = self._auto.prices(len(running), context, tokens)

    def terms(self, row: Generation, borrower: Borrower) -> Terms | None:
        if self._prices.rule_out_drafts:
            return None
        if borrower.is_prefilling and borrower.prefill_token_s.value is None:
            return None  # one session first, to learn what they cost
        unseen = len(row.tokens) - row.usage.cached_tokens  # the drafter's cache is much like ours
        worth_s = self._worth_s(row, borrower)
        compress = self._prefill_s(borrower, unseen) > _COMPRESS_AT * worth_s
        if compress:
            unseen = min(unseen, compressed_length(len(row.tokens), borrower.lease.window))
        prefill_s = self._prefill_s(borrower, unseen)
        if prefill_s < worth_s or self._starts_probe(row, prefill_s):
            return Terms(compress, int8=True)
        return None

    def repairs(self, rows: list[Generation], rolled_back: list[Generation]) -> RowOrders:
        if rows:
            self._controller.rollback_ratio.add(len(rolled_back) / len(rows))
        self._learn_from_look_aheads(rows)
        if self._prices.rule_out_drafts:
            return {}

        copy_chance = self._forecaster.copy_chance
        bare = self._drafters([row for row in rolled_back if copy_chance(row) < _SURE_COPY])
        orders = {
            row: order
            for row, borrower in bare.items()
            if (order := self._repair(row, borrower, len(bare)))
        }
        self._backlogs = {row: order.backlog for row, order in orders.items()}
        return orders

    def select(self, drafts: Mapping[str, Draft]) -> Mapping[str, Draft]:
        if self._prices.rule_out_drafts:
            return {}
        offer, borrower_of = self._forecaster.offer, self._remote.borrower_of
        scheduler = self._engine.scheduler
        self._offers = offers = {
            row: offer(row, drafts.get(row.id, NO_DRAFT), borrower_of(row))
            for row in scheduler.decoding
            if row.request.speculation
        }
        # Stay within the scheduler's limits: a second cut would let later tokens have a say.
        chances = [self._chances(row)[: scheduler.draft_slots(row)] for row in offers]
        budget = scheduler.draft_budget(self._engine.limits.max_batch_tokens)
        kept = lengths(chances, self._prices.per_token[:budget])
        return {row.id: offers[row].draft[:count] for row, count in zip(offers, kept, strict=True)}

    def look_aheads(self, rows: list[Generation], verifying: Mapping[str, Draft]) -> RowOrders:
        orders: RowOrders = {}
        for row, borrower in self._drafters([r for r in rows if r in self._offers]).items():
            odds = self._forecaster.odds(row, borrower)
            reach = prod(self._offers[row].chances[: len(verifying[row.id])])
            floors = self._auto.look_ahead(self._prices, odds, len(rows), reach).floors
            if floors and borrower.backlog(row.id) <= _MAX_BACKLOG:
                orders[row] = Order(1 + len(floors), Cutoff(odds.chances, floors, guesses=1))
        self._rows_ahead = len(orders)
        return orders

    def learn(self, plan: Plan, outcomes: list[Outcome], timing: Timing) -> None:
        auto, scheduler = self._auto, self._engine.scheduler
        self._note_mode(plan)
        if timing.late_s >= GRACE_S and not self._has_heard:
            auto.observe_wait(timing.late_s + timing.pass_s, steps=0, tokens=0)
        if self._backlogs:
            drafted = [self._offers[row].draft.drafted for row in self._backlogs]
            tokens = sum(drafted) + sum(self._backlogs.values())
            auto.observe_wait(timing.repair_s, max(drafted), tokens)
        auto.observe_pass(
            shape_of(plan), timing.pass_s, self._rows_ahead, self._remote.is_prefilling
        )
        if not scheduler.prefilling and any(row.request.speculation for row in scheduler.running):
            committed = sum(len(outcome.tokens) for outcome in outcomes)
            auto.observe_round(self._prices, len(plan), committed, sum(timing))
        if self._controller.mode is not Mode.OFF:
            auto.observe_used_drafter()
        elif self._offers:
            auto.observe_unused_drafter(self._prices, sum(timing))
        for row, outcome in zip(plan, outcomes, strict=True):
            self._forecaster.judge(self._engine.generations[row.sequence], outcome.tokens)
        self._offers, self._backlogs = {}, {}

    def _learn_from_look_aheads(self, rows: list[Generation]) -> None:
        guesses = []
        for row, borrower in self._drafters(rows).items():
            if guess := borrower.sessions[row.id].guess:
                self._forecaster.judge_guess(row, borrower, guess)
                guesses.append(guess)
        self._has_heard = bool(guesses)
        if last := max(guesses, key=lambda guess: guess.latency_s, default=None):
            self._auto.observe_look_ahead(last.steps, last.latency_s, self._rows_ahead)

    def _note_mode(self, plan: Plan) -> None:
        decoding = self._engine.scheduler.decoding
        if self._backlogs:
            self._controller.mode = Mode.ORDINARY
        elif self._rows_ahead or any(row.draft.drafted for row in plan):
            self._controller.mode = Mode.PARALLEL
        elif any(row.request.speculation and row.draft_room for row in decoding):
            self._controller.mode, self._controller.off_reason = Mode.OFF, self._off_reason()

    def _off_reason(self) -> str:
        if self._prices.rule_out_drafts:
            return "in a pass of this size, a draft token costs more than it can save"
        if not self._drafters(self._engine.scheduler.decoding):
            return "the drafter has not read the prompts: it is still at it, or that would not pay"
        return "a draft step costs more than its token is likely to save"

    def _repair(self, row: Generation, borrower: Borrower, rows: int) -> Order | None:
        """A row that is left bare may have its drafter catch up meanwhile, for a later round."""
        odds, backlog = self._forecaster.odds(row, borrower), borrower.backlog(row.id)
        if backlog <= _MAX_BACKLOG:
            if row in self._probes:
                self._probes.remove(row)
                borrower.acceptance.doubt()
                self._auto.steps.doubt()
                return Order(1, Cutoff(odds.chances, [0.0]), backlog)
            if floors := self._auto.wait(self._prices, odds, rows).floors:
                return Order(len(floors), Cutoff(odds.chances, floors), backlog)
        prefill_s = self._prefill_s(borrower, backlog)
        is_due = backlog > _MAX_BACKLOG and (
            row in self._probes or prefill_s < self._worth_s(row, borrower)
        )
        if is_due or self._starts_probe(row, prefill_s):
            self._remote.catch_up(row)
        return None

    def _chances(self, row: Generation) -> list[float]:
        """Of a row's offer, less any copied tokens that would most likely void a look-ahead."""
        draft, chances = self._offers[row]
        if draft.copied and (borrower := self._drafters([row]).get(row)):
            odds, reach = self._forecaster.odds(row, borrower), prod(chances[: draft.drafted])
            if self._auto.look_ahead(self._prices, odds, len(self._offers), reach).floors:
                doubtful = (i for i in range(draft.drafted, len(chances)) if chances[i] < 0.5)
                return chances[: next(doubtful, None)]
        return chances

    def _starts_probe(self, row: Generation, prefill_s: float) -> bool:
        if starts := self._auto.pay_for_probe(prefill_s):
            self._probes.add(row)
        return starts

    def _worth_s(self, row: Generation, borrower: Borrower) -> float:
        odds, rows = self._forecaster.odds(row, borrower), len(self._engine.scheduler.running)
        if (key := (*odds.chances, *odds.shares)) not in self._gains:
            self._gains[key] = self._auto.session_gain(self._prices, odds, rows)
        return self._auto.session_worth_s(self._prices, self._gains[key], row.draft_room)

    def _prefill_s(self, borrower: Borrower, tokens: int) -> float:
        return self._auto.background_s(tokens * (borrower.prefill_token_s.value or 0.0))

    def _drafters(self, rows: list[Generation]) -> dict[Generation, Borrower]:
        """Of those rows whose drafter could be asked now."""
        remote = self._remote
        return {row: b for row in rows if remote.is_ready(row) and (b := remote.borrower_of(row))}
