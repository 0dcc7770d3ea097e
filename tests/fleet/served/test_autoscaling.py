"""A real fleet that scales: tails wake and sleep, and a target grows and shrinks."""

import pytest

from tests.fleet.served import HEAD, MODELS, OURS, STOCK
from tests.support.real_fleet import eventually, model_of

pytestmark = pytest.mark.fleet


def census(fleet, name):
    (model,) = [
        each for each in eventually(lambda: fleet.status().get("models")) if each["name"] == name
    ]
    return model


def is_asleep(fleet, name):
    return census(fleet, name)["state"] == "asleep" and not fleet.replicas(name)


def test_a_model_at_zero_is_healthy_and_listing_it_does_not_wake_it(fleet):
    assert [card["id"] for card in fleet.http.get("/v1/models").json()["data"]] == MODELS
    assert fleet.http.get("/health/ours").status_code == 200
    assert is_asleep(fleet, OURS)
    assert is_asleep(fleet, STOCK)


def test_a_ramp_borrows_first_then_scales_up_and_down_and_no_request_fails(fleet):
    def drafters():
        return sorted(model_of(pairing["drafter"]) for pairing in fleet.pairings(HEAD))

    sampled = {"max_tokens": 20, "temperature": 0.8, "seed": 3}
    expected = fleet.text(HEAD, **sampled)  # plainly, as no drafter is awake
    with fleet.load(HEAD, 1, max_tokens=40):
        with fleet.load(HEAD, 2, max_tokens=40):
            eventually(lambda: drafters() == [OURS])
            lent, head = fleet.replica(OURS)["id"], census(fleet, HEAD)
            assert (head["running"], head["starting"]) == (1, 0)

            # Requests wake the other tail. It is lent too, which Serve's own policy does not see.
            with fleet.load(STOCK, 1, max_tokens=200):
                eventually(lambda: len(fleet.replicas(HEAD)) == 2 and STOCK in drafters())
            eventually(lambda: is_asleep(fleet, STOCK) and drafters() == [OURS, OURS])
            assert fleet.replica(OURS)["id"] == lent

        def has_shrunk():
            assert fleet.text(HEAD, **sampled) == expected
            return len(fleet.replicas(HEAD)) == 1

        eventually(has_shrunk)
    eventually(lambda: is_asleep(fleet, OURS))
    assert "model:head has 2 replica(s)" in fleet.output
    assert "has failed" not in fleet.output


def test_a_busy_target_wakes_one_tail_and_a_request_wakes_the_other(fleet):
    with fleet.load(HEAD, 3, max_tokens=40):
        eventually(lambda: census(fleet, OURS)["starting"])
        assert fleet.complete(STOCK)["usage"]["completion_tokens"] == 64
        eventually(lambda: fleet.replicas(OURS))
