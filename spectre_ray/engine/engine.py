"""One model's requests, KV pool and runner, behind admit, plan, step and commit."""

from collections.abc import Callable
from dataclasses import dataclass

from tokenizers import Tokenizer

from spectre_ray.engine.blocks import BlockPool
from spectre_ray.engine.generation import Generation
from spectre_ray.engine.plan import Outcome, Plan
from spectre_ray.engine.request import Output, Request
from spectre_ray.engine.scheduler import Scheduler


@dataclass(frozen=True)
class Limits:
    max_model_len: int
    kv_blocks: int  # at least enough for one request of `max_model_len`
    max_running_requests: int = 32
    max_batch_tokens: int = 96


class Engine:
    def __init__(
        self,
        step: Callable[[Plan], list[Outcome]],
        tokenizer: Tokenizer,
        end_tokens: frozenset[int],
        limits: Limits,
    ) -> None:
        self.step = step
        self.limits = limits
        self.pool = BlockPool(limits.kv_blocks)
        self.scheduler = Scheduler(self.pool, limits.max_running_requests)
        self.generations: dict[str, Generation] = {}
        self._tokenizer = tokenizer
        self._end_tokens = end_tokens

    def add(self, request: Request) -> None:
        generation = Generation(request, self._tokenizer, self._end_tokens)
        self.generations[request.id] = generation
        self.scheduler.waiting.append(generation)

    def remove(self, request_id: str) -> None:
        if generation := self.generations.pop(request_id, None):
            self.scheduler.remove(generation)

    def commit(self, plan: Plan, outcomes: list[Outcome]) -> list[Output]:
        """Applies a finished pass to the requests in it."""
        outputs = []
        for row, outcome in zip(plan, outcomes, strict=True):
            generation = self.generations[row.sequence]
            generation.computed += len(row.tokens)
            if outcome.tokens:
                outputs.append(generation.commit(outcome.tokens, drafted=len(row.draft)))
            self.pool.publish(generation, len(generation.tokens))
            if generation.finish_reason:
                self.remove(generation.id)
        return outputs
