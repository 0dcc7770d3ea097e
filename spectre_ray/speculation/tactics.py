"""The choices in a round, and how the paper's policies make them."""

from collections.abc import Mapping
from typing import Protocol, TypeAlias

from spectre_ray.controller.controller import Controller, Mode, Policy
from spectre_ray.controller.cost import DISTURBED_TRUST, PASS_NOISE, CostCurve, Shape
from spectre_ray.engine.generation import Generation
from spectre_ray.engine.plan import Draft, Outcome, Plan
from spectre_ray.speculation.borrower import Borrower, Order, Terms
from spectre_ray.speculation.drafts import RemoteDrafts
from spectre_ray.speculation.stopwatch import Timing

RowOrders: TypeAlias = dict[Generation, Order]


class Tactics(Protocol):
    """Called in this order, each round."""

    pass_cost: CostCurve  # its own: the paper's cruder timings must not set `auto`'s prices

    def begin(self) -> None: ...

    def terms(self, row: Generation, borrower: Borrower) -> Terms | None:
        """Of a session for a request that has none, if it should have one."""

    def repairs(self, rows: list[Generation], rolled_back: list[Generation]) -> RowOrders:
        """The drafts to wait for."""

    def select(self, drafts: Mapping[str, Draft]) -> Mapping[str, Draft]:
        """What to verify, given what the drafters have supplied."""

    def look_aheads(self, rows: list[Generation], verifying: Mapping[str, Draft]) -> RowOrders:
        """The drafts to have made during the pass."""

    def learn(self, plan: Plan, outcomes: list[Outcome], timing: Timing) -> None: ...


class PaperTactics:
    """One mode for the whole batch, and γ tokens for every row."""

    def __init__(self, remote: RemoteDrafts, controller: Controller, free_tokens: int) -> None:
        self.pass_cost = CostCurve(PASS_NOISE, free_tokens)
        self._remote = remote
        self._controller = controller
        self._looks_ahead = False

    def begin(self) -> None:
        pass

    def terms(self, row: Generation, borrower: Borrower) -> Terms | None:
        return Terms(compress=self._controller.drafting_is_critical)

    def repairs(self, rows: list[Generation], rolled_back: list[Generation]) -> RowOrders:
        if not rows or self._controller.decide(len(rolled_back) / len(rows)) is Mode.PARALLEL:
            return {}
        return dict.fromkeys(rolled_back, Order(self._controller.gamma - 1))

    def select(self, drafts: Mapping[str, Draft]) -> Mapping[str, Draft]:
        return drafts

    def look_aheads(self, rows: list[Generation], verifying: Mapping[str, Draft]) -> RowOrders:
        controller = self._controller
        self._looks_ahead = bool(rows) and controller.policy in (Policy.PARALLEL, Policy.HYBRID)
        return dict.fromkeys(rows, Order(controller.gamma)) if self._looks_ahead else {}

    def learn(self, plan: Plan, outcomes: list[Outcome], timing: Timing) -> None:
        """These policies decide nothing by it, but their speed-up is reckoned from it."""
        controller, remote, pass_s = self._controller, self._remote, timing.pass_s
        if self._looks_ahead and any(b.lease.shares_cores for b in remote.borrowers.values()):
            drafting_s = controller.gamma * (controller.draft_step_s.value or 0.0)
            pass_s = max(pass_s - drafting_s, pass_s / 2)
        self.pass_cost.observe(
            shape_of(plan), pass_s, trust=DISTURBED_TRUST if remote.is_prefilling else 1
        )


def shape_of(plan: Plan) -> Shape:
    runs = [(len(row.tokens) + len(row.draft), row.start) for row in plan]
    return Shape(
        tokens=sum(count for count, _ in runs),
        context=sum(start + count for count, start in runs),
        attention=sum(count * (start + count) for count, start in runs),
    )
