"""A whole trial, reported as it goes."""

import gc
import time
from dataclasses import replace

import numpy as np
import torch

from spectre_ray.controller.policy import Policy
from spectre_ray.emulation.script import RandomScript
from spectre_ray.engine.gpu_loading import proportions
from spectre_ray.kernels.gpu.checks import Vetting, vetted_ops
from spectre_ray.kernels.gpu.device import Gpu
from spectre_ray.kernels.gpu.samples import Samples
from spectre_ray.kernels.reference import Ops
from spectre_ray.models.architecture import Architecture
from spectre_ray.models.ranks import ALONE
from spectre_ray.trial.engines import load_pair
from spectre_ray.trial.peer import Peer
from spectre_ray.trial.shapes import TINY, Shapes
from spectre_ray.trial.timing import POLICIES, Cell, Rate, Timer, longest_context

ACCEPTANCE = 0.75


def run_trial(shapes: Shapes, gpu: Gpu | None, turns: int) -> bool:
    """Returns whether every kernel and graph was sound."""
    device = gpu.device if gpu else torch.device("cpu")
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "a CPU"
    print(
        f"Random weights of {shapes.name}, on {name}, with torch {torch.__version__}.\n"
        f"Acceptance is simulated: {ACCEPTANCE:.0%} of draft tokens are right, by a script.\n"
        "Both models share the device and take turns, so this cannot show the overlap of two."
    )
    if shapes is TINY:
        print("At this size a pass is shorter than the Python around it: the speeds mean nothing.")
    is_sound = _check_kernels(shapes, device)
    cells, fallbacks = _time_policies(shapes, gpu, turns)
    gc.collect()  # to make room for the peer's weights
    torch.cuda.empty_cache()

    print("\ntransformers' generate, run afterwards\nbatch  context  tokens/s  our plain over it")
    peer = Peer(shapes, device)
    for cell, rates in cells.items():
        rate, plain = peer.tokens_per_s(cell), rates[Policy.OFF].tokens_per_s
        figures = f"{rate:9.0f}  {plain / rate:.2f}x" if rate else " out of memory"
        print(f"{cell.batch:5} {cell.context:8} {figures}")
    return is_sound and not fallbacks


def _check_kernels(shapes: Shapes, device: torch.device) -> bool:
    model = proportions(Architecture.from_config(shapes.target), ALONE, int8=True)
    # The interpreter is slow, and its products are wrong in bfloat16.
    on_gpu, vetting = device.type == "cuda", Vetting()
    dtype = getattr(torch, shapes.dtype) if on_gpu else torch.float16
    model = replace(model, bias=True, experts=128 if on_gpu else 4, top_k=8 if on_gpu else 2)
    vetted_ops(Samples(model, device, dtype), vetting)
    print(f"\nTriton kernels against torch{', interpreted' * (not on_gpu)}")
    for name in Ops._fields:
        print(f"  {name:18}{vetting.fallbacks.get(name, 'ok')}")
    return not vetting.fallbacks


def _time_policies(
    shapes: Shapes, gpu: Gpu | None, turns: int
) -> tuple[dict[Cell, dict[Policy, Rate]], dict[str, str]]:
    bandwidth = _bandwidth(gpu) if gpu else None
    shape = Architecture.from_config(shapes.target)
    script = RandomScript(np.arange(shape.vocab_size, dtype=np.int32), ACCEPTANCE)
    target, drafter, blocks = load_pair(shapes, gpu, script)
    timer, fallbacks = Timer(target, drafter, script, turns), target.fallbacks | drafter.fallbacks
    if gpu:
        print(f"  {'in the models':18}{fallbacks or 'ok, and so are their graphs'}")

    def fitting(batch: int) -> int:
        return longest_context(batch, blocks, shape.max_positions)

    print("\nGreedy decode tokens/s, then times plain and [tokens a round]")
    print("batch  context    plain" + "".join(f"{policy:>22}" for policy in POLICIES[1:]))
    wanted = [Cell(batch, shapes.context) for batch in shapes.batches]
    cells = {}
    for cell in [*wanted, Cell(shapes.long_batch, max(fitting(shapes.long_batch), shapes.context))]:
        cells[cell] = timer.measure(cell)
        (plain, _), *others = cells[cell].values()
        texts = [
            f"{rate:.0f} {rate / plain:.2f}x [{length:.1f}]".rjust(22) for rate, length in others
        ]
        mark = " *" * (cell.context > fitting(cell.batch))
        print(f"{cell.batch:5} {cell.context:8} {plain:8.0f}{''.join(texts)}{mark}")
    if any(cell.context > fitting(cell.batch) for cell in cells):
        print("* This batch's KV would not fit in service. Here its requests share memory.")

    if bandwidth and (
        alone := next((rates for cell, rates in cells.items() if cell.batch == 1), None)
    ):
        embedding = 0 if shape.tied_embeddings else shape.vocab_size * shape.hidden_size
        read = (
            (shape.parameters - embedding) * shapes.dtype.itemsize * alone[Policy.OFF].tokens_per_s
        )
        print(
            f"Plain at batch 1 reads weights at {read / bandwidth:.0%} "
            f"of a copy's {bandwidth / 1e9:.0f} GB/s."
        )
    return cells, fallbacks


def _bandwidth(gpu: Gpu) -> float:
    """Bytes read and written each second, by the fastest of several large copies."""
    source, target = torch.zeros(2, gpu.memory().free // 256, device=gpu.device)
    seconds = []
    for _ in range(10):
        gpu.wait()
        started = time.perf_counter()
        target.copy_(source)
        gpu.wait()
        seconds.append(time.perf_counter() - started)
    return float(2 * source.nbytes / min(seconds))
