"""Times single passes from launch to picks: by their size, and by how their rows are sampled."""

import time
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

import numpy as np
import torch

from spectre_ray.engine.gpu_loading import Loaded
from spectre_ray.engine.gpu_runner import GpuRunner
from spectre_ray.engine.passes import Passes
from spectre_ray.engine.plan import PROPOSAL_TOKENS, Picks, Plan, Proposals
from spectre_ray.engine.request import Sampling
from spectre_ray.engine.sampler import sample
from spectre_ray.engine.slots import COLUMNS, MAX_RUN, Slots, blocks_for
from spectre_ray.kernels.batch import Batch
from spectre_ray.kernels.gpu.device import Gpu
from spectre_ray.kernels.interface import Array, LayerCache

_REPEATS = 9


class Kind(NamedTuple):
    """Of request."""

    sampling: Sampling = Sampling()
    logprobs: int | None = None
    has_grammar: bool = False
    by_rejection: bool = False

    @property
    def is_drafted_alike(self) -> bool:
        """Whether a drafter's chain follows the same rules."""
        return self == Kind(self.sampling)


GREEDY = Kind()
KINDS = {
    "Greedy": GREEDY,
    "Temperature": Kind(Sampling(0.6)),
    "`top_k` and `top_p`": Kind(Sampling(0.6, 0.95, 20)),
    "`top_p` alone": Kind(Sampling(0.6, 0.95)),
    "Qwen2.5's defaults, with a penalty": Kind(Sampling(0.7, 0.8, 20, repetition_penalty=1.05)),
    "`logit_bias`": Kind(Sampling(logit_bias=dict.fromkeys(range(0, 200, 2), 5.0))),
    "A grammar's masks": Kind(has_grammar=True),
    "Five logprobs": Kind(logprobs=5),
    "Rejection sampling": Kind(Sampling(0.6), by_rejection=True),
}


class PassCase(NamedTuple):
    rows: int
    tokens: int = 1  # in each: its last, and a draft; or if there are more, a part of a prompt
    context: int = 0
    steps: int = 1
    kind: Kind = GREEDY

    def plan(self, passes: Passes) -> tuple[Slots, Plan]:
        """Rows that there is no KV for share the others'."""
        window, kind = self.context + self.tokens + self.steps, self.kind
        slots, rows, random = (
            Slots(self.rows, window),
            np.arange(self.rows),
            np.random.default_rng(0),
        )
        picks = self.tokens if self.tokens <= MAX_RUN else 1
        text = random.integers(passes.vocab_size, size=(self.rows, window), dtype=np.int32)
        for slot in rows.tolist():
            slots.occupy(slot, text[slot], kind.sampling, logprobs=kind.logprobs)
        slots.computed[rows], slots.length[rows] = (
            self.context,
            self.context + self.tokens - picks + 1,
        )
        slots.block_count[rows] = width = blocks_for(window)
        slots.blocks[rows, :width] = (
            np.arange(self.rows * width).reshape(-1, width) % passes.kv_blocks
        )

        each = np.ones_like(rows)
        plan = Plan.of(slots, rows, each * self.tokens)._replace(
            picks=each * picks,
            drafted=each * (picks - 1),
            logits=each * picks,
            steps=each * self.steps,
        )
        if kind.has_grammar:
            masks = [random.bytes(passes.vocab_size // 8) for _ in range(picks)]
            plan = plan._replace(masks=dict.fromkeys(rows.tolist(), masks))
        if kind.by_rejection:
            drafts = text[:, self.context + 1 :, None][:, :picks] + COLUMNS[:PROPOSAL_TOKENS]
            chances = np.full(drafts.shape, 1 / PROPOSAL_TOKENS)
            plan = plan._replace(proposals=Proposals(drafts.astype(np.int32), chances))
        return slots, plan


def seconds(loaded: Loaded, works: Sequence[PassCase]) -> list[float]:
    """The median of each. They take turns, after one to warm up."""
    plans = [work.plan(loaded.passes) for work in works]
    times: list[list[float]] = [[] for _ in works]
    for _ in range(1 + _REPEATS):
        for (slots, plan), own in zip(plans, times, strict=True):
            started = time.perf_counter()
            loaded.runner.launch(slots, plan)()
            own.append(time.perf_counter() - started)
    return [median(own[1:]) for own in times]


class _GivenLogits:
    def __init__(self, logits: torch.Tensor) -> None:
        self.vocab_size, self._logits = logits.shape[1], logits

    def new_cache(self, blocks: int) -> list[LayerCache]:
        return []

    def forward(self, batch: Batch, cache: list[LayerCache]) -> Array:
        return self._logits


def samples_as_the_host(passes: Passes, gpu: Gpu, work: PassCase) -> bool:
    """From the same logits, which favour the drafts and, being bf16, often tie."""
    slots, plan = work.plan(passes)
    size = int(plan.picks.sum()), passes.vocab_size
    logits = 3 * np.random.default_rng(0).standard_normal(size, np.float32)
    logits[np.arange(size[0]), slots.read(plan.slots, plan.pick_starts, plan.picks)] = 14
    rounded = torch.from_numpy(logits).bfloat16()
    logits = rounded.float().numpy()
    given = Passes(_GivenLogits(rounded.to(gpu.device)), 1, ops=passes.ops)
    return are_same_picks(GpuRunner(given, gpu).launch(slots, plan)(), sample(slots, plan, logits))


def are_same_picks(ours: Picks, hosts: Picks) -> bool:
    logprobs = [
        [each.logprob or 0 for row in picks.scores.values() for s in row for each in (s, *s.top)]
        for picks in (ours, hosts)
    ]
    is_same = np.array_equal(ours.tokens, hosts.tokens)
    return is_same and np.allclose(logprobs[0], logprobs[1], atol=1e-4)
