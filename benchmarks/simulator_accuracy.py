"""Sets a pair scenario's predictions against what `spectre bench --policy ...` measured.

With no fleet: python -m benchmarks.simulator_accuracy SCENARIO RESULT PROFILE...

Of the measured run it takes only the lengths of the prompts and answers. A prediction is the mean
over the profiles, so take one before the run and one after.
"""

import sys
from dataclasses import replace
from pathlib import Path
from statistics import mean

from spectre_ray.controller.policy import Policy
from spectre_ray.tools.bench.record import PLAIN, SWEEP_FORMATS, Wave, requests_of
from spectre_ray.tools.completions import Summary, summarise
from spectre_ray.tools.files import read_saved
from spectre_ray.tools.sim.scenario.loading import LoadedScenario
from spectre_ray.tools.sim.scenario.pair import rehearse_lengths

REPEATS = 8  # of the measured requests, each time with other luck in its drafts


def predict(setup: LoadedScenario, arm: str, concurrency: int, waves: list[Wave]) -> Summary:
    study = setup.scenario.pair
    assert study, "the scenario has no pair"
    target, drafter = setup.models[study.target], setup.models[study.drafter]
    policy = Policy.OFF if arm == PLAIN else Policy(arm)
    lengths = [
        (row.prompt_tokens or 0, row.completion_tokens) for row in requests_of(waves)
    ] * REPEATS
    borrowing = replace(target.profile.borrowing, policy=policy)
    return rehearse_lengths(
        study, target, drafter, setup.scenario.host, borrowing, concurrency, lengths
    ).summary


def versus(predictions: list[Summary], measured: Summary, figure: str) -> str:
    expected = mean(getattr(each, figure) or 1 for each in predictions)
    found = getattr(measured, figure) or 1
    return f"{expected:.2f} against {found:.2f} ({expected / found - 1:+.0%})"


def main(scenario: Path, result: Path, *profiles: Path) -> None:
    setups = [LoadedScenario.read(scenario, profile) for profile in profiles]
    print("Simulated against measured: tokens/s end to end; decode tokens/s; accepted length")
    for cell in read_saved(result, SWEEP_FORMATS, "a sweep").cells:
        for arm, waves in cell.arms.items():
            measured = summarise(requests_of(waves), sum(wave.wall_s for wave in waves))
            predictions = [predict(setup, arm, cell.concurrency, waves) for setup in setups]
            figures = "end_to_end_tokens_per_s", "decode_tokens_per_s", "accepted_length"
            compared = "; ".join(versus(predictions, measured, figure) for figure in figures)
            print(f"{cell.concurrency} {arm}: {compared}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
