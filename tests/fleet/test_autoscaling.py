"""A real fleet that scales: tails wake and sleep, and a target grows and shrinks."""

import pytest

from tests.support.real_fleet import Served, eventually, model_of

pytestmark = [pytest.mark.fleet, pytest.mark.extended]

DOWN_DELAY_S = 4
QUICK = {"up_delay_s": 1, "down_delay_s": DOWN_DELAY_S}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, steady):
    def model(name, source, replicas, **speculation):
        options = {"threads": 1, "replicas": QUICK | replicas, "speculation": speculation}
        return {"name": name, "source": steady[source]} | options

    models = [
        model("head", "target", {"max": 2, "target_requests": 2, "up_delay_s": 8}, policy="hybrid"),
        model("ours", "drafter", {"min": 0, "max": 1}),
        model("stock", "drafter", {"min": 0, "max": 1, "policy": "stock"}),
    ]
    args = {"models": models, "pairing_actors": False}
    with Served(tmp_path_factory.mktemp("scaling"), args) as fleet:
        fleet.wait_until_healthy()
        yield fleet


def census(fleet, name):
    (model,) = [
        each for each in eventually(lambda: fleet.status().get("models")) if each["name"] == name
    ]
    return model


def is_asleep(fleet, name):
    return census(fleet, name)["state"] == "asleep" and not fleet.replicas(name)


def test_a_model_at_zero_is_healthy_and_listing_it_does_not_wake_it(fleet):
    assert [card["id"] for card in fleet.http.get("/v1/models").json()["data"]] == [
        "head",
        "ours",
        "stock",
    ]
    assert fleet.http.get("/health/ours").status_code == 200
    assert is_asleep(fleet, "ours")
    assert is_asleep(fleet, "stock")


def test_a_ramp_borrows_first_then_scales_up_and_down_and_no_request_fails(fleet):
    def drafters():
        return sorted(model_of(pairing["drafter"]) for pairing in fleet.pairings("head"))

    sampled = {"max_tokens": 300, "temperature": 0.8, "seed": 3}
    expected = fleet.text("head", **sampled)  # plainly, as no drafter is awake
    with fleet.load("head", 1, max_tokens=400):
        with fleet.load("head", 2, max_tokens=400):
            eventually(lambda: drafters() == ["ours"])
            lent, head = fleet.replica("ours")["id"], census(fleet, "head")
            assert (head["running"], head["starting"]) == (1, 0)

            # Requests wake the other tail. It is lent too, which Serve's own policy does not see.
            with fleet.load("stock", 1, max_tokens=2):
                eventually(lambda: len(fleet.replicas("head")) == 2 and "stock" in drafters())
            eventually(lambda: is_asleep(fleet, "stock") and drafters() == ["ours", "ours"])
            assert fleet.replica("ours")["id"] == lent

        def has_shrunk():
            assert fleet.text("head", **sampled) == expected
            return len(fleet.replicas("head")) == 1

        eventually(has_shrunk)
    eventually(lambda: is_asleep(fleet, "ours"))
    assert "model:head has 2 replica(s)" in fleet.output
    assert "has failed" not in fleet.output


def test_a_busy_target_wakes_one_tail_and_a_request_wakes_the_other(fleet):
    with fleet.load("head", 1, max_tokens=400):
        eventually(lambda: census(fleet, "ours")["starting"])
        assert fleet.complete("stock")["usage"]["completion_tokens"] == 64
        eventually(lambda: fleet.replicas("ours"))
