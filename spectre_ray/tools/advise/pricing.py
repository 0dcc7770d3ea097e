"""Finds each model's costs for `advise` and `profile`: as the options state them, or timed here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from spectre_ray.config.machine import usable_cores
from spectre_ray.emulation.costs import CostError, Costs, parse_timings, typed
from spectre_ray.emulation.roofline import GpuSpec, gpu_named, kv_tokens, roofline
from spectre_ray.engine.loading import load_model
from spectre_ray.engine.setup import Dtype
from spectre_ray.kernels.cpu import DRAFTING, CpuKernels
from spectre_ray.kernels.interface import EXACT, Kernels
from spectre_ray.models.architecture import Outline
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.decoder import Model
from spectre_ray.models.fields import ModelError
from spectre_ray.tools import ToolError
from spectre_ray.tools.advise.options import AdviceOptions
from spectre_ray.tools.advise.report import Advance, progress, show_profile
from spectre_ray.tools.advise.timing import CONTEXT_TOKENS, Subject, measure, stand_in
from spectre_ray.tools.costs import CostProfile, read_profile
from spectre_ray.tools.files import OutputFiles
from spectre_ray.tools.measurement import this_machine


@dataclass(frozen=True)
class AssumedCosts:
    target: Costs
    drafters: Mapping[str, Costs]
    kv_tokens: int | None = None  # of the target, where its memory is known


def open_model(option: str, source: str, weights: bool = False) -> Checkpoint:
    if source.encode(errors="replace").decode() != source:
        raise ToolError(f"{option} {source}: its name is not valid UTF-8; rename it")
    try:
        checkpoint = Checkpoint.fetch(source, weights=weights)
        _ = checkpoint.outline
    except ModelError as error:
        raise ToolError(f"{option} {source}: {error}") from None
    return checkpoint


def stated_costs(
    options: AdviceOptions, target: Outline, drafters: Mapping[str, Outline]
) -> AssumedCosts | None:
    """None if the costs are to be timed here."""
    if profile := read_profile(options.profile):
        costs = {name: profile.costs_of(name) for name in drafters}
        return AssumedCosts(profile.costs_of(options.target), costs)
    if not (options.gpu or options.target_ms):
        return None
    gpu, ranks = gpu_named(options.gpu) if options.gpu else None, options.tensor_parallel
    try:
        target.check_split(ranks)
    except ModelError as error:
        raise ToolError(f"--tensor-parallel is {ranks}: {error}") from None

    def costs_of(model: Outline, option: str, timings: str | None, ranks: int) -> Costs:
        sheet = roofline(model, gpu, ranks) if gpu else None
        if sheet and not timings:
            return sheet
        try:
            return typed(
                parse_timings(timings or ""),
                on_gpu=not options.cpu,
                context_us=round(1e6 * sheet.exact.context_s, 4) if sheet else 0.0,
            )
        except CostError as error:
            raise ToolError(f"{option}: {error}") from None

    typed_ms = dict(zip(drafters, options.drafter_ms or [], strict=False))
    return AssumedCosts(
        costs_of(target, "--target-ms", options.target_ms, ranks),
        {name: costs_of(m, "--drafter-ms", typed_ms.get(name), 1) for name, m in drafters.items()},
        _room(target, gpu, ranks) if gpu else None,
    )


def _room(target: Outline, gpu: GpuSpec, ranks: int) -> int:
    if (tokens := kv_tokens(target, gpu, ranks)) < min(CONTEXT_TOKENS, target.max_positions):
        raise ToolError(
            f"the target's {2 * target.parameters / 2**30:.0f} GiB of weights and its KV do not "
            f"fit {ranks} × {gpu.name}; raise --tensor-parallel"
        )
    return tokens


def timed_costs(
    target: Checkpoint,
    drafters: Mapping[str, tuple[Model, Outline]],
    kernels: Kernels,
    threads: int,
    advance: Advance,
) -> AssumedCosts:
    """The drafters are their int8 copies, which is all that `auto` runs."""
    layers = stand_in(target.outline, kernels, Dtype(target.dtype))
    subjects = [Subject(model, outline, outline) for model, outline in drafters.values()]
    first, *others = measure([layers, *subjects], advance)
    here = _on_this_machine(threads)
    scaled = f"{layers.timed.layers} of {layers.outline.layers} layers, with random weights"
    copies = (Costs(each, f"its int8 copy, timed {here}") for each in others)
    return AssumedCosts(
        Costs(first, f"scaled from {scaled}, timed {here}"),
        dict(zip(drafters, copies, strict=True)),
    )


def run_profile(sources: Sequence[str], threads: int | None, path: Path, force: bool) -> None:
    """Loads every model whole, and the int8 copy of each but the largest, which never drafts."""
    files, threads = OutputFiles(force), threads or usable_cores()
    files.claim("--json", path)
    models = {name: open_model("model", name, weights=True) for name in sources}
    kernels, largest = CpuKernels(threads), max(m.outline.parameters for m in models.values())
    with progress() as stage:
        advance, subjects = stage("Loading and timing"), {}
        for name, each in models.items():
            for rounding in [EXACT, DRAFTING] if each.outline.parameters < largest else [EXACT]:
                model = load_model(each, kernels, rounding, max_positions=CONTEXT_TOKENS)
                subjects[name, rounding] = Subject(model, each.outline, each.outline)
        timed = dict(zip(subjects, measure(list(subjects.values()), advance), strict=True))
    phrase = f"a profile measured {_on_this_machine(threads)}"
    costs = {m: Costs(timed[m, EXACT], phrase, int8=timed.get((m, DRAFTING))) for m in models}
    files.write(path, (profile := CostProfile(models=costs)).encode())
    show_profile(profile)


def _on_this_machine(threads: int) -> str:
    return f"with {threads} thread(s) of {this_machine().processor}"
