"""How long ten minutes of 1,000 replicas take to simulate: python -m benchmarks.simulator_speed"""

import time
from pathlib import Path

from spectre_ray.tools.measurement import this_machine
from spectre_ray.tools.sim.scenario.loading import LoadedScenario

SCENARIO = Path(__file__).parents[1] / "scenarios" / "long-tail-1000.yaml"


def main() -> None:
    print(this_machine())
    started = time.perf_counter()
    arms = LoadedScenario.read(SCENARIO).arms()
    for arm in ("lending", "none", "dedicated"):  # the first also pays for the rehearsals
        result = arms.run(arm)
        run, figures, now = result.run, result.figures, time.perf_counter()
        replicas = (figures.replica_seconds or 0) / run.elapsed_s
        pairings = (figures.pairing_seconds or 0) / run.elapsed_s
        print(
            f"{arm}: {run.elapsed_s:.0f} s of {replicas:.0f} replicas, {pairings:.0f} pairings and "
            f"{len(run.requests)} requests took {now - started:.0f} s. "
            f"Simulated: {figures.fleet.good_share:.1%} good, "
            f"{result.economics.device_hours:.1f} GPU-hours, "
            f"{result.economics.revenue_per_device_1000_s:.3f} per GPU per 1,000 s",
            flush=True,
        )
        started = now


if __name__ == "__main__":
    main()
