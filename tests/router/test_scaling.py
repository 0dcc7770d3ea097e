import pytest

from spectre_ray.controller.policy import Policy
from spectre_ray.router.overrides import Overrides
from spectre_ray.router.placement import place
from spectre_ray.router.reports import LatencyTarget, Load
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
from tests.router.profiles import on_gpu, profile

IDLE, LENT = Load(), Load(lent_share=0.3)
POOR = {Pair("1.7b", "135m"): Experience(1.1, 0.08)}


def busy(requests, **fields):
    return Load(requests, sustained_requests=requests, **fields)


def wanted(loads, most=4, pools=("1.7b", "135m"), policy=Policy.AUTO, **snapshot):
    """Each pool's count, at four requests a replica, after the real placement."""
    profiles = {id_: profile(id_, borrowing=Borrowing(policy), max_own_requests=3) for id_ in loads}
    snapshot = Snapshot(profiles, loads, **snapshot)
    pools = {name: Pool(profile(name, borrowing=Borrowing(policy)), most) for name in pools}
    counts = {}
    for name, demand in demands(snapshot, place(snapshot, ()).pairings, pools).items():
        own = [load.requests for id_, load in loads.items() if id_.startswith(name)]
        counts[name] = wanted_replicas(sum(own), len(own), 4, demand)
    return counts


@pytest.mark.parametrize(("requests", "count"), [(0, 0), (0.01, 1), (4, 1), (4.5, 2), (17, 5)])
def test_without_lending_it_follows_the_requests(requests, count):
    assert wanted_replicas(requests, 1, 4, Demand()) == count


@pytest.mark.parametrize(("count", "after"), [(1, 2), (2, 2), (3, 3), (9, 3)])
def test_a_latency_target_grows_to_its_need_and_shrinks_with_a_margin(count, after):
    assert wanted_replicas(50, count, 4, Demand(needed=1.9)) == after


def test_a_lent_tail_stays_up_and_a_spare_one_sleeps():
    assert wanted({"1.7b": busy(2), "135m": LENT})["135m"] == 1
    assert wanted({"1.7b": IDLE, "135m": IDLE})["135m"] == 0


@pytest.mark.parametrize(("idle_s", "least"), [(10, 0), (280, 1), (None, 1)])
def test_a_tail_is_held_awake_only_once_its_last_request_no_longer_does_that(idle_s, least):
    loads = {"1.7b": busy(2), "135m": Load(lent_share=0.3, idle_s=idle_s)}
    snapshot = Snapshot({id_: profile(id_) for id_ in loads}, loads)
    pools = {"135m": Pool(profile("135m"), 1, down_delay_s=300)}
    assert demands(snapshot, place(snapshot, ()).pairings, pools)["135m"].least == least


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


# On GPUs, where a drafter has a price.

TARGET = LatencyTarget(per_token_s=0.05)


def head(requests, speed_up=1.0, work_share=0.2, of_prefill=1.0):
    pace = {"lone_token_s": 0.025 / speed_up, "speed_up": speed_up, "spread": 1.2}
    prefill = {"prefill_share": work_share * of_prefill, "prompts_per_s": 2}
    return busy(requests, work_share=work_share, **prefill, **pace)


def priced(loads, tail=("H100", 0), target=None, **snapshot):
    """The demands on a head and on a tail of that kind of GPU and least count."""
    kinds = {"1.7b": {"latency_target": target}, "135m": {"kind": tail[0]}}
    profiles = {id_: on_gpu(id_, **kinds[id_.partition("-")[0]]) for id_ in loads}
    snapshot = Snapshot(profiles, loads, **snapshot)
    pools = {
        name: Pool(on_gpu(name, **keys), 16, tail[1] * (name == "135m"))
        for name, keys in kinds.items()
    }
    return demands(snapshot, place(snapshot, ()).pairings, pools)


@pytest.mark.parametrize(("heads", "requests", "woken"), [(1, 8, 0), (1, 40, 0), (4, 32, 1)])
def test_a_drafter_is_woken_only_if_the_gpus_that_it_saves_cost_more(heads, requests, woken):
    assert priced({f"1.7b-{i}": head(requests) for i in range(heads)})["135m"].least == woken


@pytest.mark.parametrize(("prices", "woken"), [({}, 0), ({"h100": 3, "L4": 0.4}, 1)])
def test_each_kind_of_gpu_has_its_price(prices, woken):
    assert priced({"1.7b": head(40)}, ("L4", 0), gpu_prices=prices)["135m"].least == woken


@pytest.mark.parametrize(("requests", "kept"), [(2, 0), (30, 1)])
def test_a_drafter_is_let_go_when_it_no_longer_pays(requests, kept):
    loads = {f"1.7b-{i}": head(requests, 2.0) for i in range(2)} | {"135m": LENT}
    assert priced(loads)["135m"].least == kept


def test_no_drafter_is_bought_for_a_target_that_cannot_shed_a_replica():
    profiles = {id_: on_gpu(id_) for id_ in ("1.7b-a", "1.7b-b", "1.7b-c", "1.7b-d")}
    snapshot = Snapshot(profiles, dict.fromkeys(profiles, head(32)))
    assert demands(snapshot, (), {"135m": Pool(on_gpu("135m"), 4)})["135m"].least == 0


def test_a_tail_that_is_awake_anyway_spares_waking_another():
    profiles = {id_: on_gpu(id_) for id_ in ("1.7b-a", "1.7b-b", "1.7b-c", "360m")}
    loads = dict.fromkeys(profiles, head(32)) | {"360m": busy(1)}
    snapshot = Snapshot(profiles, loads)
    pools = {name: Pool(on_gpu(name), 4) for name in ("1.7b", "135m")}
    assert demands(snapshot, place(snapshot, ()).pairings, pools)["135m"].least == 0


@pytest.mark.parametrize(("price", "count"), [(1, 1), (0.05, 2)])
def test_a_saturated_drafter_is_multiplied_only_if_that_pays_too(price, count):
    loads = {f"1.7b-{i}": head(24, 2.0) for i in range(4)} | {"135m": Load(lent_share=1)}
    assert priced(loads, ("L4", 0), gpu_prices={"L4": price})["135m"].least == count


def test_a_draining_drafter_is_replaced():
    loads = {f"1.7b-{i}": head(32, 2.0) for i in range(4)} | {"135m": LENT}
    assert priced(loads)["135m"].wanted_by is None
    assert priced(loads, draining={"135m"})["135m"].wanted_by == "1.7b"


@pytest.mark.parametrize(("speed_up", "needed"), [(1, 1.6 / 0.4), (2, 1.6 / 0.7)])
def test_under_a_latency_target_faster_decoding_becomes_fewer_replicas(speed_up, needed):
    loads = {f"1.7b-{i}": head(10, speed_up, work_share=0.4) for i in range(4)}
    assert priced(loads, target=TARGET)["1.7b"].needed == pytest.approx(needed)


def test_a_latency_target_also_leaves_room_for_first_tokens_and_for_a_queue():
    def needed(load, **times):
        target = LatencyTarget(per_token_s=10, **times)
        return priced({"1.7b": load}, target=target)["1.7b"].needed

    assert (
        needed(head(10, work_share=0.6)) < 1.1 < needed(head(10, work_share=0.6), first_token_s=1)
    )
    assert needed(head(10, work_share=0.6, of_prefill=0.1), first_token_s=1) < 1  # long answers
    assert needed(head(400)) > 3


@pytest.mark.parametrize(
    ("chosen", "requests", "count"), [(5, 1, 5), (None, 100, 3), (0, 0, 0), (0, 1, 1)]
)
def test_ones_own_policy_sets_the_count_and_without_an_answer_it_stays(chosen, requests, count):
    assert wanted_replicas(requests, 3, 4, Demand(least=9, chosen=chosen), "mine:policy") == count
