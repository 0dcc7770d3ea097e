"""A simulated replica: sets its batch's rates from its costs and its leases, and reports load."""

import math
from typing import NamedTuple

import numpy as np
import simpy
from msgspec.structs import replace

from spectre_ray.controller.cost import PASS_NOISE, CostCurve
from spectre_ray.controller.effort import Effort
from spectre_ray.controller.payoff import Payoff
from spectre_ray.emulation.costs import PassCosts
from spectre_ray.engine.plan import Shape
from spectre_ray.engine.slots import Reals
from spectre_ray.router.meter import LoadMeter
from spectre_ray.router.reports import Load
from spectre_ray.tools.sim.fleet.batch import FluidBatch, Rates
from spectre_ray.tools.sim.fleet.model import ModelSpec
from spectre_ray.tools.sim.fleet.paces import PLAIN_PACE, Pace, Paces, step_seconds
from spectre_ray.tools.traffic.record import RequestRecord
from spectre_ray.tools.traffic.schedule import Arrival


class DraftSupply(NamedTuple):
    """What a target's drafters offer it."""

    step_s: float  # of the slowest
    acceptance: float
    share: float = 1.0  # of its rows, that their own users leave room for


class DraftLoad(NamedTuple):
    """What a drafter's targets take from it."""

    drafting: float = 0.0  # the share of its time in draft steps, in which own decodes ride
    opening: float = 0.0  # and in sessions' prefill
    rows: float = 0.0  # of a draft step
    context: float = 0.0


class FleetEnvironment(simpy.Environment):
    def __init__(self, paces: Paces, period_s: float) -> None:
        super().__init__()
        self.paces, self.host, self.period_s = paces, paces.host, period_s
        self.finished: list[RequestRecord] = []


class SimulatedReplica:
    def __init__(self, env: FleetEnvironment, model: ModelSpec, id_: str) -> None:
        self.env, self.model = env, model
        self.own_drafter = model.own_drafter and SimulatedReplica(env, model.own_drafter, "")
        self.profile = replace(model.profile, id=id_)
        self.batch = FluidBatch(model, env.now)
        self.supply: DraftSupply | None = None
        self.draft_load = DraftLoad()
        self.is_lent = False
        self.load = Load()
        self.drafter_share = 0.0  # of the time, that it keeps each of its drafters at work
        self.prefill_share = 0.0  # of its time since it was last measured
        self.mean_requests = 0.0  # likewise
        self._wake: simpy.Event | None = None
        self._at = self._measured_at = env.now
        self._meter, self._effort = LoadMeter(env.now), Effort()
        self._request_s = self._lent_s = self._own_s = 0.0
        self._work_share = self._plain_token_s = 0.0  # at the present rates
        self._payoff, self._passes = Payoff(), _KnownCurve(model.costs.exact)
        self._prefill_part = self._prefill_s = self._mixed_s = self._decoding_s = 0.0
        self._last_decoded = 1, 1.0  # rows, and their context

    def submit(self, arrival: Arrival) -> None:
        self._catch_up()
        self.batch.add(arrival)
        self.replan()

    def step_s(self, rows: float = 0, context: float = 0, chained: int = 1) -> float:
        """Of a plain step of its own decoding rows, with so many more."""
        rows, context = self.batch.rows + rows, self.batch.context + context
        return step_seconds(self.model.costs.exact, self.env.host, rows, context, chained)

    def _catch_up(self) -> None:
        batch, now = self.batch, self.env.now
        elapsed_s, self._at = now - self._at, now
        lent_s = elapsed_s * (self.draft_load.drafting + self.draft_load.opening)
        self._lent_s += lent_s
        if batch.requests:
            self._own_s += elapsed_s - lent_s
            tokens = elapsed_s * batch.rates.tokens * bool(batch.rows)
            self._effort.add(elapsed_s, elapsed_s * self._work_share, tokens, self._plain_token_s)
        if batch.prefilling:
            self._mixed_s += elapsed_s
            self._prefill_s += elapsed_s * self._prefill_part
            self._effort.prefill_s += elapsed_s * self._prefill_part
            prompt_tokens = batch.prefilling[0].prompt_tokens
            self._effort.prompts += elapsed_s * batch.rates.prefill / max(1, prompt_tokens)
        elif batch.rows:
            self._decoding_s += elapsed_s
            self._last_decoded = batch.rows, batch.context
        for request in batch.advance(now):
            self.env.finished.append(request)
            if request.per_token_s:
                self._meter.note_answer(request.per_token_s)

    def replan(self) -> None:
        self.batch.rates, self._wake = self._rates(), None
        if (wait_s := self.batch.next_event_s()) < math.inf:
            self._wake = self.env.timeout(wait_s)
            self._wake.callbacks.append(self._on_wake)

    def measure(self) -> Load:
        """Call `replan` after it, once `supply` and `draft_load` are set."""
        self._catch_up()
        batch, now = self.batch, self.env.now
        elapsed_s, self._measured_at = max(now - self._measured_at, 1e-9), now
        self._request_s += batch.request_s
        self.mean_requests, batch.request_s = batch.request_s / elapsed_s, 0.0
        self.prefill_share = self._prefill_s / elapsed_s
        if self.model.speculates and self._mixed_s + self._decoding_s:
            rows, context = self._last_decoded
            self._payoff.observe_unhelpable(self._mixed_s)
            self._payoff.observe_decoding(self._passes, rows, int(context), rows, self._decoding_s)
        self._prefill_s = self._mixed_s = self._decoding_s = 0.0
        totals = self._request_s, self._lent_s, self._own_s, self._effort
        load = self._meter.measure(*totals, self.profile.latency_target, now)
        self.load = replace(
            load,
            is_compute_bound=self._payoff.is_compute_bound,
            batch_capacity=batch.batch_capacity,
        )
        return self.load

    def _on_wake(self, event: simpy.Event) -> None:
        if event is self._wake:
            self._catch_up()
            self.replan()

    def _rates(self) -> Rates:
        model, batch, draft_load, host = self.model, self.batch, self.draft_load, self.env.host
        costs, rows, context = model.costs.exact, batch.rows, batch.context
        pace, round_s, chunk, chunk_s = PLAIN_PACE, 0.0, 0.0, 0.0
        if rows:
            round_s = self.step_s()
            if supply := self.supply:
                cost = supply.step_s / round_s
                pace = self.env.paces.pace(model, supply.acceptance, rows, context / rows, cost)
                if (share := supply.share) < 1:
                    blend = zip(pace, PLAIN_PACE, strict=True)
                    pace = Pace(*(share * ours + (1 - share) * plain for ours, plain in blend))
                round_s *= pace.stretch
        if batch.prefilling:
            chunk, chunk_s = self._chunk(rows * pace.width)
        if not round_s + chunk_s:
            self.drafter_share = 0.0
            return Rates()

        # Own prefill gets what lending leaves, and at least the turn that fairness gives it.
        left = 1 - draft_load.drafting - draft_load.opening
        rounds = max(left, 1 / (1 + model.lending.fairness_steps)) / (round_s + chunk_s)
        tokens = rounds * pace.tokens
        if rows and draft_load.rows:
            tokens += draft_load.drafting / self.step_s(draft_load.rows, draft_load.context)
        self._prefill_part = rounds * chunk_s
        lone_s = costs.seconds(Shape(1))
        pass_s = costs.seconds(Shape(rows * pace.width, context, context * pace.width))
        self._work_share = rounds * (pass_s - lone_s + chunk_s)
        self._plain_token_s = lone_s + host.round_s
        self.drafter_share = pace.drafter_share * rounds * round_s
        return Rates(
            prefill=rounds * chunk,
            tokens=tokens,
            drafted_rounds=rounds * pace.drafted,
            drafted=rounds * (pace.width - 1),
            accepted=rounds * (pace.tokens - 1),
        )

    def _chunk(self, decoding_tokens: float) -> tuple[float, float]:
        """The prompt tokens that join a round, and the time that they add to it."""
        costs, host, batch = self.model.costs.exact, self.env.host, self.batch
        budget = self.model.limits.max_batch_tokens
        chunk = min(batch.prompt_tokens, max(budget - decoding_tokens, budget // 4, 1))
        seen = batch.prefilling[0].prompt_tokens / 2  # by its mean token
        shape = Shape(decoding_tokens + chunk * (1 - costs.head_share), seen, chunk * seen)
        without_s = costs.seconds(Shape(decoding_tokens)) if decoding_tokens else -host.round_s
        return chunk, max(0.0, costs.seconds(shape) - without_s) + host.row_s


class _KnownCurve(CostCurve):
    """What a target would have learnt that its passes cost."""

    def __init__(self, costs: PassCosts) -> None:
        super().__init__(PASS_NOISE, free_tokens=1)
        self._costs = costs

    def seconds(self, shape: Shape) -> float:
        return self._costs.seconds(shape)

    def token_seconds(self, after: int, count: int, context: float) -> Reals:
        seconds, sizes = self.seconds, range(after, after + count)
        return np.array([seconds(Shape(n + 1, 0, context)) - seconds(Shape(n)) for n in sizes])
