import pytest

from spectre_ray.controller.policy import Policy
from spectre_ray.router.overrides import Overrides
from spectre_ray.router.placement import place
from spectre_ray.router.reports import Load
from spectre_ray.router.scaling import (
    BORROW_WAIT_S,
    GIVE_UP_S,
    Demand,
    Patience,
    Pool,
    demands,
    wanted_replicas,
)
from spectre_ray.router.snapshot import Experience, Pair, Snapshot
from spectre_ray.speculation.settings import Borrowing
from tests.router.profiles import profile

IDLE, LENT = Load(), Load(lent_share=0.3)
POOR = {Pair("1.7b", "135m"): Experience(1.1, 0.08)}


def busy(requests, **fields):
    return Load(requests, sustained_requests=requests, **fields)


def wanted(loads, most=4, pools=("1.7b", "135m"), policy=Policy.AUTO, **snapshot):
    """Each pool's count, at four requests a replica, after the real placement."""
    profiles = {id_: profile(id_, borrowing=Borrowing(policy)) for id_ in loads}
    snapshot = Snapshot(profiles, loads, **snapshot)
    pools = {name: Pool(profile(name), most) for name in pools}
    counts = {}
    for name, demand in demands(snapshot, place(snapshot, ()).pairings, pools).items():
        own = [load.requests for id_, load in loads.items() if id_.startswith(name)]
        counts[name] = wanted_replicas(sum(own), len(own), 4, demand)
    return counts


@pytest.mark.parametrize(("requests", "count"), [(0, 0), (0.01, 1), (4, 1), (4.5, 2), (17, 5)])
def test_without_lending_it_follows_the_requests(requests, count):
    assert wanted_replicas(requests, 1, 4, Demand()) == count


def test_a_lent_tail_stays_up_and_a_spare_one_sleeps():
    assert wanted({"1.7b": busy(2), "135m": LENT})["135m"] == 1
    assert wanted({"1.7b": IDLE, "135m": IDLE})["135m"] == 0


def test_draft_work_adds_to_a_tails_own_load():
    tail = Load(1.4, lent_share=0.8)
    assert wanted({"1.7b": busy(2), "135m": tail})["135m"] == 2
    assert wanted({"1.7b": IDLE, "135m": tail})["135m"] == 1


def test_two_lightly_lent_tails_become_one():
    assert (
        wanted({"1.7b-a": busy(1), "1.7b-b": busy(1), "135m-a": LENT, "135m-b": LENT})["135m"] == 1
    )


def test_a_saturated_target_borrows_before_it_scales():
    assert wanted({"1.7b": busy(6)}) == {"1.7b": 1, "135m": 1}
    assert wanted({"1.7b": busy(6), "135m": LENT}) == {"1.7b": 2, "135m": 1}


def test_a_target_far_past_what_drafts_could_absorb_scales_at_once():
    assert wanted({"1.7b": busy(9)}) == {"1.7b": 3, "135m": 1}


@pytest.mark.parametrize(
    ("load", "conditions"),
    [
        (busy(6, is_compute_bound=True), {}),
        (busy(6), {"experience": POOR}),
        (busy(6), {"overrides": Overrides(paused=True)}),
        (busy(6), {"policy": Policy.OFF}),
    ],
)
def test_a_target_that_drafts_cannot_help_scales_and_wakes_nothing(load, conditions):
    assert wanted({"1.7b": load}, **conditions) == {"1.7b": 2, "135m": 0}


def test_a_brief_request_wakes_no_drafter():
    assert wanted({"1.7b": Load(1, sustained_requests=0.2)})["135m"] == 0


def test_the_best_drafter_is_woken_and_a_poor_one_is_let_go():
    pools = "135m", "360m"
    assert wanted({"1.7b": busy(2)}, pools=pools) == {"135m": 1, "360m": 0}
    assert wanted({"1.7b": busy(2)}, pools=pools, experience=POOR) == {"135m": 0, "360m": 1}
    assert wanted({"1.7b": busy(2), "135m": IDLE}, experience=POOR)["135m"] == 0


def test_a_tail_that_is_taken_back_gains_a_replica_and_keeps_it():
    loads = {"1.7b": busy(2), "135m-a": Load(3.5)}
    assert wanted(loads)["135m"] == 2
    assert wanted(loads | {"135m-b": Load(lent_share=0.05)})["135m"] == 2


def test_a_target_does_not_wait_for_a_pool_that_is_full():
    assert wanted({"1.7b": busy(6), "135m": Load(3.5)}, most=1)["1.7b"] == 2


def test_a_tail_too_busy_to_ever_lend_is_not_grown_for_drafts():
    snapshot = Snapshot(
        {i: profile(i) for i in ("1.7b", "135m")}, {"1.7b": busy(2), "135m": busy(30)}
    )
    assert demands(snapshot, (), {"135m": Pool(profile("135m"), 20)}) == {"135m": Demand()}


def test_a_drafter_with_no_time_to_share_keeps_its_sibling():
    tails = {"135m-a": Load(lent_share=0.85), "135m-b": Load(lent_share=0.1)}
    assert wanted({"1.7b-a": busy(1), "1.7b-b": busy(1)} | tails)["135m"] == 2


def test_one_target_never_holds_up_more_than_one_drafter():
    tails = {f"135m-{i}": Load(lent_share=0.9) for i in range(3)}
    assert wanted({"1.7b": busy(8)} | tails)["135m"] == 1


def test_a_useless_drafter_does_not_stand_in_the_way_of_a_good_one():
    assert wanted({"1.7b": busy(2), "135m": IDLE}, pools=["360m"], experience=POOR) == {"360m": 1}


def test_a_compute_bound_target_keeps_a_drafter_only_while_it_uses_it():
    target = {"1.7b": busy(4, is_compute_bound=True)}
    assert [wanted(target | {"135m": tail})["135m"] for tail in (IDLE, LENT)] == [0, 1]


def test_a_pool_that_never_grows_is_passed_over_and_later_tried_again():
    patience, snapshot = Patience(), Snapshot({"1.7b": profile("1.7b")}, {"1.7b": busy(2)})
    pools = {name: Pool(profile(name), 1) for name in ("135m", "360m")}

    def woken(now):
        found = patience.limit(demands(snapshot, (), patience.hopeful(pools, now)), now)
        return [name for name, demand in found.items() if demand.least]

    times = 0, GIVE_UP_S, GIVE_UP_S + 1, 2 * GIVE_UP_S
    assert list(map(woken, times)) == [["135m"], ["135m"], ["360m"], ["135m"]]


def test_many_targets_wake_enough_drafters_to_share():
    assert wanted({f"1.7b-{i}": busy(2) for i in range(9)})["135m"] == 3


def test_a_target_stops_waiting_for_a_drafter_that_never_comes():
    patience, waiting = Patience(), {"m": Demand(awaits_drafter=True)}
    times = 0, BORROW_WAIT_S - 1, BORROW_WAIT_S
    assert [patience.limit(waiting, at)["m"].awaits_drafter for at in times] == [True, True, False]
    patience.limit({"m": Demand()}, 500)
    assert patience.limit(waiting, 501) == waiting
