"""Which keys may borrow drafters for a target outside the fleet."""

import pytest

from spectre_ray.api.access import Caller, Keys
from spectre_ray.api.errors import ApiError
from tests.api.test_named_keys import NAMES, Fleet, client_of
from tests.api.test_routes import serve

GUEST = frozenset({"guest"})


class Lender(Fleet):
    async def borrow(self, caller, body):
        return {"heard": body}

    async def status(self, with_models):
        overrides = {"paused_models": ["gone"], "policies": {}}
        return {"replicas": [{"model": "guest"}], "overrides": overrides}


@pytest.mark.parametrize(
    ("caller", "status"),
    [
        (Caller(), 403),
        (Caller(borrows_for=GUEST), 200),
        (Caller(borrows_for=GUEST, models=frozenset({"base"})), 200),
        (Caller(is_admin=True), 200),
    ],
)
def test_borrowing_takes_a_key_that_allows_it_and_allows_nothing_else(caller, status):
    client = client_of(caller, Lender())
    assert client.put("/fleet/targets", json={}).status_code == status
    assert client.post("/fleet/pause", json={}).is_success == caller.is_admin


@pytest.mark.parametrize(
    ("keys", "status"), [(Keys(), 200), (Keys(["user"]), 401), (Keys(admins=["admin"]), 401)]
)
def test_only_a_fleet_with_no_keys_lends_to_a_caller_with_none(keys, status):
    assert serve(Lender(), keys).put("/fleet/targets", json={}).status_code == status


@pytest.mark.parametrize(
    ("models", "drafters"), [(None, None), ({"alias"}, {"base"}), ({"tuned", "other"}, {"other"})]
)
def test_a_key_borrows_only_models_that_it_may_use(models, drafters):
    assert Caller(models=models, borrows_for=GUEST).drafters_for("guest", NAMES) == drafters


@pytest.mark.parametrize(("name", "status"), [("stranger", 403), ("alias", 409)])
def test_a_target_takes_only_a_name_of_its_key_that_the_fleet_does_not_serve(name, status):
    with pytest.raises(ApiError, match=name) as raised:
        Caller(borrows_for=GUEST | {"alias"}).drafters_for(name, NAMES)
    assert raised.value.status == status


@pytest.mark.parametrize(("name", "status"), [("guest", 200), ("gone", 200), ("stranger", 404)])
def test_an_outside_target_can_be_steered_by_its_name(name, status):
    assert serve(Lender()).post("/fleet/resume", json={"model": name}).status_code == status
