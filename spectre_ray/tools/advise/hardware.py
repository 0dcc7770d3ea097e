"""Chooses where the costs come from: this machine, a roofline, typed timings or a profile."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from spectre_ray.emulation.costs import CostError, Costs, parse_timings, typed
from spectre_ray.emulation.roofline import GpuSpec, gpu_named, kv_tokens, roofline
from spectre_ray.engine.setup import Dtype
from spectre_ray.kernels.interface import Kernels
from spectre_ray.models.architecture import Outline
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.decoder import Model
from spectre_ray.models.fields import ModelError
from spectre_ray.tools.advise.timing import CONTEXT_TOKENS, Subject, measure, stand_in
from spectre_ray.tools.bench.errors import BenchError
from spectre_ray.tools.bench.machine import this_machine
from spectre_ray.tools.sim.profile import read_profile

Advance = Callable[[float], None]  # by a share of the whole


@dataclass(frozen=True)
class Hardware:
    """As the user gave it. With nothing given, it is this machine."""

    gpu: str | None = None
    tensor_parallel: int = 1
    target_ms: str | None = None
    drafter_ms: Sequence[str] = ()
    typed_on_cpu: bool = False
    profile: Path | None = None
    shared: bool | None = None

    def check(self, drafters: int) -> None:
        is_typed = bool(self.target_ms or self.drafter_ms)
        if self.profile and (self.gpu or is_typed):
            raise BenchError("--profile has all the costs; drop --gpu and the typed timings")
        if self.tensor_parallel > 1 and not self.gpu:
            raise BenchError(f"--tensor-parallel is {self.tensor_parallel}; it needs --gpu")
        if self.typed_on_cpu and (self.gpu or not is_typed):
            raise BenchError("--cpu says where typed timings were taken; use it with them alone")
        if is_typed and not self.gpu and not (self.target_ms and self.drafter_ms):
            raise BenchError("give both --target-ms and --drafter-ms, or --gpu for the other")
        if self.drafter_ms and len(self.drafter_ms) != drafters:
            raise BenchError(
                f"{len(self.drafter_ms)} --drafter-ms for {drafters} --drafter; give one for each"
            )


@dataclass(frozen=True)
class Assumed:
    target: Costs
    drafters: Mapping[str, Costs]
    kv_tokens: int | None = None  # of the target, where its memory is known


def stated(
    hardware: Hardware, target: tuple[str, Outline], drafters: Mapping[str, Outline]
) -> Assumed | None:
    """None if the costs are to be measured here."""
    if hardware.profile:
        profile = read_profile(hardware.profile)
        costs = {name: profile.costs_of(name) for name in drafters}
        return Assumed(profile.costs_of(target[0]), costs)
    if not (hardware.gpu or hardware.target_ms):
        return None
    gpu, ranks = gpu_named(hardware.gpu) if hardware.gpu else None, hardware.tensor_parallel
    try:
        target[1].check_split(ranks)
    except ModelError as error:
        raise BenchError(f"--tensor-parallel is {ranks}: {error}") from None

    def costs_of(model: Outline, option: str, timings: str | None, ranks: int) -> Costs:
        sheet = roofline(model, gpu, ranks) if gpu else None
        if sheet and not timings:
            return sheet
        try:
            return typed(
                parse_timings(timings or ""),
                on_gpu=not hardware.typed_on_cpu,
                context_us=round(1e6 * sheet.exact.context_s, 4) if sheet else 0.0,
            )
        except CostError as error:
            raise BenchError(f"{option}: {error}") from None

    typed_ms = dict(zip(drafters, hardware.drafter_ms, strict=False))
    return Assumed(
        costs_of(target[1], "--target-ms", hardware.target_ms, ranks),
        {name: costs_of(m, "--drafter-ms", typed_ms.get(name), 1) for name, m in drafters.items()},
        _room(target[1], gpu, ranks) if gpu else None,
    )


def _room(target: Outline, gpu: GpuSpec, ranks: int) -> int:
    if (tokens := kv_tokens(target, gpu, ranks)) < min(CONTEXT_TOKENS, target.max_positions):
        raise BenchError(
            f"the target's {2 * target.parameters / 2**30:.0f} GiB of weights and its KV do not "
            f"fit {ranks} × {gpu.name}; raise --tensor-parallel"
        )
    return tokens


def measured(
    target: Checkpoint,
    drafters: Mapping[str, tuple[Model, Outline]],
    kernels: Kernels,
    threads: int,
    advance: Advance,
) -> Assumed:
    """The drafters are their int8 copies, which is all that `auto` runs."""
    layers = stand_in(target.outline, kernels, Dtype(target.dtype))
    subjects = [Subject(model, outline, outline) for model, outline in drafters.values()]
    first, *others = measure([layers, *subjects], advance)
    here = on_this_machine(threads)
    scaled = f"{layers.timed.layers} of {layers.outline.layers} layers, with random weights"
    copies = (Costs(each, f"its int8 copy, timed {here}") for each in others)
    return Assumed(
        Costs(first, f"scaled from {scaled}, timed {here}"),
        dict(zip(drafters, copies, strict=True)),
    )


def on_this_machine(threads: int) -> str:
    return f"with {threads} thread(s) of {this_machine().processor}"
