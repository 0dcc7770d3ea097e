"""How long one placement decision takes as the fleet grows: python -m benchmarks.placement"""

import random
import statistics
import time
from collections.abc import Collection

from spectre_ray.router.placement import place
from spectre_ray.router.reports import Load, Profile
from spectre_ray.router.snapshot import Experience, Pair, Snapshot
from spectre_ray.tools.measurement import this_machine

SIZES, REPEATS = (100, 300, 1000), 21
HEAD_BILLIONS, TAIL_BILLIONS = (14, 32, 70, 235), (0.5, 0.6, 1, 1.5, 1.7, 3, 4, 7)


def long_tailed(replicas: int, draw: random.Random) -> list[Profile]:
    """A fifth are heads, ten to a model. Each tail is a model of its own. Three vocabularies."""

    def model(name: str, billions: tuple[float, ...], count: int) -> list[Profile]:
        vocabulary, size = draw.choice("abc"), int(2e9 * draw.choice(billions))
        nodes = [str(draw.randrange(replicas // 8)) for _ in range(count)]
        return [
            Profile(f"{name}#{i}", name, node, 0, vocabulary, size, 8192)
            for i, node in enumerate(nodes)
        ]

    heads = [model(f"head{i}", HEAD_BILLIONS, 10) for i in range(replicas // 50)]
    tails = [model(f"tail{i}", TAIL_BILLIONS, 1) for i in range(replicas * 4 // 5)]
    return [profile for profiles in heads + tails for profile in profiles]


def moment(fleet: list[Profile], current: Collection[Pair], draw: random.Random) -> Snapshot:
    """Every load is drawn anew, which moves far more pairings than a quarter of a second does."""
    means = {each.id: 16 if each.model.startswith("head") else 0.4 for each in fleet}
    loads = {id_: Load(draw.expovariate(1 / mean)) for id_, mean in means.items()}
    profiles = {each.id: each for each in fleet}
    measured = {
        Pair(profiles[target].model, profiles[drafter].model): Experience(draw.uniform(2, 4), 0.05)
        for target, drafter in current
    }
    return Snapshot(profiles, loads, experience=measured)


def main() -> None:
    print(this_machine())
    draw = random.Random(0)
    fleets = {size: long_tailed(size, draw) for size in SIZES}
    current: dict[int, Collection[Pair]] = dict.fromkeys(SIZES, ())
    timings: dict[int, list[float]] = {size: [] for size in SIZES}
    for _ in range(REPEATS):
        for size, fleet in fleets.items():
            snapshot = moment(fleet, current[size], draw)
            started = time.perf_counter()
            current[size] = place(snapshot, current[size]).pairings
            timings[size].append(1000 * (time.perf_counter() - started))
    for size, each in timings.items():
        print(
            f"{size} replicas, {len(current[size])} pairings: "
            f"median {statistics.median(each):.1f} ms, longest {max(each):.1f} ms"
        )


if __name__ == "__main__":
    main()
