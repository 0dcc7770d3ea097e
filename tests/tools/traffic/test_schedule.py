from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from spectre_ray.tools import ToolError
from spectre_ray.tools.prompts import BUILT_IN, Prompt
from spectre_ray.tools.traffic.prompt_maker import PromptMaker
from spectre_ray.tools.traffic.schedule import (
    Arrival,
    Burst,
    Poisson,
    TraceReplay,
    Traffic,
    schedule,
)

TRACE = [
    Arrival(0, "a", 100, 10),
    Arrival(10, "b", 200, 1),
    Arrival(20, "a", 900, 90),
    Arrival(30, "a", 5, 5),
]


def poisson(rates, models=("a",), seed=0, zipf=1.0, **more):
    source = Poisson(rates=rates, duration_s=100, **more)
    return schedule(Traffic(source=source, models=list(models), seed=seed, zipf=zipf))


def by_quarter(arrivals):
    return np.histogram([arrival.at_s for arrival in arrivals], 4, (0, 100))[0].tolist()


def test_a_steady_rate_has_exponential_gaps():
    gaps = [b.at_s - a.at_s for a, b in pairwise(poisson([100]))]
    assert (np.mean(gaps), np.std(gaps)) == pytest.approx((0.01, 0.01), rel=0.05)


def test_a_ramp_goes_through_its_rates_and_a_burst_adds_to_them():
    assert by_quarter(poisson([0, 400, 0])) == pytest.approx([2500, 7500, 7500, 2500], rel=0.06)
    arrivals = poisson([100], bursts=[Burst(50, 10, 500), Burst(95, 50, 500)])
    assert by_quarter(arrivals) == pytest.approx([2500, 2500, 7500, 5000], rel=0.06)
    assert arrivals[-1].at_s < 100


@pytest.mark.parametrize(("zipf", "weights"), [(0, [1, 1, 1]), (1, [6, 3, 2]), (2, [36, 9, 4])])
def test_popularity_follows_zipf(zipf, weights):
    counts = Counter(arrival.model for arrival in poisson([200], "abc", zipf=zipf))
    shares = [counts[model] / counts.total() for model in "abc"]
    assert shares == pytest.approx([weight / sum(weights) for weight in weights], abs=0.012)


def test_the_seed_alone_decides_the_times():
    assert poisson([1], "ab") == poisson([1], "ab") != poisson([1], "ab", seed=1)
    assert [a.at_s for a in poisson([1], "ab")] == [a.at_s for a in poisson([1], "xyz")]


def test_a_replay_takes_a_window_and_scales_and_caps_it():
    source = TraceReplay(
        trace="t", start_s=5, duration_s=50, time_scale=2, length_scale=0.1, max_prompt_tokens=50
    )
    assert schedule(Traffic(source=source), TRACE) == [
        Arrival(10, "b", 20, 1),
        Arrival(30, "a", 50, 9),
    ]
    assert {a.model for a in schedule(Traffic(source=source, models=["c"]), TRACE)} == {"c"}


def test_a_sample_keeps_its_share_of_a_trace():
    trace = [Arrival(at_s, "a", 1, 1) for at_s in range(10_000)]
    kept = schedule(Traffic(source=TraceReplay(trace="t", sample=0.2)), trace)
    assert len(kept) == pytest.approx(2000, rel=0.06)


def test_traffic_that_cannot_run_says_why():
    with pytest.raises(ToolError, match="limit is 1,000,000"):
        poisson([1e6])
    with pytest.raises(ToolError, match="no request arrives"):
        poisson([0])
    with pytest.raises(ToolError, match="names no model"):
        poisson([1], models=[])
    with pytest.raises(ToolError, match="ends at 30 s"):
        schedule(Traffic(source=TraceReplay(trace="t", start_s=31)), TRACE)


@pytest.mark.parametrize("tokens", [16, 64, 4000])
def test_prompts_are_whole_words_of_the_dataset_at_about_the_length(tokens):
    words = {word for prompt in BUILT_IN for word in prompt.messages[0]["content"].split()}
    prompts = [PromptMaker(BUILT_IN, 0).prompt(index, tokens) for index in range(40)]
    assert np.mean([len(prompt) for prompt in prompts]) == pytest.approx(4 * tokens, rel=0.1)
    assert len({prompt[:12] for prompt in prompts}) == 40
    # The first piece may have room for less than a word.
    assert all(set(prompt.split()[3:]) <= words for prompt in prompts)


def test_a_cut_prompt_keeps_both_its_ends():
    parts = [{"type": "text", "text": "First " + "middle " * 99 + "last?"}]
    texts = PromptMaker([Prompt("p", [{"role": "user", "content": parts}])], 0)
    assert texts.prompt(6, 10) == "Request 7: First middle middle last?"
