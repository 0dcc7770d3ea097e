"""A whole trial, reported as it goes."""

import gc
import math
import sys
import time
import traceback
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from typing import NamedTuple

import numpy as np
import torch

from spectre_ray.controller.policy import Policy
from spectre_ray.emulation.roofline import weights_read
from spectre_ray.emulation.script import RandomScript
from spectre_ray.engine.gpu_loading import Loaded
from spectre_ray.engine.setup import Setup
from spectre_ray.kernels.batch import BLOCK_TOKENS
from spectre_ray.kernels.gpu.device import Gpu
from spectre_ray.kernels.interface import Fp8Scheme, Quantization
from spectre_ray.models.architecture import Architecture
from spectre_ray.models.fields import first_line
from spectre_ray.tools.trial.answers import check_answers
from spectre_ray.tools.trial.engines import Models, load_pair, load_target, scripted_engines
from spectre_ray.tools.trial.kernels import check_kernels, time_kernels
from spectre_ray.tools.trial.markdown import code, paragraph, row, section
from spectre_ray.tools.trial.passes import KINDS, PassCase, samples_as_the_host, seconds
from spectre_ray.tools.trial.peer import Peer
from spectre_ray.tools.trial.shapes import TINY, Shapes
from spectre_ray.tools.trial.timing import SPARE_TOKENS, Cell, Throughput, Timer, largest_batch

ACCEPTANCE = 0.75
_DRAFT_STEPS = 4
_BANDWIDTH_GOAL, _LONE_GOAL, _FULL_GOAL = 0.75, 2.2, 1.5
_WEIGHTS = {
    "int8": (Setup(quantization=Quantization.INT8), None),
    "FP8, scaled by rows": (Setup(), Fp8Scheme(is_grouped=False, rounds_activations=True)),
    "FP8, scaled by blocks": (Setup(), Fp8Scheme(is_grouped=True, rounds_activations=True)),
    "With 8 adapters of rank 32": (Setup(lora_slots=8, max_adapter_rank=32), None),
}


class _Goal(NamedTuple):
    label: str
    measured: float
    least: float
    spelling: str = "{:.2f}×"


@dataclass
class _Findings:
    goals: list[_Goal] = field(default_factory=list)
    rates: dict[Cell, dict[Policy, Throughput]] = field(default_factory=dict)
    failed: list[str] = field(default_factory=list)

    def attempt(self, part: str, run: Callable[[], bool | None]) -> None:
        """A part that fails, by raising or with False, does not keep the next from running."""
        started = time.monotonic()
        try:
            is_sound = run() is not False
        except Exception as error:
            traceback.print_exc()
            paragraph(f"**`{part}` broke off: {type(error).__name__}: {first_line(error)}**")
            is_sound = False
        self.failed += [part] * (not is_sound)
        print(f"{part}: {time.monotonic() - started:.0f} s", file=sys.stderr)
        _free_memory()


def run_trial(shapes: Shapes, gpu: Gpu | None, turns: int, parts: Collection[str]) -> bool:
    """Returns whether every check passed. A goal that is missed is not a failed check."""
    started, found = time.monotonic(), _Findings()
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
    if "kernels" in parts:
        found.attempt("kernels", partial(_try_kernels, shapes, gpu, device))
    if "answers" in parts and gpu:
        found.attempt("answers", partial(check_answers, shapes, gpu))
    if {"passes", "sampling", "policies"} & set(parts):
        found.attempt("the pair", partial(_try_pair, shapes, gpu, turns, parts, found))
    if found.goals and shapes is not TINY:
        _report_goals(found.goals)
    if "weights" in parts and gpu:
        found.attempt("weights", partial(_time_weights, shapes, gpu))
    if "transformers" in parts:
        found.attempt("transformers", partial(_time_peer, shapes, device, found.rates))
    outcome = f"**Failed: {', '.join(found.failed)}**" if found.failed else "Every check passed"
    paragraph(f"{outcome}. The trial took {time.monotonic() - started:.0f} s.")
    return not found.failed


def _try_kernels(shapes: Shapes, gpu: Gpu | None, device: torch.device) -> bool:
    shape = Architecture.from_config(shapes.target)
    # The interpreter's products are wrong in bfloat16.
    dtype = getattr(torch, shapes.dtype) if device.type == "cuda" else torch.float16
    is_sound = check_kernels(shape, gpu, dtype)
    if gpu and shapes is not TINY:
        time_kernels(shape, gpu, dtype)
    return is_sound


def _try_pair(
    shapes: Shapes, gpu: Gpu | None, turns: int, parts: Collection[str], found: _Findings
) -> bool:
    models = load_pair(shapes, gpu)
    verdicts = [_has_no_fallback(models.target), _has_no_fallback(models.drafter)]
    if "passes" in parts:
        found.attempt("passes", partial(_time_passes, shapes, models, gpu, found))
    if "sampling" in parts and gpu:
        found.attempt("sampling", partial(_time_sampling, shapes, models, gpu))
    if "policies" in parts:
        found.attempt("policies", partial(_time_policies, shapes, models, turns, found))
    return all(verdicts)


def _report_goals(goals: list[_Goal]) -> None:
    section(
        "Goals",
        "What this path is meant to reach, from the tables above.",
        *("Figure", "Measured", "Goal", "Result"),
    )
    for label, measured, least, spelling in goals:
        result = "met" if measured >= least else "**missed**"
        row(label, spelling.format(measured), spelling.format(least), result)


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _has_no_fallback(loaded: Loaded) -> bool:
    for name, instead in loaded.fallbacks.items():
        paragraph(f"**In place of `{name}`, a model has {instead}.**")
    return not loaded.fallbacks


def _pass_of(tokens: int, shapes: Shapes) -> PassCase:
    """Decodes and their drafts, or for the largest size a prompt."""
    rows = 1 if tokens == max(shapes.pass_tokens) else math.gcd(tokens, max(shapes.batches))
    return PassCase(rows, tokens // rows)


def _time_passes(shapes: Shapes, models: Models, gpu: Gpu | None, found: _Findings) -> None:
    section(
        "Passes",
        "Milliseconds from launch to picked tokens, with no context. The largest is a prompt's.",
        *("Tokens", "Target", "Drafter"),
    )
    rows = min(largest_batch(shapes.long_context, models.limits.kv_blocks), max(shapes.batches))
    works, context = [_pass_of(n, shapes) for n in shapes.pass_tokens], rows * shapes.long_context
    works += [PassCase(rows), PassCase(rows, context=shapes.long_context)]
    times = np.array([seconds(loaded, works) for loaded in (models.target, models.drafter)]).T
    for tokens, each in zip(shapes.pass_tokens, times, strict=False):
        row(f"{tokens:,}", *(f"{ms:.2f}" for ms in each * 1e3))

    for role, own in zip(("target", "drafter"), times.T, strict=True):
        rising = np.maximum.accumulate(own)  # a config's timings may not fall far
        points = (f"{n}: {s * 1e3:.2f}" for n, s in zip(shapes.pass_tokens, rising, strict=False))
        context_us = max(0, own[-1] - own[-2]) * 1e6 / context
        room = [f"  kv_tokens: {models.lone_blocks * BLOCK_TOKENS}"] * (role == "target")
        paragraph(f"The {role}'s profile, for an [emulated model](emulation.md):")
        pass_ms = f"  pass_ms: {{{', '.join(points)}}}"
        code("yaml", "emulate:", pass_ms, f"  context_us: {context_us:.4f}", *room)
    if gpu:
        shape = Architecture.from_config(shapes.target)
        weights, kv = weights_read(shape, 1), context * shape.kv_values_per_token(1)
        for batch, values, time_s in (
            ("one request", weights, times[0, 0]),
            (f"{rows} with {shapes.long_context:,} tokens of context", weights + kv, times[-1, 0]),
        ):
            label = f"A plain pass's share of the rated {gpu.bandwidth / 1e9:,.0f} GB/s, at {batch}"
            share = values * shapes.dtype.itemsize / time_s / gpu.bandwidth
            found.goals.append(_Goal(label, share, _BANDWIDTH_GOAL, "{:.0%}"))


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
        verifying = [PassCase(rows, tokens, context, 1, kind) for rows in (1, many)]
        drafting = [PassCase(rows, 1, context, _DRAFT_STEPS, kind) for rows in (1, many)]
        times = seconds(models.target, verifying)
        times += seconds(models.drafter, drafting * kind.is_drafted_alike)
        cells = [*(f"{time_s * 1e3:.1f}" for time_s in times), "", ""][:4]
        is_same = samples_as_the_host(models.target.passes, gpu, verifying[1])
        row(label, *cells, "the same" if is_same else "**differ**")
        is_sound &= is_same
    return is_sound


def _time_policies(shapes: Shapes, models: Models, turns: int, found: _Findings) -> None:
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
    fitting = {1, *(min(largest_batch(context, n), most) for n in (blocks, models.lone_blocks))}
    cells = [Cell(batch, shapes.context) for batch in shapes.batches]
    cells += [Cell(batch, context) for batch in sorted(fitting)]
    script = RandomScript(np.arange(models.target.passes.vocab_size, dtype=np.int32), ACCEPTANCE)
    tokens = max(cell.batch * (cell.context + SPARE_TOKENS + BLOCK_TOKENS) for cell in cells)
    timer, rates = Timer(*scripted_engines(models, script, tokens), script, turns), found.rates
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
    for cell, least in (
        (Cell(1, shapes.context), _LONE_GOAL),
        (Cell(1, context), _LONE_GOAL),
        (cells[-1], _FULL_GOAL),
    ):
        batch = "one request" if least == _LONE_GOAL else f"the {cell.batch} that fit"
        label = f"`auto` over plain, at {batch}, with {cell.context:,} tokens of context"
        auto, off = (rates[cell][policy].tokens_per_s for policy in (Policy.AUTO, Policy.OFF))
        found.goals.append(_Goal(label + "†" * (cell in shared), auto / off, least))


def _speed_up(rate: Throughput, plain: Throughput) -> str:
    ratio = rate.tokens_per_s / plain.tokens_per_s
    return f"{ratio:.2f}× ± {2 * ratio * math.hypot(rate.error, plain.error):.2f}"


def _time_weights(shapes: Shapes, gpu: Gpu) -> bool:
    sizes, is_sound = shapes.pass_tokens[::3], True
    section(
        "Other weights",
        "The target's pass in milliseconds, by its tokens.",
        *("Weights", *(f"{size:,}" for size in sizes)),
    )
    for label, (setup, fp8) in _WEIGHTS.items():
        if gpu.has_fp8 or not fp8:
            _free_memory()
            loaded = load_target(shapes, gpu, setup, fp8)
            times = seconds(loaded, [_pass_of(size, shapes) for size in sizes])
            notes = "".join(f"; for `{name}`, {how}" for name, how in loaded.fallbacks.items())
            row(label + notes, *(f"{time_s * 1e3:.1f}" for time_s in times))
            is_sound &= not loaded.fallbacks
            del loaded
    return is_sound


def _time_peer(
    shapes: Shapes, device: torch.device, rates: dict[Cell, dict[Policy, Throughput]]
) -> None:
    section(
        "transformers",
        "Its `generate` on the target's shape, in tokens a second. It ran after our own timings.",
        *("Requests", "Context", "transformers", "Our plain decoding over it"),
    )
    peer = Peer(shapes, device)
    for cell in (Cell(batch, shapes.context) for batch in shapes.batches):
        rate, ours = peer.tokens_per_s(cell), rates.get(cell)
        ratio = f"{ours[Policy.OFF].tokens_per_s / rate:.2f}×" if ours and rate else ""
        row(cell.batch, cell.context, f"{rate:,.0f}" if rate else "out of memory", ratio)
