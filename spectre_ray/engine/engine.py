"""One model's requests, KV pool and runner, behind admit, plan, step and commit."""

from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass

from tokenizers import Tokenizer

from spectre_ray.engine.blocks import BlockPool
from spectre_ray.engine.generation import Generation
from spectre_ray.engine.grammar import Grammar, GrammarCompiler
from spectre_ray.engine.plan import Outcome, Plan
from spectre_ray.engine.request import Output, Request
from spectre_ray.engine.scheduler import Scheduler

_COMPILE_WAIT_S = 0.005


@dataclass(frozen=True)
class Limits:
    max_model_len: int
    kv_blocks: int  # at least enough for one request of `max_model_len`
    max_running_requests: int = 32
    max_batch_tokens: int = 96
    free_tokens: int = 6  # about how many a pass runs in the time that it takes to read the weights


class Engine:
    def __init__(
        self,
        step: Callable[[Plan], list[Outcome]],
        tokenizer: Tokenizer,
        end_tokens: frozenset[int],
        limits: Limits,
        fallbacks: Mapping[str, str] | None = None,
    ) -> None:
        self.fallbacks = dict(fallbacks or {})  # why each of these GPU kernels is not in use
        self.step = step
        self.limits = limits
        self.pool = BlockPool(limits.kv_blocks)
        self.scheduler = Scheduler(self.pool, limits.max_running_requests)
        self.generations: dict[str, Generation] = {}
        self._tokenizer = tokenizer
        self._end_tokens = end_tokens
        self.compiler = GrammarCompiler(tokenizer, end_tokens)
        self._compiling: dict[str, Future[Grammar]] = {}

    def add(self, request: Request) -> None:
        generation = Generation(request, self._tokenizer, self._end_tokens)
        self.generations[request.id] = generation
        if request.grammar is None:
            self.scheduler.waiting.append(generation)
        else:
            self._compiling[request.id] = self.compiler.compile(request.grammar, request.resume)

    def remove(self, request_id: str) -> None:
        generation = self.generations.pop(request_id, None)
        if compiling := self._compiling.pop(request_id, None):
            compiling.cancel()
        elif generation:
            self.scheduler.remove(generation)

    def collect_grammars(self, may_wait: bool) -> list[Output]:
        """Queues the requests whose grammar has compiled, and ends those whose grammar failed."""
        if may_wait and 0 < len(self._compiling) == len(self.generations):  # nothing else to do
            wait(self._compiling.values(), _COMPILE_WAIT_S, FIRST_COMPLETED)
        failures = []
        for request_id in [key for key, future in self._compiling.items() if future.done()]:
            future, generation = self._compiling[request_id], self.generations[request_id]
            if error := future.exception() or future.result().error:
                failures.append(
                    Output(request_id, [], "", generation.usage, "error", [], str(error))
                )
                self.remove(request_id)
            else:
                generation.grammar = self._compiling.pop(request_id).result()
                self.scheduler.waiting.append(generation)
        return failures

    def commit(self, plan: Plan, outcomes: list[Outcome]) -> list[Output]:
        """Applies a finished pass to the requests in it."""
        outputs = []
        for row, outcome in zip(plan, outcomes, strict=True):
            generation = self.generations[row.sequence]
            if output := generation.advance(row, outcome):
                outputs.append(output)
            self.pool.publish(generation, len(generation.tokens))
            if generation.finish_reason:
                self.remove(generation.id)
        return outputs
