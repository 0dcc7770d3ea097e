"""Sets a pass beside the machine's limits: its memory bandwidth and its multipliers.

    python -m benchmarks.limits [MODEL] [--quantization Q] [--threads N]   (with no fleet running)

Every figure is a median over turns in which all the cases run, one after another.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numba
import numpy as np

from spectre_ray.engine.loading import load_model
from spectre_ray.engine.passes import Passes
from spectre_ray.engine.plan import Plan
from spectre_ray.engine.runner import CpuRunner, warm_up
from spectre_ray.engine.slots import blocks_for
from spectre_ray.kernels.cpu import CpuKernels
from spectre_ray.kernels.cpu.matmul import PANEL, TILE_ROWS, multiply
from spectre_ray.kernels.cpu.packing import Arena
from spectre_ray.kernels.cpu.simd import LANES, at, lane_sum, load, splat
from spectre_ray.kernels.interface import EXACT, Floats, Quantization
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.tools.advise.timing import lone_sequence, verifying
from spectre_ray.tools.measurement import this_machine

SHORT, LONG = 100, 2000  # tokens of context
STREAM_BYTES = 1 << 30
STREAMS = (1, 2, 4, 8)  # read side by side by each thread; the best of them is the bandwidth
TILE_DEPTH, TILE_REPEATS = 128, 100_000


def _read(memory: Floats) -> float:
    total = splat(0.0)
    for i in range(0, memory.shape[1], 2 * LANES):
        for row in range(len(memory)):
            total = total + (load(at(memory, (row, i))) + load(at(memory, (row, i + LANES))))
    return float(lane_sum(total))


def _multiply_in_cache(x: Floats, panel: Floats, out: Floats) -> None:
    for _ in range(TILE_REPEATS):
        multiply(
            at(x, (0,)),
            TILE_DEPTH,
            TILE_ROWS,
            panel,
            0,
            1,
            TILE_DEPTH,
            at(out, (0,)),
            PANEL,
            False,
            (0, 0),
        )


def machine_cases(threads: int) -> dict[str, Callable[[], object]]:
    pool, arena = ThreadPoolExecutor(threads), Arena()
    read, in_cache = (numba.njit(nogil=True)(each) for each in (_read, _multiply_in_cache))
    memories = [arena.take((STREAM_BYTES // 4,), np.float32) for _ in range(threads)]
    for memory in memories:
        memory[:] = 1

    def stream(streams: int) -> None:
        length = (STREAM_BYTES // 4 // streams - 1) // 1056 * 1056  # so they share no cache set
        list(pool.map(read, [m[: streams * length].reshape(streams, -1) for m in memories]))

    def tile(_: int) -> None:
        shapes = (TILE_ROWS, TILE_DEPTH), (1, TILE_DEPTH, PANEL), (TILE_ROWS, PANEL)
        arrays = [arena.take(shape, np.float32) for shape in shapes]
        in_cache(*arrays)

    cases: dict[str, Callable[[], object]] = {f"read {n}": partial(stream, n) for n in STREAMS}
    return cases | {"multiply": lambda: list(pool.map(tile, range(threads)))}


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--quantization", type=Quantization, default=EXACT)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=9)
    options = parser.parse_args()

    checkpoint = Checkpoint.fetch(options.model, None, weights=True)
    model = load_model(
        checkpoint, CpuKernels(options.threads), options.quantization, max_positions=LONG + 100
    )
    runner, slots = CpuRunner(Passes(model, blocks_for(LONG + 100))), lone_sequence(LONG + 100)
    warm_up(runner)

    def verify(tokens: int, context: int) -> None:
        runner.launch(slots, verifying(slots, tokens, context))()

    def prefill() -> None:
        slots.computed[0], slots.length[0] = 0, LONG
        runner.launch(slots, Plan.of(slots, np.array([0]), np.array([96])))()

    for start in range(0, LONG, 32):  # untouched KV would all be one page of zeros
        verify(1, start)

    cases = machine_cases(options.threads)
    shapes = [(tokens, SHORT) for tokens in (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 32)]
    shapes += [(1, LONG), (5, LONG)]
    cases |= {str(shape): partial(verify, *shape) for shape in shapes}
    cases["prefill"] = prefill
    timings: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(1 + options.turns):
        for name, case in cases.items():
            started = time.perf_counter()
            case()
            timings[name].append(time.perf_counter() - started)
    seconds = {name: statistics.median(each[1:]) for name, each in timings.items()}

    bandwidth = options.threads * STREAM_BYTES / min(seconds[f"read {n}"] for n in STREAMS)
    peak = options.threads * TILE_REPEATS * TILE_ROWS * TILE_DEPTH * PANEL / seconds["multiply"]
    weights = checkpoint.outline.parameters
    print(this_machine())
    print(f"Memory {bandwidth / 1e9:.1f} GB/s; multipliers {peak / 1e9:.0f} G multiply-adds/s")
    print("tokens  context      ms  over 1 token  of memory  of multipliers")
    for tokens, context in shapes:
        pass_s, one_s = seconds[str((tokens, context))], seconds[str((1, SHORT))]
        read = (
            weights * options.quantization.itemsize(2)
            + context * 4 * checkpoint.outline.kv_values_per_token()
        )
        print(
            f"{tokens:6} {context:8} {1000 * pass_s:7.1f} {pass_s / one_s:13.2f} "
            f"{read / pass_s / bandwidth:10.0%} {weights * tokens / pass_s / peak:15.0%}"
        )
    print(f"Prefill, 96 tokens at a time: {96 / seconds['prefill']:.1f} tokens/s")


if __name__ == "__main__":
    main()
