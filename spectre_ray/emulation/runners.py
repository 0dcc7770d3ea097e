"""The emulated device's two halves: one says what a pass yields, and one how long it takes."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from spectre_ray.emulation.script import Script
from spectre_ray.engine.plan import Picks, Plan, Proposals, Runner
from spectre_ray.engine.request import Score
from spectre_ray.engine.slots import COLUMNS, Slots, Tokens


@dataclass(frozen=True)
class ScriptedRunner:
    """It has no logits. So penalties and bias change nothing, and each token is certain."""

    script: Script
    is_async = True

    def can_chain(self, slots: Slots, plan: Plan) -> bool:
        """Where a GPU could."""
        return not plan.needs_host(slots)

    def launch(self, slots: Slots, plan: Plan) -> Callable[[], Picks]:
        rows, width = plan.slots, int(max(plan.picks.max(), plan.steps.max()))
        requests = [slots.sampling[slot] for slot in rows.tolist()]
        positions = (slots.length + slots.skipped)[rows, None] + COLUMNS[:width]
        own = int(np.count_nonzero(rows < slots.requests))  # which come first
        tokens, confidences = np.zeros(positions.shape, np.int32), np.ones(positions.shape)
        if own:
            tokens[:own] = self.script.answers(requests[:own], positions[:own])
        if own < len(rows):
            tokens[own:], confidences[own:] = self.script.guesses(requests[own:], positions[own:])
        for row, masks in plan.masks.items():
            tokens[row, : len(masks)] = list(map(_allowed, tokens[row].tolist(), masks))

        is_accepted = tokens == slots.read_table(rows, slots.length[rows], width)
        is_accepted &= COLUMNS[:width] < plan.draft_counts[:, None]
        counts = (plan.picks > 0) * plan.steps + is_accepted.cumprod(axis=1).sum(axis=1)
        picks = Picks(
            tokens,
            counts,
            confidences if plan.with_confidence else None,
            _certain(tokens) if slots.proposes[rows].any() else None,
        )
        picks = picks._replace(scores=_scores(slots, plan, picks))
        return lambda: picks


@dataclass
class PacedRunner:
    """Has each of another runner's plans take the time that `seconds` gives it."""

    runner: Runner
    seconds: Callable[[Plan], float]
    clock: Callable[[], float]
    sleep: Callable[[float], None]
    is_async: bool = True
    builds_batch: bool = True  # as a real device needs; a simulated clock would not show the work

    def can_chain(self, slots: Slots, plan: Plan) -> bool:
        return self.is_async and self.runner.can_chain(slots, plan)

    def launch(self, slots: Slots, plan: Plan) -> Callable[[], Picks]:
        if self.builds_batch:
            batch = plan.batch(slots)
            batch.flatten(batch.extent)
        ends_at = self.clock() + self.seconds(plan)

        def finish() -> Picks:
            picks = self.runner.launch(slots, plan)()
            self.sleep(max(0.0, ends_at - self.clock()))
            return picks

        return finish


def _allowed(token: int, mask: bytes) -> int:
    """The script's token if the grammar allows it, or else one that it does."""
    allowed = np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little").nonzero()[0]
    return token if token in allowed or not len(allowed) else int(allowed[token % len(allowed)])


def _certain(tokens: Tokens) -> Proposals:
    proposals = Proposals.empty(len(tokens), 1)
    proposals.tokens[:, 0, 0], proposals.chances[:, 0, 0] = tokens[:, 0], 1
    return proposals


def _scores(slots: Slots, plan: Plan, picks: Picks) -> dict[int, list[Score]]:
    scores = {}
    for row, slot in enumerate(plan.slots.tolist()):
        if (alternatives := slots.logprobs[slot]) is not None:
            prompt = slots.tokens[slot, plan.starts[row] + 1 :][
                : plan.logits[row] - plan.picks[row]
            ]
            tokens = [*prompt.tolist(), *picks.tokens[row, : picks.counts[row]].tolist()]
            scores[row] = [Score(each, 0.0, [Score(each, 0.0)][:alternatives]) for each in tokens]
    return scores
