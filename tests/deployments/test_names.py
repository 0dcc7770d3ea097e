from hypothesis import example, given
from hypothesis import strategies as st

from spectre_ray.deployments.names import PLACEMENT, deployment_name, model_of

names = st.text(min_size=1, max_size=12)


@given(names, names)
@example("org/model:1@2#%40", "a@b/c")
def test_a_model_is_found_by_its_own_fleet_and_no_other(model, fleet):
    other = f"not {fleet}"
    own, joined = deployment_name(model, None), deployment_name(model, fleet)
    assert model_of(own, fleet, fleet) == model_of(joined, other, fleet) == model
    assert model_of(own, fleet, other) is model_of(joined, other, other) is None
    assert not set(own + joined) & set("/#")


def test_other_deployments_are_not_models():
    assert model_of(PLACEMENT, "fleet", "fleet") is None
