"""Fills each pass from one token budget: decodes first, then their drafts, then prefill."""

from collections.abc import Callable

import numpy as np

from spectre_ray.engine.blocks import BlockPool
from spectre_ray.engine.fair_queue import FairQueue, victim
from spectre_ray.engine.generation import Generation
from spectre_ray.engine.plan import Drafts, Plan
from spectre_ray.engine.slots import COLUMNS, Ints, Slots, blocks_for
from spectre_ray.kernels.batch import BLOCK_TOKENS

MAX_SCORED_TOKENS = 96
"""Of prompts, in a pass. Each takes the host 0.7 ms with a vocabulary of 150,000."""


class Scheduler:
    """Its arrays are by request slot."""

    def __init__(self, slots: Slots, pool: BlockPool, retire: Callable[[Generation], None]) -> None:
        """`retire` is told of a request just before it loses its slot."""
        self.waiting = FairQueue()
        self.running: dict[int, Generation] = {}  # by slot, oldest first
        self.watched: dict[int, Generation] = {}  # those of them whose every row is made by hand
        self.length = slots.length[: slots.requests]
        self.limit = np.zeros_like(self.length)  # the length at which each must end
        self.speculates = np.zeros(slots.requests, np.bool_)
        self.reclaim: Callable[[], bool] = lambda: False
        """Frees some KV held outside the scheduler, and says whether there was any."""
        self._slots, self._pool, self._retire = slots, pool, retire
        self._all = np.arange(slots.requests)
        self._refused: Generation | None = None  # for lack of KV, since the last departure

    @property
    def pending(self) -> Ints:
        """Tokens to run before the next can be picked: 1 when decoding, more in prefill."""
        return self.length - self._slots.computed[: len(self.length)]

    @property
    def room(self) -> Ints:
        """The longest draft that, with its bonus, stays within `max_tokens`."""
        return self.limit - self.length - 1

    @property
    def batch_capacity(self) -> float:
        """How many requests like those that are running it has room for."""
        blocks = min(int(self._slots.block_count[: len(self._all)].sum()), self._pool.used)
        fitting = len(self.running) * self._pool.size / blocks if blocks else len(self._all)
        return min(fitting, len(self._all))

    @property
    def free_slots(self) -> int:
        return len(self._all) - len(self.running)

    def remove(self, generation: Generation) -> None:
        self._refused = None
        if (slot := generation.slot) is None:
            self.waiting.remove(generation)
            return
        self._retire(generation)
        del self.running[slot]
        self.watched.pop(slot, None)
        self._pool.publish(self._all[slot : slot + 1], self.length[slot : slot + 1])
        self._pool.release(slot)
        generation.slot, self.limit[slot], self.speculates[slot] = None, 0, False

    def admit(self) -> None:
        """Finds KV for every running request's next token, then for as many waiting as fit."""
        while self._pool.reserve(self._all, self.length):
            if not self.reclaim():
                self._preempt(victim(self.running.values()))

        while self.free_slots and (first := self.waiting.first(self.running.values())):
            if first is self._refused:  # a try costs time in proportion to its prompt
                break
            if self._start(first):
                self.waiting.take(first)
            elif not self._could_fit(first) or not self.reclaim():
                if self.running and not (self.pending > 1).any():  # no prefix of it is on its way
                    self._refused = first
                break

    def draft_budget(self, budget: int) -> int:
        """The draft tokens that a pass of `budget` has room for."""
        pending = self.pending
        decodes = int(np.count_nonzero(pending == 1))
        for_prefill = min(budget // 4, int(pending.sum()) - decodes)
        return max(0, budget - decodes - for_prefill)

    def draft_room(self) -> Ints:
        """The draft that each is sure of room for, whatever KV the others take."""
        has_spare = self._pool.free >= len(self.running)
        capacity = (self._slots.block_count[: len(self.length)] + has_spare) * BLOCK_TOKENS
        room: Ints = np.minimum(self.limit - 1, capacity) - self.length
        return np.where(self.pending == 1, np.maximum(room, 0), 0)

    def plan(self, budget: int, drafts: Drafts | None = None) -> Plan:
        """Every decoding request gets its row, even past `budget`. Call `admit` first.

        Drafts must be within `draft_room`.
        """
        pending = self.pending
        counts = (pending == 1).astype(np.int64)
        kept = self._place(drafts, self.draft_budget(budget)) if drafts else None
        if len(prefilling := (pending > 1).nonzero()[0]):
            used = int(counts.sum()) + (0 if kept is None else int(kept.sum()))
            counts[prefilling] = self._share_prefill(prefilling, budget - used)

        rows = counts.nonzero()[0]
        plan = Plan.of(self._slots, rows, counts[rows])
        if drafts and kept is not None:
            picks = plan.picks + (kept := kept[rows])
            plan = plan._replace(
                counts=plan.counts + kept,
                picks=picks,
                logits=picks,
                drafted=np.minimum(drafts.drafted[rows], kept),
                proposals=drafts.proposals and drafts.proposals.part(rows),
            )
        return self._with_watched_rows(plan) if self.watched else plan

    def chain(self, plan: Plan, steps: Ints) -> Plan:
        """Has decoding rows take up to `steps` tokens in a row, as far as they have room."""
        more = np.minimum(steps - 1, self.draft_room()[plan.slots])
        self._pool.reserve(plan.slots, self.length[plan.slots] + more)
        return plan._replace(steps=1 + more)

    def _start(self, generation: Generation) -> bool:
        slot, request = int(self.length.argmin()), generation.request
        self._slots.occupy(slot, generation.tokens, generation.sampling, logprobs=request.logprobs)
        self._slots.adapter[slot], digest = generation.lora_slot, generation.adapter_digest
        salt = (b"adapted" + digest if digest else b"own") + request.cache_salt
        if not self._pool.admit(slot, salt, generation.reusable):
            return False
        generation.start(slot, cached_tokens=int(self._slots.computed[slot]))
        self.running[slot] = generation
        self.limit[slot] = len(request.prompt) + request.max_tokens
        self.speculates[slot] = request.speculation
        if generation.grammar or request.score_prompt:
            self.watched[slot] = generation
        return True

    def _place(self, drafts: Drafts, budget: int) -> Ints:
        """Writes the drafts into their slots, the first of every row before the second of any."""
        kept = drafts.counts
        if kept.sum() > budget:
            by_depth = COLUMNS[: drafts.tokens.shape[1], None] < kept
            kept = (by_depth & (by_depth.cumsum().reshape(by_depth.shape) <= budget)).sum(axis=0)
        rows = kept.nonzero()[0]
        self._slots.write_ahead(rows, drafts.tokens[rows])
        refused = self._pool.reserve(self._all, self.length + kept)
        assert not refused, "a draft is beyond its room"
        return kept

    def _share_prefill(self, rows: Ints, budget: int) -> list[int]:
        """The oldest prompt is sure of half and the shortest go next: none waits out a long one."""
        pending, counts = self.pending[rows].tolist(), [0] * len(rows)
        turns = [(int(self._slots.serial[rows].argmin()), (budget + 1) // 2)]
        turns += [(row, budget) for row in sorted(range(len(rows)), key=pending.__getitem__)]
        is_scored = [self.running[slot].is_scoring_prompt for slot in rows.tolist()]
        to_score = MAX_SCORED_TOKENS
        for row, limit in turns:
            count = max(0, min(pending[row] - counts[row], limit, budget))
            if is_scored[row]:
                count = min(count, to_score)
                to_score -= count
            counts[row] += count
            budget -= count
        return counts

    def _with_watched_rows(self, plan: Plan) -> Plan:
        masks, logits = {}, plan.logits.copy()
        for row, slot in enumerate(plan.slots.tolist()):
            if generation := self.watched.get(slot):
                if generation.is_scoring_prompt:
                    logits[row] = plan.counts[row]
                if generation.grammar and plan.picks[row]:
                    draft = self._slots.tokens[slot, self.length[slot] :][: plan.picks[row] - 1]
                    masks[row] = generation.grammar.masks(draft.tolist())
        return plan._replace(masks=masks, logits=logits)

    def _could_fit(self, generation: Generation) -> bool:
        """If all the KV held outside the scheduler were freed."""
        slots = self._slots
        if not slots.length[slots.requests :].any():
            return False
        tables = [slots.blocks[slot, : slots.block_count[slot]] for slot in self.running]
        held = len(np.unique(np.concatenate(tables))) if tables else 0
        return bool(held + blocks_for(len(generation.tokens)) <= self._pool.size)

    def _preempt(self, generation: Generation) -> None:
        """It will recompute its KV, less whatever the prefix cache still has by then."""
        self.remove(generation)
        generation.preemptions += 1
        if not generation.finish_reason:
            self.waiting.add(generation)
