"""Checks every GPU kernel, then times each policy on random weights. It takes a few minutes."""

import argparse
import io
import os
import sys


def main() -> int:
    parser = argparse.ArgumentParser("python -m spectre_ray.trial", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tiny", action="store_true", help="tiny shapes, as a CPU always has")
    parser.add_argument(
        "--turns", type=int, choices=range(1, 101), default=3, metavar="N", help="for each policy"
    )
    options = parser.parse_args()
    if options.device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"  # read as Triton is imported
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)

    from spectre_ray.kernels.gpu.device import Gpu, NoGpuError
    from spectre_ray.models.fields import ModelError
    from spectre_ray.trial.run import run_trial
    from spectre_ray.trial.shapes import QWEN3, TINY

    try:
        gpu = Gpu() if options.device == "cuda" else None
        return (
            0 if run_trial(QWEN3 if gpu and not options.tiny else TINY, gpu, options.turns) else 1
        )
    except NoGpuError as error:
        print(f"error: {error}; try --device cpu", file=sys.stderr)
    except ModelError as error:
        print(f"error: {error}; try --tiny", file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main())
