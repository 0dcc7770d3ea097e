"""How many replicas one model's requests need, with drafts and without, from its measured costs.

A replica spends a share `w` of its time on work that grows with its requests, and the rest on
rounds that cost the same for any batch. So a token takes `lone / (1 − w)`, where `lone` is its time
on an empty replica. Drafts shorten `lone`, which leaves room for more work at the same latency.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from spectre_ray.router.reports import LatencyTarget, Load

_FULLEST = 0.75  # of a replica's batch capacity, on average, so that few requests wait
_LEAST_WORK = 0.15  # a target that asks for emptier replicas than this cannot be bought


@dataclass(frozen=True)
class ModelLoad:
    """A model's, over all its replicas."""

    work: float  # replicas' worth
    rows: float  # requests that would be in flight with no such work, and no drafts
    plain_token_s: float
    speed_up: float  # that drafts give now
    prompt_s: float  # of prefill
    batch_capacity: float
    spread: float

    @classmethod
    def of(cls, loads: Sequence[Load]) -> "ModelLoad":
        timed = [load for load in loads if load.lone_token_s and load.sustained_requests]

        def mean(figure: Callable[[Load], float], otherwise: float) -> float:
            requests = sum(load.sustained_requests for load in timed)
            total = sum(load.sustained_requests * figure(load) for load in timed)
            return total / requests if timed else otherwise

        prefill, prompts = sum(e.prefill_share for e in loads), sum(e.prompts_per_s for e in loads)
        return cls(
            work=sum(e.work_share for e in loads),
            rows=sum(e.sustained_requests * max(0, 1 - e.work_share) * e.speed_up for e in loads),
            plain_token_s=mean(lambda load: (load.lone_token_s or 0) * load.speed_up, 0.0),
            speed_up=1 / mean(lambda load: 1 / load.speed_up, 1.0),
            prompt_s=prefill / prompts if prompts else 0.0,
            batch_capacity=mean(lambda load: load.batch_capacity, math.inf),
            spread=mean(lambda load: load.spread, 1.0),
        )

    def replicas_at(self, requests: float, speed_up: float) -> float:
        """So that each has that many in flight."""
        return self.work + self.rows / speed_up / requests

    def replicas_for(self, target: LatencyTarget, speed_up: float) -> float:
        for_tokens = 1 - self.spread * self.plain_token_s / speed_up / target.per_token_s
        # As in an M/M/1 queue, whose waits are exponential.
        for_prompts = 1 + self.prompt_s * math.log(target.miss) / target.first_token_s
        most_work = max(min(for_tokens, for_prompts), _LEAST_WORK)
        return max(
            self.work / most_work, self.replicas_at(_FULLEST * self.batch_capacity, speed_up)
        )
