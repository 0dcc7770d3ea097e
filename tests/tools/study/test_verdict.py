import pytest

from spectre_ray.tools.study.scores import ResultRow
from spectre_ray.tools.study.verdict import Standing, Unit, best_of_each_arm, verdict

USUAL = dict.fromkeys(ResultRow.__struct_fields__, 0) | {"setting": "", "group": "fleet"}


def judged(**arms):
    """Each arm is a good share and GPU-hours for each seed."""
    standings = []
    for arm, seeds in arms.items():
        rows = [
            ResultRow(**USUAL | {"arm": arm, "good_share": g, "gpu_hours": h}) for g, h in seeds
        ]
        standings.append(Standing(arm, rows, Unit.of(rows, False), 0.9))
    return " ".join(verdict(best_of_each_arm(standings)))


@pytest.mark.parametrize(
    ("ours", "words"),
    [
        ([9, 18.1, 26.9], "it is cheaper"),  # though the seeds differ far more than the arms
        ([11, 22.1, 32.9], "it is dearer"),
        ([7, 22, 28], "no difference is shown"),
        ([5], "one seed cannot tell"),
    ],
)
def test_a_difference_is_claimed_only_if_the_paired_seeds_show_it(ours, words):
    theirs = [10, 20, 30][: len(ours)]
    assert words in judged(ours=[(1, h) for h in ours], theirs=[(1, h) for h in theirs])


def test_an_arm_that_misses_the_target_cannot_win_by_being_cheap():
    said = judged(ours=[(0.5, 1), (0.5, 1)], theirs=[(0.99, 9), (0.85, 9)])
    assert said == (
        "ours misses the target, with 50.0% good. "
        "More seeds are needed to be sure whether theirs holds the target. "
        "Only theirs holds the target."
    )
    assert "No arm holds" in judged(ours=[(0.5, 1)], theirs=[(0.6, 9)])
