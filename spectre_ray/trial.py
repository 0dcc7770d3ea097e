"""Checks and times the GPU's code on random weights, and writes a report in Markdown."""

import argparse
import io
import os
import sys

PARTS = ("kernels", "answers", "passes", "sampling", "policies", "weights", "transformers")


def main() -> int:
    parser = argparse.ArgumentParser("python -m spectre_ray.trial", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tiny", action="store_true", help="tiny shapes, as a CPU always has")
    parser.add_argument(
        "--turns", type=int, choices=range(1, 101), default=5, metavar="N", help="for each policy"
    )
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="these parts")
    options = parser.parse_args()
    if options.device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"  # read as Triton is imported
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)

    from spectre_ray.kernels.gpu.device import Gpu, NoGpuError
    from spectre_ray.tools.trial.run import run_trial
    from spectre_ray.tools.trial.shapes import QWEN3, TINY

    try:
        gpu = Gpu() if options.device == "cuda" else None
        shapes = QWEN3 if gpu and not options.tiny else TINY
        return 0 if run_trial(shapes, gpu, options.turns, options.only) else 1
    except NoGpuError as error:
        print(f"error: {error}; try --device cpu", file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main())
