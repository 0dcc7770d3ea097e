"""One model's requests, KV pool and runner. A turn is admit, plan, launch, finish and commit."""

from collections import deque
from collections.abc import Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from spectre_ray.engine.blocks import BlockPool
from spectre_ray.engine.generation import Generation
from spectre_ray.engine.grammar import Grammar, GrammarCompiler
from spectre_ray.engine.lora_slots import LoraSlots
from spectre_ray.engine.outbox import Outbox
from spectre_ray.engine.plan import Picks, Plan, Runner
from spectre_ray.engine.request import ADAPTER_FAULT, Output, Request
from spectre_ray.engine.scheduler import Scheduler
from spectre_ray.engine.slots import MAX_REQUESTS, Slots, Tokens
from spectre_ray.models.turns import NO_CHAT_FORMAT, ChatFormat

_COMPILE_WAIT_S = 0.005
_PROMPT_END_TOKENS, _ANSWER_TOKENS = 32, 8192  # that are remembered of one


@dataclass(frozen=True)
class Limits:
    max_model_len: int
    kv_blocks: int  # at least enough for one request of `max_model_len`
    max_running_requests: int = 32
    max_batch_tokens: int = 96
    free_tokens: int = 6  # about how many a pass runs in the time that it takes to read the weights
    remembered_tokens: int = 0  # of earlier answers, to draft from


class Answer(NamedTuple):
    """One that has ended."""

    cache_salt: bytes
    prompt: Tokens  # its last few
    tokens: Tokens


class Engine:
    def __init__(
        self,
        runner: Runner,
        tokenizer: Tokenizer,
        end_tokens: frozenset[int],
        limits: Limits,
        fallbacks: Mapping[str, str] | None = None,
        has_int8_copy: bool = False,
        chat_format: ChatFormat = NO_CHAT_FORMAT,
        adapters: LoraSlots | None = None,
    ) -> None:
        self._adapters = adapters
        self.chat_format = chat_format
        self.has_int8_copy = has_int8_copy
        self.fallbacks = dict(fallbacks or {})  # why each of these GPU kernels is not in use
        self.runner = runner
        self.limits = limits
        self.slots = Slots(limits.max_running_requests, limits.max_model_len)
        self.pool = BlockPool(limits.kv_blocks, self.slots)
        self._outbox = Outbox(self.slots)
        self.scheduler = Scheduler(self.slots, self.pool, self._outbox.retire)
        self.generations: dict[str, Generation] = {}  # until their last output is collected
        self.answers: deque[Answer] = deque(maxlen=MAX_REQUESTS)  # until they are remembered
        self.compiler = GrammarCompiler(tokenizer, end_tokens)
        self._tokenizer = tokenizer
        self.end_tokens = end_tokens
        self._compiling: dict[str, Future[Grammar]] = {}
        self._stopped: list[Generation] = []  # by their text, while a pass may have held them

    @property
    def waiting(self) -> int:
        """The requests that wait for a slot, an adapter or a grammar."""
        for_adapters = self._adapters.waiting if self._adapters else 0
        return len(self.scheduler.waiting) + for_adapters + len(self._compiling)

    def add(self, request: Request) -> None:
        generation = Generation(request, self._tokenizer, self.end_tokens)
        self.generations[request.id] = generation
        if request.adapter is None:
            self._enqueue(generation)
        elif self._adapters:
            self._adapters.add(generation)
        else:
            self._fail(generation, f"{ADAPTER_FAULT}this replica started before its model had any")

    def remove(self, request_id: str) -> None:
        """Never during a pass."""
        if generation := self.generations.pop(request_id, None):
            self._outbox.outputs = [each for each in self._outbox.outputs if each.id != request_id]
        awaited_adapter = generation and self._adapters and self._adapters.release(generation)
        if compiling := self._compiling.pop(request_id, None):
            compiling.cancel()
        elif generation and not awaited_adapter and not generation.finish_reason:
            generation.finish_reason = "error"  # so that it has nothing more to say
            self.scheduler.remove(generation)

    def admit(self, may_wait: bool = False) -> None:
        """If it `may_wait`, and has nothing else to do, it waits briefly for its threads."""
        if (adapters := self._adapters) and adapters.waiting:
            is_idle = may_wait and adapters.waiting == len(self.generations)
            patience_s = _COMPILE_WAIT_S * is_idle
            for generation, fault in adapters.collect(self.scheduler.free_slots, patience_s):
                if fault:
                    self._fail(generation, ADAPTER_FAULT + fault)
                else:
                    self._enqueue(generation)
        if self._compiling:
            self._collect_grammars(may_wait)
        self.scheduler.admit()

    def commit(self, plan: Plan, picks: Picks) -> None:
        """Applies a finished pass to the requests in it, and lets go of those that have ended."""
        scheduler, rows = self.scheduler, plan.slots
        length = plan.advance(self.slots, picks)
        self._outbox.note(plan, picks)
        for row, scores in picks.scores.items():
            scheduler.running[int(rows[row])].add_scores(int(plan.starts[row]), scores)

        may_end = length >= scheduler.limit[rows]
        for token in self.end_tokens:
            found, column = (picks.tokens == token).nonzero()
            may_end[found[column < picks.counts[found]]] = True
        for slot in [*scheduler.watched, *rows[may_end & (picks.counts > 0)].tolist()]:
            if generation := scheduler.running.get(slot):
                self._outbox.flush(generation)
                if generation.finish_reason:
                    scheduler.remove(generation)

    def collect(self, now: float) -> list[Output]:
        """The outputs that are due. This is the slow part of a turn, and may overlap a pass."""
        outbox, scheduler = self._outbox, self.scheduler
        outbox.flush_due(scheduler.running, now)
        rows = scheduler.length.nonzero()[0]
        self.pool.publish(rows, scheduler.length[rows])
        outputs, outbox.outputs = outbox.outputs, []
        for output in outputs:
            if output.finish_reason and (ended := self.generations.pop(output.id, None)):
                self._stopped.append(ended)
                if self.limits.remembered_tokens and ended.request.speculation:
                    self.answers.append(_answer_of(ended))
        return outputs

    def reap(self) -> None:
        """Frees the slots of the requests that `collect` found stopped. Never during a pass."""
        while self._stopped:
            if (generation := self._stopped.pop()).slot is not None:
                self.scheduler.remove(generation)
            if self._adapters:
                self._adapters.release(generation)

    def _enqueue(self, generation: Generation) -> None:
        if (request := generation.request).grammar is None:
            self.scheduler.waiting.add(generation)
        else:
            self._compiling[request.id] = self.compiler.compile(request.grammar, request.resume)

    def _fail(self, generation: Generation, cause: str) -> None:
        generation.finish_reason = "error"
        failure = Output(generation.request.id, [], "", generation.usage, "error", [], cause)
        self._outbox.outputs.append(failure)

    def _collect_grammars(self, may_wait: bool) -> None:
        """Queues the requests whose grammar has compiled, and ends those whose grammar failed."""
        if may_wait and len(self._compiling) == len(self.generations):
            wait(self._compiling.values(), _COMPILE_WAIT_S, FIRST_COMPLETED)
        for request_id in [key for key, future in self._compiling.items() if future.done()]:
            future, generation = self._compiling.pop(request_id), self.generations[request_id]
            if error := future.exception() or future.result().error:
                self._fail(generation, str(error))
            else:
                generation.grammar = future.result()
                self.scheduler.waiting.add(generation)


def _answer_of(ended: Generation) -> Answer:
    request, start = ended.request, len(ended.request.prompt)
    parts = request.prompt[-_PROMPT_END_TOKENS:], ended.tokens[start : start + _ANSWER_TOKENS]
    return Answer(request.cache_salt, *(np.array(each, np.int32) for each in parts))
