"""A whole trial, reported as it goes."""

import gc
import math
import time
from collections.abc import Collection
from importlib.metadata import version

import numpy as np
import torch

from spectre_ray.controller.policy import Policy
from spectre_ray.emulation.roofline import weights_read
from spectre_ray.emulation.script import RandomScript
from spectre_ray.engine.gpu_loading import Loaded
from spectre_ray.kernels.batch import BLOCK_TOKENS
from spectre_ray.kernels.gpu.device import Gpu
from spectre_ray.kernels.interface import Fp8Scheme
from spectre_ray.models.architecture import Architecture
from spectre_ray.tools.trial.engines import Models, load_pair, load_quantized, scripted_engines
from spectre_ray.tools.trial.kernels import check_kernels, time_kernels
from spectre_ray.tools.trial.markdown import paragraph, row, section
from spectre_ray.tools.trial.passes import KINDS, Work, samples_as_the_host, seconds
from spectre_ray.tools.trial.peer import Peer
from spectre_ray.tools.trial.shapes import TINY, Shapes
from spectre_ray.tools.trial.timing import SPARE_TOKENS, Cell, Rate, Timer, largest_batch

ACCEPTANCE = 0.75
_DRAFT_STEPS = 4
_QUANTIZED = {
    "int8": None,
    "FP8, scaled by rows": Fp8Scheme(is_grouped=False, rounds_activations=True),
    "FP8, scaled by blocks": Fp8Scheme(is_grouped=True, rounds_activations=True),
}


def run_trial(shapes: Shapes, gpu: Gpu | None, turns: int, parts: Collection[str]) -> bool:
    """Returns whether every check passed."""
    started, shape = time.monotonic(), Architecture.from_config(shapes.target)
    device = gpu.device if gpu else torch.device("cpu")
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "a CPU"
    print(f"# A trial on {name}")
    paragraph(
        f"`python -m spectre_ray.trial` wrote this page. It measured random weights in "
        f"{shapes.name}, in {shapes.dtype}, with torch {torch.__version__} and Triton "
        f"{version('triton')}."
        + " At this size the Python around a pass takes longer than it: the speeds mean nothing."
        * (shapes is TINY)
    )
    verdicts, rates = [], {}
    if "kernels" in parts:
        # The interpreter's products are wrong in bfloat16.
        dtype = getattr(torch, shapes.dtype) if device.type == "cuda" else torch.float16
        verdicts.append(check_kernels(shape, gpu, dtype))
        if gpu and shapes is not TINY:
            time_kernels(shape, gpu, dtype)

    if {"passes", "sampling", "policies"} & set(parts):
        _free_memory()
        models = load_pair(shapes, gpu)
        verdicts += [_has_no_fallback(models.target), _has_no_fallback(models.drafter)]
        if "passes" in parts:
            _time_passes(shapes, models, gpu)
        if "sampling" in parts and gpu:
            verdicts.append(_time_sampling(shapes, models, gpu))
        if "policies" in parts:
            rates = _time_policies(shapes, models, turns)
        del models
    if "quantized" in parts and gpu:
        verdicts.append(_time_quantized(shapes, gpu))
    if "transformers" in parts:
        _time_peer(shapes, device, rates)
    outcome = "Every check passed" if all(verdicts) else "**A check failed**"
    paragraph(f"{outcome}. The trial took {time.monotonic() - started:.0f} s.")
    return all(verdicts)


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _has_no_fallback(loaded: Loaded) -> bool:
    for name, instead in loaded.fallbacks.items():
        paragraph(f"**In place of `{name}`, a model has {instead}.**")
    return not loaded.fallbacks


def _pass_of(tokens: int, shapes: Shapes) -> Work:
    """Decodes and their drafts, or for the largest size a prompt."""
    rows = 1 if tokens == max(shapes.pass_tokens) else math.gcd(tokens, max(shapes.batches))
    return Work(rows, tokens // rows)


def _time_passes(shapes: Shapes, models: Models, gpu: Gpu | None) -> None:
    section(
        "Passes",
        "Milliseconds from launch to picked tokens, with no context. The largest is a prompt's. "
        "These are the `pass_ms` and `context_us` of an [emulated model](emulation.md).",
        *("Tokens", "Target", "Drafter"),
    )
    rows = min(largest_batch(shapes.long_context, models.limits.kv_blocks), max(shapes.batches))
    works = [_pass_of(tokens, shapes) for tokens in shapes.pass_tokens]
    works += [Work(rows), Work(rows, context=shapes.long_context)]
    times = np.array([seconds(loaded, works) for loaded in (models.target, models.drafter)]).T
    for tokens, each in zip(shapes.pass_tokens, times, strict=False):
        row(f"{tokens:,}", *(f"{ms:.2f}" for ms in each * 1e3))
    context_us = (times[-1] - times[-2]) * 1e6 / (rows * shapes.long_context)
    row("Microseconds for each token of context", *(f"{us:.4f}" for us in context_us))
    if gpu:
        shape = Architecture.from_config(shapes.target)
        weights, context = weights_read(shape, 1), rows * shapes.long_context
        short, long = (
            values * shapes.dtype.itemsize / time_s
            for values, time_s in (
                (weights, times[0, 0]),
                (weights + context * shape.kv_values_per_token(1), times[-1, 0]),
            )
        )
        paragraph(
            f"The target's plain pass reads memory at {short / gpu.bandwidth:.0%} of the GPU's "
            f"rated {gpu.bandwidth / 1e9:,.0f} GB/s for one request, and at "
            f"{long / gpu.bandwidth:.0%} for {rows} with {shapes.long_context:,} tokens each."
        )


def _time_sampling(shapes: Shapes, models: Models, gpu: Gpu) -> bool:
    many, tokens, context = max(shapes.batches) // 2, _DRAFT_STEPS + 1, shapes.context
    section(
        "Sampling",
        f"Milliseconds with {context} tokens of context, when every request is of one kind. The "
        f"target verifies drafts of {_DRAFT_STEPS} tokens, and the drafter makes them in a chain. "
        "Given the same logits, the device must pick the host's tokens.",
        *("Request", "Target, 1", f"Target, {many}", "Drafter, 1", f"Drafter, {many}", "Tokens"),
    )
    is_sound = True
    for label, kind in KINDS.items():
        verifying = [Work(rows, tokens, context, 1, kind) for rows in (1, many)]
        drafting = [Work(rows, 1, context, _DRAFT_STEPS, kind) for rows in (1, many)]
        times = seconds(models.target, verifying)
        times += seconds(models.drafter, drafting * kind.is_drafted_alike)
        cells = [*(f"{time_s * 1e3:.1f}" for time_s in times), "", ""][:4]
        is_same = samples_as_the_host(models.target.passes, gpu, verifying[1])
        row(label, *cells, "the same" if is_same else "**differ**")
        is_sound &= is_same
    return is_sound


def _time_policies(shapes: Shapes, models: Models, turns: int) -> dict[Cell, dict[Policy, Rate]]:
    blocks = models.limits.kv_blocks
    section(
        "Speculation",
        "Greedy decoding, in tokens a second and as times plain, give or take two standard errors. "
        "Every pass runs in full, and then a script replaces its tokens, so acceptance is "
        f"simulated: {ACCEPTANCE:.0%} of draft tokens are right. Both models share the device and "
        "take turns, so this cannot show the overlap of two.",
        *("Requests", "Context", "Plain", "`ordinary`", "`auto`", "Tokens a round under `auto`"),
    )
    most, context = max(shapes.batches), shapes.long_context
    fitting = {min(largest_batch(context, n), most) for n in (blocks, models.lone_blocks)}
    cells = [Cell(batch, shapes.context) for batch in shapes.batches]
    cells += [Cell(batch, context) for batch in sorted(fitting)]
    script = RandomScript(np.arange(models.target.passes.vocab_size, dtype=np.int32), ACCEPTANCE)
    tokens = max(cell.batch * (cell.context + SPARE_TOKENS + BLOCK_TOKENS) for cell in cells)
    timer, rates = Timer(*scripted_engines(models, script, tokens), script, turns), {}
    shared = [cell for cell in cells if cell.batch > largest_batch(cell.context, blocks)]
    for cell in cells:
        rates[cell] = timer.measure(cell)
        plain, *others = rates[cell].values()
        row(
            f"{cell.batch}" + "†" * (cell in shared),
            f"{cell.context:,}",
            f"{plain.tokens_per_s:,.0f}",
            *(_speed_up(each, plain) for each in others),
            f"{others[-1].tokens_per_round:.1f}",
        )
    if shared:
        paragraph(
            f"† Beside the drafter there is KV for {blocks * BLOCK_TOKENS:,} tokens, so these "
            "requests share memory. With the GPU to itself, the target would have "
            f"{models.lone_blocks * BLOCK_TOKENS:,}."
        )
    return rates


def _speed_up(rate: Rate, plain: Rate) -> str:
    ratio = rate.tokens_per_s / plain.tokens_per_s
    return f"{ratio:.2f}× ± {2 * ratio * math.hypot(rate.error, plain.error):.2f}"


def _time_quantized(shapes: Shapes, gpu: Gpu) -> bool:
    sizes, is_sound = shapes.pass_tokens[::3], True
    section(
        "Weights of 8 bits",
        "The target's pass in milliseconds, by its tokens.",
        *("Weights", *(f"{size:,}" for size in sizes)),
    )
    for label, fp8 in _QUANTIZED.items():
        if gpu.has_fp8 or not fp8:
            _free_memory()
            loaded = load_quantized(shapes, gpu, fp8)
            times = seconds(loaded, [_pass_of(size, shapes) for size in sizes])
            notes = "".join(f"; for `{name}`, {how}" for name, how in loaded.fallbacks.items())
            row(label + notes, *(f"{time_s * 1e3:.1f}" for time_s in times))
            is_sound &= not loaded.fallbacks
            del loaded
    return is_sound


def _time_peer(shapes: Shapes, device: torch.device, rates: dict[Cell, dict[Policy, Rate]]) -> None:
    section(
        "transformers",
        "Its `generate` on the target's shape, in tokens a second. It ran after our own timings.",
        *("Requests", "Context", "transformers", "Our plain decoding over it"),
    )
    _free_memory()
    peer = Peer(shapes, device)
    for cell in (Cell(batch, shapes.context) for batch in shapes.batches):
        rate, ours = peer.tokens_per_s(cell), rates.get(cell)
        ratio = f"{ours[Policy.OFF].tokens_per_s / rate:.2f}×" if ours and rate else ""
        row(cell.batch, cell.context, f"{rate:,.0f}" if rate else "out of memory", ratio)
