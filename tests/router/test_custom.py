"""A user's policy runs apart, can break no rule, and changes nothing when it fails."""

import pytest

from spectre_ray.router import sandbox
from spectre_ray.router.custom import admitted
from spectre_ray.router.journal import Journal
from spectre_ray.router.overrides import Overrides
from spectre_ray.router.reports import Load
from spectre_ray.router.scaling import Pool
from spectre_ray.router.snapshot import Pair, Snapshot
from spectre_ray.router.steering import Steering
from tests.router.profiles import profile

PAIR = Pair("1.7b", "360m")
POLICIES = """
import os

def place(fleet):
    requests = fleet.replicas[0].requests
    while requests == 2:
        pass
    if requests == 3:
        os._exit(1)
    return {1: [("1.7b", "360m")], 4: None, 5: [("1.7b", "gone")]}[requests]

def scale(model):
    return {"1.7b": 2.5, "360m": "two", "135m": 10**9}[model.name]
"""


def snapshot(requests=1, **fields):
    profiles = {id_: profile(id_) for id_ in ("1.7b", "360m", "135m")}
    return Snapshot(profiles, dict.fromkeys(profiles, Load(sustained_requests=requests)), **fields)


@pytest.fixture
def steering(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(POLICIES)
    monkeypatch.chdir(tmp_path)
    steering = Steering(Journal(), "mine:place")
    yield steering
    steering.own.close()


def step(steering, requests, now, pools=None):
    seen, held = snapshot(requests), steering.placement.pairings
    steering.follow(steering.own.consult(seen, held, pools or {}, {}, now), now)
    steering.place(seen, held, now)
    return list(steering.placement.pairings)


@pytest.mark.parametrize(
    ("requests", "cause"),
    [
        (2, "took over 0.5 s"),
        (3, "its process has exited"),
        (4, "it returned None; return (target id, drafter id) pairs"),
        (5, "it returned ('1.7b', 'gone')"),
        (6, "KeyError: 6 (mine.py, line 10)"),
    ],
)
def test_a_placement_that_fails_leaves_the_pairings_says_so_once_and_recovers(
    steering, monkeypatch, requests, cause
):
    assert step(steering, 1, 0) == [PAIR]
    monkeypatch.setattr(sandbox, "CALL_TIMEOUT_S", 0.5)
    assert [step(steering, requests, now) for now in (1, 2)] == [[PAIR]] * 2
    (failure,) = [each for each in steering.journal.decisions if each.kind == "failed"]
    assert cause in failure.reason
    assert cause in steering.faults["mine:place"]
    monkeypatch.setattr(sandbox, "CALL_TIMEOUT_S", 30)
    step(steering, 1, 20)
    assert not steering.faults


def test_a_count_is_rounded_up_and_bounded_and_one_bad_answer_spoils_no_other(steering):
    pools = {name: Pool(profile(name), 4, policy="mine:scale") for name in snapshot().profiles}
    step(steering, 1, 0, pools)
    found = steering.scale(snapshot(), pools, 0)
    assert {name: each.chosen for name, each in found.items()} == {
        "1.7b": 3,
        "360m": None,
        "135m": 4,
    }
    assert steering.faults["mine:scale"].startswith("for 360m, ValueError: it returned 'two'")


@pytest.mark.parametrize(
    ("pair", "fields", "reason"),
    [
        (("135m", "1.7b"), {}, "is not smaller"),
        (("1.7b", "135m"), {"overrides": Overrides(cordoned=frozenset({"135m"}))}, "is cordoned"),
        (("1.7b", "135m"), {"overrides": Overrides(paused=True)}, "paused"),
        (("1.7b", "1.7b"), {}, "both lend and borrow"),
    ],
)
def test_a_pairing_that_breaks_a_rule_is_left_out(pair, fields, reason):
    placement = admitted(snapshot(**fields), [Pair(*pair)], (), "mine:place")
    assert not placement.pairings
    assert reason in placement.unpaired[pair[0]]


def test_no_replica_both_lends_and_borrows():
    chain = [PAIR, Pair("360m", "135m")]
    for pairs in (chain, chain[::-1]):
        assert list(admitted(snapshot(), pairs, (), "mine:place").pairings) == pairs[:1]


def test_the_example_placement_leaves_a_drafter_that_keeps_failing():
    steering = Steering(Journal(), "examples.policies:one_each")
    profiles = {id_: profile(id_) for id_ in ("1.7b", "135m-a", "135m-b")}
    loads = dict.fromkeys(profiles, Load()) | {"1.7b": Load(sustained_requests=2)}
    held = [Pair("1.7b", "135m-a")]
    seen = Snapshot(profiles, loads, failing=dict.fromkeys(held, "late"))
    advice = steering.own.consult(seen, held, {}, {}, 0)
    steering.own.close()
    assert list(advice.pairs) == [Pair("1.7b", "135m-b")]
