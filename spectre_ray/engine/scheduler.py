"""Fills each pass from one token budget: decodes first, then their drafts, then prefill."""

from collections import deque
from collections.abc import Callable, Mapping

from spectre_ray.engine.blocks import BlockPool, blocks_for
from spectre_ray.engine.generation import Generation
from spectre_ray.engine.plan import NO_DRAFT, Draft, Plan
from spectre_ray.kernels.batch import BLOCK_TOKENS


class Scheduler:
    def __init__(self, pool: BlockPool, max_running: int) -> None:
        self.waiting: deque[Generation] = deque()
        self.running: list[Generation] = []  # oldest first
        self.reclaim: Callable[[], bool] = lambda: False
        """Frees some KV held outside the scheduler, and says whether there was any."""
        self._pool = pool
        self._max_running = max_running

    @property
    def decoding(self) -> list[Generation]:
        return [generation for generation in self.running if generation.pending == 1]

    @property
    def prefilling(self) -> list[Generation]:
        return [generation for generation in self.running if generation.pending > 1]

    def remove(self, generation: Generation) -> None:
        (self.running if generation in self.running else self.waiting).remove(generation)
        self._pool.release(generation)

    def admit(self) -> None:
        """Finds KV for every running request's next token, then for as many waiting as fit."""
        for generation in list(self.running):
            while generation in self.running and not self._pool.reserve(
                generation, len(generation.tokens)
            ):
                if not self.reclaim():
                    self._preempt(self.running[-1])

        while self.waiting and len(self.running) < self._max_running:
            if self._pool.admit(self.waiting[0]):
                generation = self.waiting.popleft()
                if not (generation.usage.completion_tokens or generation.was_preempted):
                    generation.usage.cached_tokens = generation.computed
                self.running.append(generation)
            elif not self._could_fit(self.waiting[0]) or not self.reclaim():
                break

    def draft_budget(self, budget: int) -> int:
        """The draft tokens that a pass of `budget` has room for."""
        for_prefill = min(budget // 4, sum(generation.pending for generation in self.prefilling))
        return max(0, budget - len(self.decoding) - for_prefill)

    def draft_slots(self, generation: Generation) -> int:
        """The draft tokens that it is sure of KV for, whatever the others take."""
        has_spare = self._pool.size - self._pool.used >= len(self.running)
        return (len(generation.blocks) + has_spare) * BLOCK_TOKENS - len(generation.tokens)

    def plan(self, budget: int, drafts: Mapping[str, Draft]) -> Plan:
        """Every decoding request gets its row, even past `budget`. Call `admit` first."""
        decoding, prefilling = self.decoding, self.prefilling
        for_drafts = self.draft_budget(budget)
        all_fit = sum(map(len, drafts.values())) <= for_drafts
        budget -= len(decoding)

        plan: Plan = []
        for index, generation in enumerate(decoding):
            draft = drafts.get(generation.id, NO_DRAFT)
            if draft:
                share = for_drafts if all_fit else for_drafts // (len(decoding) - index)
                draft = draft[: max(0, min(share, generation.draft_room))]
                if not self._pool.reserve(generation, len(generation.tokens) + len(draft)):
                    draft = NO_DRAFT
            plan.append(generation.next_row(1, draft))
            budget, for_drafts = budget - len(draft), for_drafts - len(draft)

        # The oldest prompt is sure of half, and the shortest go next: none waits out a long one.
        counts = dict.fromkeys(prefilling, 0)
        turns = [(oldest, (budget + 1) // 2) for oldest in prefilling[:1]]
        turns += [(each, budget) for each in sorted(prefilling, key=lambda each: each.pending)]
        for generation, limit in turns:
            count = max(0, min(generation.pending - counts[generation], limit, budget))
            counts[generation] += count
            budget -= count
        return plan + [each.next_row(count) for each, count in counts.items() if count]

    def _could_fit(self, generation: Generation) -> bool:
        """If all the KV held outside the scheduler were freed."""
        held = {block for other in self.running for block in other.blocks}
        return len(held) + blocks_for(len(generation.tokens)) <= self._pool.size

    def _preempt(self, generation: Generation) -> None:
        """It will recompute its KV, less whatever the prefix cache still has by then."""
        self.remove(generation)
        generation.was_preempted = True
        self.waiting.appendleft(generation)
