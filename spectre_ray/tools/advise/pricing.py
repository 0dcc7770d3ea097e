"""Finds the costs of a target and its drafters: as the options state them, or timed here."""

from collections.abc import Mapping
from typing import NamedTuple

from spectre_ray.emulation.costs import Costs, parse_timings, typed
from spectre_ray.emulation.roofline import gpu_named, kv_tokens, roofline
from spectre_ray.engine.setup import Dtype
from spectre_ray.kernels.interface import Kernels
from spectre_ray.models.architecture import Outline
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.tools import ToolError
from spectre_ray.tools.advise.options import AdviceOptions
from spectre_ray.tools.advise.timing import CONTEXT_TOKENS, Subject, measure, stand_in
from spectre_ray.tools.costs import read_profile
from spectre_ray.tools.sim.documents import errors_under


class AssumedCosts(NamedTuple):
    target: Costs
    drafters: Mapping[str, Costs]
    kv_tokens: int | None = None  # of the target, where its memory is known


def open_model(option: str, source: str, weights: bool = False) -> Checkpoint:
    if source.encode(errors="replace").decode() != source:
        raise ToolError(f"{option} {source}: its name is not valid UTF-8; rename it")
    with errors_under(f"{option} {source}"):
        checkpoint = Checkpoint.fetch(source, weights=weights)
        _ = checkpoint.outline
    return checkpoint


def stated_costs(
    options: AdviceOptions, target: Outline, drafters: Mapping[str, Checkpoint]
) -> AssumedCosts | None:
    """None if the costs are to be timed here."""
    if profile := read_profile(options.profile):
        costs = {name: profile.costs_of(name) for name in drafters}
        return AssumedCosts(profile.costs_of(options.target), costs)
    if not (options.gpu or options.target_ms):
        return None
    gpu, ranks = gpu_named(options.gpu) if options.gpu else None, options.tensor_parallel
    with errors_under(f"--tensor-parallel is {ranks}"):
        target.check_split(ranks)
    room = kv_tokens(target, gpu, ranks) if gpu else None
    if gpu and (room or 0) < min(CONTEXT_TOKENS, target.max_positions):
        raise ToolError(
            f"the target's {2 * target.parameters / 2**30:.0f} GiB of weights and its KV do not "
            f"fit {ranks} × {gpu.name}; raise --tensor-parallel"
        )

    def costs_of(model: Outline, option: str, timings: str | None, ranks: int = 1) -> Costs:
        sheet = roofline(model, gpu, ranks) if gpu else None
        if sheet and not timings:
            return sheet
        context_us = round(1e6 * sheet.exact.context_s, 4) if sheet else 0.0
        with errors_under(option):
            return typed(
                parse_timings(timings or ""), on_gpu=not options.cpu, context_us=context_us
            )

    typed_ms = dict(zip(drafters, options.drafter_ms or [], strict=False))
    return AssumedCosts(
        costs_of(target, "--target-ms", options.target_ms, ranks),
        {n: costs_of(m.outline, "--drafter-ms", typed_ms.get(n)) for n, m in drafters.items()},
        room,
    )


def timed_costs(
    target: Checkpoint, drafters: Mapping[str, Subject], kernels: Kernels, here: str
) -> AssumedCosts:
    """The drafters are their int8 copies, which is all that `auto` runs."""
    layers = stand_in(target.outline, kernels, Dtype(target.dtype))
    first, *others = measure([layers, *drafters.values()])
    scaled = f"{layers.timed.layers} of {layers.outline.layers} layers, with random weights"
    copies = (Costs(each, f"its int8 copy, timed {here}") for each in others)
    return AssumedCosts(
        Costs(first, f"scaled from {scaled}, timed {here}"),
        dict(zip(drafters, copies, strict=True)),
    )
