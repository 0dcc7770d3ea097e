"""Checks a small model from end to end, on one GPU and split over two."""

import contextlib
import multiprocessing
import zlib
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from spectre_ray.engine.engine import Limits
from spectre_ray.engine.gpu_loading import Loaded, load_on_gpu
from spectre_ray.engine.group import Group
from spectre_ray.engine.listener import listen
from spectre_ray.engine.passes import Passes
from spectre_ray.engine.plan import Picks, Plan
from spectre_ray.engine.request import Sampling
from spectre_ray.engine.sampler import sample
from spectre_ray.engine.setup import Device, Dtype, Rank, Setup
from spectre_ray.engine.slots import Slots
from spectre_ray.kernels.batch import Batch, Run
from spectre_ray.kernels.gpu.checks import failure_of
from spectre_ray.kernels.gpu.device import Gpu
from spectre_ray.kernels.gpu.library import PROMPT_TOKENS
from spectre_ray.kernels.interface import EXACT, Kernels, Quantization
from spectre_ray.kernels.torch_backend import TorchKernels
from spectre_ray.models.adapter import projections
from spectre_ray.models.architecture import Architecture
from spectre_ray.models.decoder import Decoder
from spectre_ray.models.ranks import ALONE, Ranks
from spectre_ray.tools.trial.markdown import row, section
from spectre_ray.tools.trial.passes import KINDS, Kind, PassCase, are_same_picks
from spectre_ray.tools.trial.shapes import RandomWeights, Shapes

# With the target's own heads. The vocabulary does not split evenly between ranks.
_SMALL = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 1001}
_LIMITS = Limits(max_model_len=256, kv_blocks=16, max_running_requests=4, max_batch_tokens=16)
_ADAPTER_RANK = 8
_MOST_ERROR = 0.05
_RANKS_TIMEOUT_S = 120
_LOOPBACK = "127.0.0.1"

Causes: TypeAlias = dict[str, str | None]
"""Why each check failed, if it did."""


def check_answers(shapes: Shapes, gpu: Gpu) -> bool:
    section(
        "Answers",
        "A model of two small layers with the target's heads, loaded as a replica loads it.",
        *("Check", "One GPU", "Two ranks"),
    )
    alone, split, untried = _causes(shapes, gpu), {}, "needs two GPUs"
    if torch.cuda.device_count() > 1:
        split, untried = check_ranks(shapes, partial(Gpu, has_peers=True)), "not run"
    for label in alone | split:
        row(label, *(each.get(label, untried) or "ok" for each in (alone, split)))
    return not any([*alone.values(), *split.values()])


def check_ranks(shapes: Shapes, open_gpu: Callable[[int], Gpu]) -> Causes:
    """Each is a process of its own."""
    with listen(_LOOPBACK, 0) as probe:
        meeting = _LOOPBACK, probe.getsockname()[1]
    context = multiprocessing.get_context("spawn")
    results, far_end = context.Pipe(duplex=False)
    ranks = [Rank(index, 2, meeting, _LOOPBACK) for index in range(2)]
    processes = [context.Process(target=_rank, args=(shapes, open_gpu, r, far_end)) for r in ranks]
    for process in processes:
        process.start()
    try:
        has_ended = wait([results, *(each.sentinel for each in processes)], _RANKS_TIMEOUT_S)
        cause = "a rank exited" if has_ended else f"no result in {_RANKS_TIMEOUT_S} s"
        return results.recv() if results.poll() else {"The ranks run": cause}
    finally:
        for process in processes:
            process.kill()
            process.join()


def _rank(shapes: Shapes, open_gpu: Callable[[int], Gpu], rank: Rank, results: Connection) -> None:
    gpu = open_gpu(rank.index)
    with contextlib.suppress(EOFError):  # a follower's, when rank 0 has finished
        results.send(_causes(shapes, gpu, Group(rank, gpu.device)))


class _SeededWeights(RandomWeights):
    """The same on every device and rank."""

    def read(self, name: str, shape: tuple[int, ...], part: tuple[range, ...]) -> Tensor:
        noise = torch.randn(
            shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode()))
        )
        whole = 1 + noise / 10 if len(shape) == 1 else noise / shape[1] ** 0.5
        return whole[tuple(slice(axis.start, axis.stop) for axis in part)].to(self._dtype)


def _decoder(
    shape: Architecture,
    dtype: Dtype,
    ranks: Ranks,
    kernels: Kernels,
    quantization: Quantization = EXACT,
) -> Decoder:
    weights = _SeededWeights(kernels.device, dtype)
    return Decoder(shape, weights, kernels, _LIMITS.max_model_len, quantization, ranks)


def _causes(shapes: Shapes, gpu: Gpu, ranks: Ranks = ALONE) -> Causes:
    shape = Architecture.from_config(shapes.target | _SMALL)
    setup = Setup(
        Device.CUDA,
        shapes.dtype,
        lora_slots=1,
        max_adapter_rank=_ADAPTER_RANK,
        allow_slow_kernels=True,
    )
    build = partial(_decoder, shape, shapes.dtype, ranks)
    loaded = load_on_gpu(gpu, shape, build, setup, _LIMITS, ranks)
    if ranks.index:
        loaded.passes.follow()
    fallbacks = "; ".join(f"for `{name}`, {how}" for name, how in loaded.fallbacks.items())
    checks = {
        "Logits match a CPU's, with and without an adapter": partial(
            _check_logits, loaded.passes, shape, shapes.dtype
        ),
        "Every kind of request gets the host's tokens": partial(_check_picks, loaded),
    }
    if loaded.passes.is_whole:
        checks["A chain of draft steps matches single steps"] = partial(_check_chain, loaded)
    causes = {label: failure_of(check) for label, check in checks.items()}
    return {"Kernels and graphs pass their checks": fallbacks or None} | causes


def _check_logits(passes: Passes, shape: Architecture, dtype: Dtype) -> None:
    """Of a prompt's pass, which has no graph, and then of a verifying and a decoding one."""
    model, random = _decoder(shape, dtype, ALONE, TorchKernels()), np.random.default_rng(0)
    reference = Passes(model, _LIMITS.kv_blocks, adapters=model.add_lora_slots(1, _ADAPTER_RANK))
    factors = [
        random.standard_normal((_ADAPTER_RANK, width), np.float32) / (4 * fan_in) ** 0.5
        for outputs, inputs in projections(shape).values()
        for width, fan_in in ((inputs, inputs), (outputs, _ADAPTER_RANK))
    ]
    for each in (passes, reference):
        each.install(1, factors)
    tables, lengths = random.permutation(_LIMITS.kv_blocks).reshape(2, -1), np.zeros(2, int)
    for counts in ([PROMPT_TOKENS + 30, 7], [5, 5], [1, 1]):
        texts = [random.integers(shape.vocab_size, size=count).tolist() for count in counts]
        batch = Batch.of(list(map(Run, texts, lengths.tolist(), tables.tolist(), (0, 1))))
        actual, expected = (each.gather(each.run(batch)).cpu() for each in (passes, reference))
        error = float(((actual - expected).norm(dim=1) / expected.norm(dim=1)).max())
        if not error < _MOST_ERROR:
            raise AssertionError(f"those of {sum(counts)} tokens' pass are off by {error:.0%}")
        lengths += counts


def _check_picks(loaded: Loaded) -> None:
    passes = loaded.passes

    def on_host(slots: Slots, plan: Plan) -> Picks:
        logits = passes.gather(passes.run(plan.batch(slots)))
        return sample(slots, plan, logits.float().cpu().numpy())

    for label, kind in KINDS.items():
        slots, plan = PassCase(4, 3, 40, kind=kind).plan(passes)
        slots.write_ahead(plan.slots, on_host(slots, plan).tokens[:, :1])  # drafts that begin well
        hosts = on_host(slots, plan)
        if not are_same_picks(loaded.runner.launch(slots, plan)(), hosts):
            raise AssertionError(f"they differ for: {label}")


def _check_chain(loaded: Loaded) -> None:
    steps, kind = 4, Kind(Sampling(0.7, 0.8, 20, frequency_penalty=-2))
    slots, plan = PassCase(3, 1, 30, steps, kind).plan(loaded.passes)
    chained = loaded.runner.launch(slots, plan)().tokens
    for step in range(steps):
        single = Plan.of(slots, plan.slots, plan.counts)
        single.advance(slots, picks := loaded.runner.launch(slots, single)())
        if not np.array_equal(picks.tokens[:, 0], chained[:, step]):
            raise AssertionError(f"they differ from step {step + 1}")
