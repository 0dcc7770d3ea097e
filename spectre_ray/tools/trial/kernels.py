"""Checks every implementation of every operation, and times ours against torch's."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from statistics import median

import torch

from spectre_ray.engine.gpu_loading import proportions
from spectre_ray.engine.slots import blocks_for
from spectre_ray.kernels.batch import BLOCK_TOKENS, Batch, Run
from spectre_ray.kernels.gpu import library
from spectre_ray.kernels.gpu.checks import check, failure_of, implementations
from spectre_ray.kernels.gpu.device import Gpu
from spectre_ray.kernels.gpu.samples import Proportions, Samples
from spectre_ray.kernels.interface import Fp8Scheme, LayerCache
from spectre_ray.kernels.reference import Matrix, Ops, route
from spectre_ray.kernels.torch_backend import staged
from spectre_ray.models.architecture import Architecture
from spectre_ray.models.ranks import ALONE
from spectre_ray.tools.trial.markdown import row, section

_BATCHES = [
    (1, 1, 512),
    (1, 5, 30_000),
    (32, 1, 4000),
    (32, 5, 4000),
    (128, 1, 512),
    (1, 2048, 4000),
]
_EXPERTS, _TOP_K, _HIDDEN, _WIDTH = 128, 8, 4096, 1536  # Qwen3-235B-A22B's
_LAYERS = 8  # with KV of their own, so that no cache holds it
_TIMINGS, _REPLAYS = 5, 10

_Work = Callable[[], object]


def check_kernels(shape: Architecture, gpu: Gpu | None, dtype: torch.dtype) -> bool:
    """Returns whether each operation's first choice is right, or with no GPU its Triton kernel."""
    section(
        "Kernels",
        "Each choice against plain torch in fp32, as a replica checks them at start."
        + " Torch has no FlashAttention for a CPU, and no FP8 product by blocks." * (not gpu),
        *("Operation", "Choice", "Result"),
    )
    device, is_sound = gpu.device if gpu else torch.device("cpu"), True
    model = replace(proportions(shape, ALONE), bias=True, experts=4, top_k=2)
    if device.type == "cuda":
        model = replace(model, experts=_EXPERTS, top_k=_TOP_K)
    for label, name, variant in _variants(model, gpu):
        cases, causes = list(getattr(Samples(variant, device, dtype), name)()), []
        choices = implementations(name)
        if name == "mix_experts" and (variant.int8 or variant.fp8):
            choices = choices[:1]  # torch's takes no 8-bit experts
        for choice in choices:
            causes.append(failure_of(partial(check, name, choice, cases)))
            row(label, choice.title, causes[-1] or "ok")
        is_sound &= not causes[0 if gpu else [each.title for each in choices].index("Triton")]
    return is_sound


def _variants(model: Proportions, gpu: Gpu | None) -> Iterator[tuple[str, str, Proportions]]:
    for name in Ops._fields:
        if name != "fp8_linear":
            yield f"`{name}`", name, replace(model, int8=name == "int8_linear")
    yield "`mix_experts`, int8", "mix_experts", replace(model, int8=True)
    for is_grouped in (False, True) * (not gpu or gpu.has_fp8):
        rounds = not (is_grouped and gpu and not gpu.has_fp8_groups)
        for name in ("fp8_linear" if rounds else "int8_linear", "mix_experts"):
            label = f"`{name}`, FP8 scaled by {'blocks' if is_grouped else 'rows'}"
            yield label, name, replace(model, fp8=Fp8Scheme(is_grouped, rounds))


def time_kernels(shape: Architecture, gpu: Gpu, dtype: torch.dtype) -> None:
    section(
        "Our kernels and torch's",
        "One layer, in microseconds. Attention has the target's heads, and torch's includes the "
        "copy that it needs. The experts are Qwen3-235B-A22B's.",
        *("Work", "Ours", "Torch's"),
    )
    with gpu.device:
        for label, ours, theirs in chain(_attention(shape, dtype), _experts(dtype)):
            row(label, *(_microseconds(gpu, each) for each in (ours, theirs)))


def _attention(
    shape: Architecture, dtype: torch.dtype
) -> Iterator[tuple[str, list[_Work], list[_Work]]]:
    _, attend, flash = (each.load() for each in implementations("attend"))
    blocks = max(rows * blocks_for(context) for rows, _, context in _BATCHES)
    size = 2, blocks * BLOCK_TOKENS, shape.kv_heads, shape.head_dim
    caches = [LayerCache(*torch.randn(size, dtype=dtype)) for _ in range(_LAYERS)]
    for rows, tokens, context in _BATCHES:
        tables = torch.randperm(blocks)[: rows * blocks_for(context)].view(rows, -1).tolist()
        q = torch.randn(rows * tokens, shape.heads, shape.head_dim, dtype=dtype)
        batch = staged(Batch.of([Run([0] * tokens, context - tokens, t) for t in tables]), q.device)
        ours, theirs = (
            [partial(each, q, 0, cache, batch) for cache in caches] for each in (attend, flash)
        )
        label = f"Attention: {rows} × {tokens:,} tokens, with {context:,} of context"
        yield label, list(ours), list(theirs)


def _experts(dtype: torch.dtype) -> Iterator[tuple[str, list[_Work], list[_Work]]]:
    mix_experts = implementations("mix_experts")[0].load()
    sizes = (2 * _WIDTH, _HIDDEN), (_HIDDEN, _WIDTH)
    weights = [Matrix(torch.randn(_EXPERTS, *size, dtype=dtype).mul_(0.02)) for size in sizes]
    for tokens in (1, 128, 2048):
        x = torch.randn(tokens, _HIDDEN, dtype=dtype)
        choices, shares = route(torch.randn(tokens, _EXPERTS), _TOP_K, rescales=True)
        ours = partial(mix_experts, x, choices, shares, *weights)
        theirs = partial(library.mix_experts, *ours.args)
        yield f"Experts: {tokens:,} tokens", [ours] * 4, [theirs] * 4


def _microseconds(gpu: Gpu, works: list[_Work]) -> str:
    """Or why they cannot be timed, which the table of checks has judged already."""
    times: list[float] = []
    return failure_of(lambda: times.append(_seconds(gpu, works))) or f"{times[0] * 1e6:,.0f}"


def _seconds(gpu: Gpu, works: list[_Work]) -> float:
    """For each of them, replayed from a graph."""
    works[0]()
    replay, times = gpu.recorder()(lambda: [work() for work in works]), []
    for _ in range(_TIMINGS):
        gpu.wait()
        started = time.perf_counter()
        for _ in range(_REPLAYS):
            replay()
        gpu.wait()
        times.append((time.perf_counter() - started) / _REPLAYS / len(works))
    return median(times)
