"""A real fleet that scales: tails wake and sleep, and a target grows and shrinks."""

import time

import pytest

from tests.support.real_fleet import Served, eventually

pytestmark = pytest.mark.fleet

DOWN_DELAY_S = 4
QUICK = {"up_delay_s": 1, "down_delay_s": DOWN_DELAY_S}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, steady):
    def model(name, source, replicas, **speculation):
        options = {"threads": 1, "replicas": QUICK | replicas, "speculation": speculation}
        return {"name": name, "source": steady[source]} | options

    models = [
        model("head", "target", {"min": 1, "max": 2, "target_requests": 5}, policy="hybrid"),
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


def test_a_busy_target_wakes_a_tail_and_keeps_it_where_the_stock_policy_removes_its_own(fleet):
    with fleet.load("head", 4, max_tokens=600):
        eventually(lambda: fleet.drafters("head") == {"ours"})
        lent = fleet.replica("ours")["id"]
        assert any("head is busy" in each["reason"] for each in fleet.status()["decisions"])

        fleet.complete("stock", max_tokens=2)
        eventually(lambda: fleet.drafters("head") == {"ours", "stock"})
        eventually(lambda: is_asleep(fleet, "stock"))
        until = time.monotonic() + DOWN_DELAY_S
        while time.monotonic() < until:
            assert [pairing["drafter"] for pairing in fleet.pairings()] == [lent]
        assert len(fleet.replicas("head")) == 1


def test_a_ramp_scales_up_and_down_and_no_request_fails(fleet):
    sampled = {"max_tokens": 1500, "temperature": 0.8, "seed": 3}
    expected = fleet.text("head", speculation=False, **sampled)
    with fleet.load("head", 3, max_tokens=1500):
        with fleet.load("head", 10, max_tokens=300):
            eventually(
                lambda: [bool(each["running"]) for each in fleet.replicas("head")] == [True] * 2
            )

        def has_shrunk():
            assert fleet.text("head", **sampled) == expected
            return len(fleet.replicas("head")) == 1

        eventually(has_shrunk)
    assert "has failed" not in fleet.output


def test_a_tail_sleeps_once_its_target_is_idle_and_a_request_wakes_it(fleet):
    eventually(lambda: is_asleep(fleet, "ours"))
    assert fleet.complete("ours")["usage"]["completion_tokens"] == 64
