import numpy as np
import pytest

from spectre_ray.tools.measurement import Percentiles, mean_interval, percentiles, speed_up_interval

TRIALS = 1000
LEAST_COVERED = 0.935  # 95%, less two standard errors of so many trials


def timings(rng, count, speed_up, spread):
    """Answers of 10 to 96 tokens, on a machine that drifts, each with its own luck in drafts."""
    tokens = rng.integers(10, 97, count)
    base_s = tokens * rng.lognormal(0, 0.2, count)
    other_s = base_s / speed_up * rng.lognormal(-(spread**2) / 2, spread, count)
    return list(zip(tokens, base_s, strict=True)), list(zip(tokens, other_s, strict=True))


@pytest.mark.parametrize("spread", [0.05, 0.4])
@pytest.mark.parametrize("count", [2, 3, 4, 8, 22])
def test_a_speed_up_is_covered_95_times_in_100_and_not_always(count, spread):
    rng = np.random.default_rng(count)
    low, high = np.array(
        [speed_up_interval(*timings(rng, count, 1.5, spread)) for _ in range(TRIALS)]
    ).T
    assert LEAST_COVERED <= np.mean((low <= 1.5) & (high >= 1.5)) <= 0.985


def test_a_base_that_won_by_luck_is_allowed_for():
    rng, missed = np.random.default_rng(0), np.zeros(2)
    for _ in range(TRIALS):
        auto, *fixed = ([(50, s) for s in rng.lognormal(0, 0.2, 30)] for _ in range(4))
        best = min(fixed, key=lambda arm: sum(s for _, s in arm))
        missed += [speed_up_interval(best, auto, picked_from)[1] < 1 for picked_from in (1, 3)]
    assert missed[1] / TRIALS <= 0.025 < missed[0] / TRIALS


@pytest.mark.parametrize("count", [2, 3, 12])
def test_a_mean_is_covered_when_the_values_of_a_group_move_together(count):
    rng, covered = np.random.default_rng(count), 0
    for _ in range(TRIALS):
        groups = [rng.normal(rng.normal(2), 1, size) for size in rng.integers(20, 257, count)]
        low, high = mean_interval([(each.sum(), len(each)) for each in groups])
        covered += low <= 2 <= high
    assert LEAST_COVERED <= covered / TRIALS <= 0.985


@pytest.mark.parametrize(("count", "t"), [(2, 12.706), (3, 4.303), (8, 2.365)])
def test_an_interval_reaches_as_far_as_students_table_says(count, t):
    error = np.std(range(count), ddof=1) / np.sqrt(count - 1)
    low, high = mean_interval([(value, 1) for value in range(count)])
    assert (high - low) / 2 == pytest.approx(t * error, rel=1e-3)


def test_percentiles_are_exact_on_a_uniform_sample():
    assert percentiles(range(101)) == Percentiles(50, 90, 99)


def test_a_wave_that_is_slow_on_both_arms_does_not_widen_it():
    base, twice = [(8, 1.0), (8, 16.0), (8, 4.0)], [(8, 0.5), (8, 8.0), (8, 2.0)]
    assert speed_up_interval(base, twice) == pytest.approx((2, 2))


@pytest.mark.parametrize(
    ("base", "other"),
    [
        ([(8, 2.0)], [(8, 1.0)]),
        ([(8, 2.0), (0, 0.0)], [(8, 1.0), (0, 0.0)]),
        ([(8, 2.0), (3, 1.0)], [(8, 1.0), (0, 0.0)]),
    ],
)
def test_one_sample_gives_no_interval(base, other):
    assert speed_up_interval(base, other) is None
