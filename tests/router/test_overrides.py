import pytest

from spectre_ray.controller.policy import Policy
from spectre_ray.router.overrides import Overrides


def after(*changes):
    overrides = Overrides()
    for action, subject, *policy in changes:
        overrides = overrides.changed(action, subject, *policy or [None])
    return overrides


@pytest.mark.parametrize(
    ("changes", "policies"),
    [
        ([("pause", None)], "off off"),
        ([("pause", "a")], "off hybrid"),
        ([("pause", "a"), ("pause", "b"), ("resume", "a")], "hybrid off"),
        ([("pause", "a"), ("pause", None), ("resume", None)], "hybrid hybrid"),
        ([("policy", "a", Policy.ORDINARY), ("policy", "b", Policy.OFF)], "ordinary off"),
        ([("policy", "a", Policy.ORDINARY), ("policy", "a")], "hybrid hybrid"),
        ([("pause", "a"), ("policy", "a", Policy.ORDINARY)], "off hybrid"),
        ([("policy", "a", Policy.ORDINARY), ("pause", None), ("resume", None)], "ordinary hybrid"),
    ],
)
def test_a_pause_comes_before_a_chosen_policy_and_that_before_the_config(changes, policies):
    overrides = after(*changes)
    assert [overrides.policy(model, Policy.HYBRID) for model in "ab"] == policies.split()
    assert overrides.revision == len(changes)


def test_uncordoning_frees_only_the_named_replica():
    assert after(("cordon", "a"), ("cordon", "b"), ("uncordon", "a")).cordoned == {"b"}


def test_one_model_cannot_resume_while_the_fleet_is_paused():
    with pytest.raises(ValueError, match="resume it without naming a model"):
        after(("pause", None), ("resume", "a"))


def test_a_cordon_needs_a_replica():
    with pytest.raises(ValueError, match="cannot cordon"):
        after(("cordon", None))
