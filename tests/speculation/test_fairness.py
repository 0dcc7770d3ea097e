"""Whose step is next on a drafter, and how large it may be."""

import pytest

from spectre_ray.speculation.fairness import StepBudget, Valve, Work


@pytest.mark.parametrize("k", [1, 3, 10])
def test_own_prefill_waits_at_most_k_steps_behind_both_kinds_of_lent_work(k):
    valve = Valve(k)
    chosen = [valve.choose(list(Work)) for _ in range(4 * (k + 1))]
    assert chosen[k :: k + 1] == [Work.OWN_PREFILL] * 4


@pytest.mark.parametrize("free_tokens", [6, 192])
def test_a_step_is_never_cut_below_the_devices_free_tokens(free_tokens):
    budget = StepBudget(max_step_s=0.05, free_tokens=free_tokens)
    budget.observe(free_tokens, step_s=1.0, is_draft=True)
    assert budget.spare_tokens(own_decodes=1) == free_tokens


@pytest.mark.parametrize(("step_s", "steps"), [(0.012, 4), (1.0, 1)])
def test_chained_draft_steps_keep_within_the_bound_on_one_step(step_s, steps):
    budget = StepBudget(max_step_s=0.05, free_tokens=6)
    budget.observe(1, step_s, is_draft=True)
    budget.observe(90, 0.04, is_draft=False)  # a prefill says nothing of a draft step
    assert budget.most_steps == steps
