"""Runs a plan on a GPU and picks its tokens there, waiting for the device once.

Rows with penalties, a bias, a grammar, logprobs or rejection sampling are picked by the host's
sampler. Their logits come over in the same wait.
"""

import math
from collections.abc import Callable

import numpy as np
from torch import Tensor

from spectre_ray.engine.logits_processors import adjusts
from spectre_ray.engine.passes import Passes
from spectre_ray.engine.plan import Picks, Plan
from spectre_ray.engine.request import Sampling
from spectre_ray.engine.runner import known_tokens
from spectre_ray.engine.sampler import empty_picks, sample_row
from spectre_ray.engine.sampling import Draw, noise_key
from spectre_ray.engine.slots import Ints, Mask, Slots, ranges
from spectre_ray.kernels.gpu.device import Gpu
from spectre_ray.kernels.reference import Draws, Ops
from spectre_ray.kernels.torch_backend import upload

_SORTED_AT_ONCE = 64  # rows of logits, which bounds the memory for it


class GpuRunner:
    is_async = True

    def __init__(self, passes: Passes, gpu: Gpu, ops: Ops) -> None:
        self._passes, self._gpu, self._ops = passes, gpu, ops

    def can_chain(self, slots: Slots, plan: Plan) -> bool:
        """Ranks get their tokens from the host, so they cannot."""
        return self._passes.is_whole and not _needs_host(slots, plan).any()

    def launch(self, slots: Slots, plan: Plan) -> Callable[[], Picks]:
        batch = known_tokens(plan.batch(slots), self._passes.vocab_size)
        logits = self._passes.run(batch, plan.int8)
        # The device is busy from here on, so the host's work below costs the round nothing.
        on_host, firsts = _needs_host(slots, plan), plan.logits.cumsum() - plan.logits
        host_rows, rows = on_host.nonzero()[0], (~on_host & (plan.picks > 0)).nonzero()[0]
        wanted = ranges(firsts[host_rows], plan.logits[host_rows])
        host_logits = _fetch(logits[upload(wanted, self._gpu.device)].float())
        steps = self._chain(slots, plan, rows, logits, firsts[rows]) if len(rows) else []

        def finish() -> Picks:
            self._gpu.wait()
            picks = empty_picks(slots, plan)
            for step, (going, drawn, leads) in enumerate(steps):
                counts = np.ones_like(going) if step else plan.picks[going]
                places = going.repeat(counts), ranges(np.full_like(going, step), counts)
                picks.tokens[places] = drawn.numpy().clip(min=0)
                np.add.at(picks.counts, places[0], drawn.numpy() >= 0)
                if picks.confidences is not None:
                    picks.confidences[places] = np.fmin(leads.numpy(), 1)  # which is 1 for a NaN
            values = np.split(host_logits.numpy(), plan.logits[host_rows].cumsum())
            scores = {
                row: sample_row(slots, plan, row, each, picks)
                for row, each in zip(host_rows.tolist(), values, strict=False)
            }
            return picks._replace(scores={row: each for row, each in scores.items() if each})

        return finish

    def _chain(
        self, slots: Slots, plan: Plan, rows: Ints, logits: Tensor, firsts: Ints
    ) -> list[tuple[Ints, Tensor, Tensor]]:
        """Picks for `rows`, and runs their further steps on the tokens that the device holds.

        Returns each step's rows, tokens and confidences, which are valid after a wait.
        """
        steps, counts, starts = [], plan.picks[rows], plan.pick_starts
        for step in range(int(plan.steps[rows].max())):
            draws = _draws(slots, plan.slots[rows], starts[rows] + step, counts, firsts, logits)
            tokens, leads = self._ops.pick(logits, draws)
            steps.append((rows, _fetch(tokens), _fetch(leads)))
            if len(going := (plan.steps[rows] > step + 1).nonzero()[0]):
                rows, counts, firsts = rows[going], np.ones_like(going), np.arange(len(going))
                slot, start = plan.slots[rows], starts[rows] + step
                after = Plan(slot, start, counts, counts, 0 * counts, counts, counts)
                fed = tokens[upload(going, self._gpu.device)]
                logits = self._passes.run(after.batch(slots), plan.int8, fed)
        return steps


def _fetch(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", non_blocking=True)


def _needs_host(slots: Slots, plan: Plan) -> Mask:
    positions = (slots.length + slots.skipped)[plan.slots].tolist()
    needs: Mask = np.array(
        [
            slots.logprobs[slot] is not None or adjusts(slots.sampling[slot], position)
            for slot, position in zip(plan.slots.tolist(), positions, strict=True)
        ]
    )
    needs[list(plan.masks)] = True
    needs |= slots.proposes[plan.slots]
    if plan.proposals:
        is_sampled = [not slots.sampling[slot].greedy for slot in plan.slots.tolist()]
        needs |= (plan.drafted > 0) & is_sampled
    needs &= plan.logits > 0
    return needs


def _draws(
    slots: Slots, rows: Ints, starts: Ints, counts: Ints, firsts: Ints, logits: Tensor
) -> Draws:
    """For `counts` picks in each of these slots, from index `starts` and logits `firsts` on."""
    owners, ends = rows.repeat(counts), counts.cumsum()
    samplings = [slots.sampling[slot] for slot in owners.tolist()]
    positions = ranges(starts + slots.skipped[rows], counts).tolist()
    keys = [
        0 if each.greedy else noise_key(each, position, Draw.PICK)
        for each, position in zip(samplings, positions, strict=True)
    ]
    guesses = slots.read(rows, starts, counts)
    guesses[ends - 1] = -1
    columns = (
        ranges(firsts, counts).astype(np.int32),
        np.array(keys, np.uint64).view(np.int64),
        np.array([0 if each.greedy else each.temperature for each in samplings], np.float32),
        np.full(len(samplings), -np.inf, np.float32),
        guesses,
        np.append(0, ends).astype(np.int32),
    )
    draws = Draws(*(upload(column, logits.device) for column in columns))
    cut = [index for index, each in enumerate(samplings) if not each.greedy and _cuts(each)]
    for first in range(0, len(cut), _SORTED_AT_ONCE):
        some = cut[first : first + _SORTED_AT_ONCE]
        places = upload(np.array(some, np.int64), logits.device)
        draws.floors[places] = _floors(logits[draws.rows[places]], [samplings[i] for i in some])
    return draws


def _cuts(sampling: Sampling) -> bool:
    return bool(sampling.top_k or sampling.top_p < 1 or sampling.min_p)


def _floors(logits: Tensor, samplings: list[Sampling]) -> Tensor:
    """For each row, the least logit that `sampling.process` would keep."""
    size = min(max(each.top_k or logits.shape[1] for each in samplings), logits.shape[1])
    table = [
        (
            each.temperature,
            min(each.top_k or size, size) - 1,
            each.top_p if each.top_p < 1 else math.inf,
            each.temperature * math.log(each.min_p) if each.min_p else -math.inf,
        )
        for each in samplings
    ]
    temperature, kth, top_p, drop = upload(np.array(table, np.float32), logits.device).T[..., None]
    ranked = logits.topk(size, dim=1).values.float()
    best, by_rank = ranked[:, :1], ranked.gather(1, kth.long())
    scores = ((ranked - best) / temperature).masked_fill(ranked < by_rank, -math.inf)
    last = (scores.softmax(dim=1).cumsum(dim=1) < top_p).sum(dim=1, keepdim=True)
    by_mass = ranked.gather(1, last.clamp(max=size - 1))
    floors: Tensor = by_rank.maximum(by_mass).maximum(best + drop)
    return floors[:, 0]
