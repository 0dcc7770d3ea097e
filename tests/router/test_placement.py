import pytest

from spectre_ray.channel.messages import PROTOCOL_VERSION
from spectre_ray.controller.policy import Policy
from spectre_ray.router.overrides import Overrides
from spectre_ray.router.placement import place
from spectre_ray.router.reports import Load
from spectre_ray.router.snapshot import Experience, Pair, Snapshot
from spectre_ray.speculation.settings import Borrowing
from tests.router.profiles import on_gpu, profile

PAIR = Pair("1.7b", "135m")


def placed(fleet, loads=None, current=(), **rest):
    """Replicas are ids or profiles, and loads are request counts or `Load`s."""
    profiles = {p.id: p for p in (profile(r) if isinstance(r, str) else r for r in fleet)}
    given = {id_: (loads or {}).get(id_, 0) for id_ in profiles}
    loads = {id_: load if isinstance(load, Load) else Load(load) for id_, load in given.items()}
    return place(Snapshot(profiles, loads, **rest), {Pair(*pair) for pair in current})


def pairs(*args, **kwargs):
    return set(placed(*args, **kwargs).pairings)


def test_the_smaller_model_drafts_for_the_larger_ahead_of_load():
    placement = placed(["135m", "1.7b"])
    assert list(placement.pairings) == [PAIR]
    assert "ahead of load" in placement.pairings[PAIR]


@pytest.mark.parametrize(
    ("target", "drafter", "reason"),
    [
        ({}, {"vocabulary": "other"}, "135m has another vocabulary"),
        ({"parameters": 135}, {"parameters": 360}, "135m is not smaller"),
        ({"weight_bytes": 1}, {"weight_bytes": 1}, "135m is not smaller"),
        ({"drafters": frozenset({"360m"})}, {}, "135m is not in its speculation.drafters"),
        ({"drafters": frozenset()}, {}, "135m is not in its speculation.drafters"),
        ({}, {"targets": frozenset({"360m"})}, "135m does not have it in drafting.targets"),
        ({}, {"targets": frozenset()}, "135m does not have it in drafting.targets"),
        ({}, {"protocol": 99}, f"135m speaks channel version 99, not {PROTOCOL_VERSION}"),
        ({"borrowing": Borrowing(Policy.OFF)}, {}, "its policy is off"),
    ],
)
def test_an_ineligible_pair_is_refused_with_the_reason(target, drafter, reason):
    placement = placed([profile("1.7b", **target), profile("135m", **drafter)], {"1.7b": 4}, [PAIR])
    assert not placement.pairings
    assert reason in placement.unpaired["1.7b"]


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (Overrides(cordoned=frozenset({"135m"})), "135m is cordoned"),
        (Overrides(paused=True), "paused"),
        (Overrides(paused_models=frozenset({"1.7b"})), "paused"),
        (Overrides(policies={"1.7b": Policy.OFF}), "its policy is off"),
    ],
)
def test_an_operator_can_end_a_pairing(overrides, reason):
    placement = placed(["1.7b", "135m"], {"1.7b": 4}, [PAIR], overrides=overrides)
    assert not placement.pairings
    assert reason in placement.unpaired["1.7b"]


def test_a_lone_replica_is_told_so():
    assert "no other replica" in placed(["1.7b"]).unpaired["1.7b"]


def test_allow_lists_choose_over_gain():
    fleet = [
        profile("1.7b", drafters=frozenset({"360m"})),
        profile("360m", targets=frozenset({"1.7b"})),
        "135m",
    ]
    assert pairs(fleet, {"1.7b": 1}) == {("1.7b", "360m")}


def test_a_listed_drafter_need_not_be_smaller():
    assert pairs([profile("135m", drafters=frozenset({"360m"})), "360m"], {"135m": 1}) == {
        ("135m", "360m")
    }


@pytest.mark.parametrize("local", ["135m-a", "135m-b"])
def test_of_equally_good_drafters_the_one_on_the_targets_node_wins(local):
    tails = [profile(i, node="here" if i == local else "there") for i in ("135m-a", "135m-b")]
    assert pairs(["1.7b", *tails], {"1.7b": 1}) == {("1.7b", local)}


def test_gain_counts_before_the_node():
    assert pairs(["1.7b", "360m", profile("135m", node="there")], {"1.7b": 1}) == {PAIR}


def test_a_working_drafter_is_not_swapped_for_an_equal_one_nearer_by():
    fleet = ["1.7b", profile("135m", node="there"), "135m-near"]
    assert pairs(fleet, {"1.7b": 1}, [PAIR]) == {PAIR}


@pytest.mark.parametrize(("length", "chosen"), [(3.4, "135m"), (1.8, "135m"), (1.2, "360m")])
def test_measurements_move_a_target_only_to_a_clearly_better_drafter(length, chosen):
    experience = {PAIR: Experience(length, 0.08), Pair("1.7b", "360m"): Experience(3.6, 0.21)}
    placement = placed(["1.7b", "360m", "135m"], {"1.7b": 1}, [PAIR], experience=experience)
    assert list(placement.pairings) == [("1.7b", chosen)]
    assert "measured" in placement.pairings[Pair("1.7b", chosen)]


@pytest.mark.parametrize(("busier", "other"), [("1.7b", "360m"), ("360m", "1.7b")])
def test_the_most_saturated_target_wins_a_scarce_drafter(busier, other):
    placement = placed(["1.7b", "360m", profile("135m", max_targets=1)], {busier: 9, other: 5})
    assert list(placement.pairings) == [(busier, "135m")]
    assert "lent to a target with more need" in placement.unpaired[other]


@pytest.mark.parametrize(("rival", "winner"), [(5, "1.7b-a"), (7, "1.7b-b")])
def test_a_rival_must_be_clearly_busier_to_take_a_drafter(rival, winner):
    fleet = ["1.7b-a", "1.7b-b", profile("135m", max_targets=1)]
    assert pairs(fleet, {"1.7b-a": 4, "1.7b-b": rival}, [("1.7b-a", "135m")]) == {(winner, "135m")}


def test_the_busiest_targets_share_a_drafter_up_to_its_limit():
    loads = {"1.7b-a": 1, "1.7b-b": 3, "1.7b-c": 2}
    placement = placed([*loads, profile("135m", max_targets=2)], loads)
    assert set(placement.pairings) == {("1.7b-b", "135m"), ("1.7b-c", "135m")}
    assert "shared" in placement.pairings[Pair("1.7b-c", "135m")]


def test_a_share_in_a_drafter_is_not_lost_to_a_slightly_busier_rival():
    loads = {"1.7b-a": 30, "1.7b-b": 2, "1.7b-c": 2.5}
    fleet = [*loads, profile("135m-a", max_targets=1), profile("135m-b", max_targets=2)]
    current = {("1.7b-a", "135m-a"), ("1.7b-a", "135m-b"), ("1.7b-b", "135m-b")}
    assert pairs(fleet, loads, current) == current


def test_a_drafter_with_no_time_left_keeps_its_targets_and_takes_no_more():
    loads = {"1.7b-a": 1, "1.7b-b": 1, "1.7b-c": 1, "135m": Load(lent_share=0.95)}
    current = {("1.7b-a", "135m"), ("1.7b-b", "135m")}
    assert pairs(loads, loads, current) == current


@pytest.mark.parametrize(("requests", "drafters"), [(0, 1), (1, 1), (2, 2), (8, 3)])
def test_a_target_spreads_over_as_many_drafters_as_it_has_work_for(requests, drafters):
    assert len(pairs(["1.7b", "135m-a", "135m-b", "135m-c"], {"1.7b": requests})) == drafters


@pytest.mark.parametrize("requests", [0.2, 1.2, 2.2, 3.2, 5.2])
def test_a_drafter_gained_in_a_ripple_of_load_is_kept_through_its_trough(requests):
    fleet = ["1.7b", *(f"135m-{i}" for i in range(8))]
    crest = pairs(fleet, {"1.7b": requests * 1.15})
    assert pairs(fleet, {"1.7b": requests * 0.85}, crest) == crest


@pytest.mark.parametrize(
    "loads",
    [
        {"1.7b-a": 4, "1.7b-b": 4, "360m": 0, "135m": 0},
        {"1.7b-a": 9, "1.7b-b": 3.6, "135m-a": 0, "135m-b": 0},
        {"1.7b-a": 15, "360m-a": 13, "1.7b-b": 2, "360m-b": 0, "135m": 0},
    ],
    ids=["unequal drafters", "a second drafter", "a shared drafter"],
)
def test_two_targets_whose_loads_seesaw_do_not_trade_drafters(loads):
    first, second, *_ = loads
    history = [set()]
    for one, other in [(1.15, 0.85), (0.85, 1.15)] * 4:
        tilted = loads | {first: loads[first] * one, second: loads[second] * other}
        history.append(pairs(loads, tilted, history[-1]))
    assert history[-1] == history[-2]


def test_a_far_busier_target_trades_up_to_the_better_drafter():
    loads = {"1.7b-a": 1, "1.7b-b": 4, "360m": 0, "135m": 0}
    current = [("1.7b-a", "135m"), ("1.7b-b", "360m")]
    assert ("1.7b-b", "135m") in pairs(loads, loads, current)


def test_a_much_slower_drafter_does_not_join_a_fast_one():
    assert pairs(["1.7b", "360m", "135m"], {"1.7b": 8}) == {PAIR}


def test_a_drafter_over_its_max_own_requests_is_lent_again_only_when_well_below_it():
    fleet, current, lent = ["1.7b", profile("135m", max_own_requests=3)], set(), []
    for own in (0, 2.9, 3.1, 2.9, 1.6, 1.4):
        current = pairs(fleet, {"1.7b": 4, "135m": own}, current)
        lent.append(bool(current))
    assert lent == [True, True, False, False, False, True]


def test_by_default_a_busy_tail_is_lent_through_a_burst_and_until_its_users_would_queue():
    fleet, current, lent = [on_gpu("1.7b"), on_gpu("135m")], set(), []
    for now, sustained in [(20, 20), (90, 30), (50, 45), (35, 35), (25, 25)]:
        tail = Load(now, sustained_requests=sustained, batch_capacity=40)
        current = pairs(fleet, {"1.7b": 32, "135m": tail}, current)
        lent.append(bool(current))
    assert lent == [True, True, False, False, True]


@pytest.mark.parametrize(("crowded", "quiet"), [("135m-a", "135m-b"), ("135m-b", "135m-a")])
def test_of_two_like_tails_the_one_with_fewer_users_is_lent(crowded, quiet):
    loads = {"1.7b": 1, crowded: Load(5, sustained_requests=5)}
    assert pairs(["1.7b", crowded, quiet], loads) == {("1.7b", quiet)}


@pytest.mark.parametrize(("requests", "drafters"), [(8, 1), (20, 2), (32, 3)])
def test_on_a_gpu_a_target_takes_another_tail_for_each_dozen_rows(requests, drafters):
    fleet = [on_gpu("1.7b"), *(on_gpu(f"135m-{i}") for i in range(8))]
    assert len(pairs(fleet, {"1.7b": requests})) == drafters


def test_a_target_shares_a_good_drafter_sooner_than_take_a_large_one_for_itself():
    fleet = ["1.7b-a", "1.7b-b", "135m", profile("360m", weight_bytes=2_000_000_000)]
    assert pairs(fleet, {"1.7b-a": 1, "1.7b-b": 1}) == {("1.7b-a", "135m"), ("1.7b-b", "135m")}


def test_a_draining_replica_borrows_but_does_not_lend():
    assert pairs(["1.7b", "135m"], {"1.7b": 1}, [PAIR], draining={"1.7b"}) == {PAIR}
    placement = placed(["1.7b", "135m"], {"1.7b": 1}, [PAIR], draining={"135m"})
    assert "135m is draining" in placement.unpaired["1.7b"]


@pytest.mark.parametrize(("size", "count"), [(152_064, 1), (None, 1), (128_256, 0)])
def test_emulated_shapes_pair_only_if_their_vocabularies_could_be_one(size, count):
    fleet = [profile("1.7b", vocab_size=151_936), profile("135m", vocab_size=size)]
    assert len(pairs(fleet)) == count


@pytest.mark.parametrize(
    ("load", "reason"),
    [(Load(gpu_utilization=0.9), "busy GPU"), (Load(gpu_memory=0.99), "full GPU")],
)
def test_gpu_figures_stop_a_loan_from_starting_but_never_end_one(load, reason):
    assert reason in placed(["1.7b", "135m"], {"135m": load}).unpaired["1.7b"]
    assert pairs(["1.7b", "135m"], {"135m": load}, [PAIR]) == {PAIR}


def test_a_gpu_that_only_a_tails_own_light_user_keeps_busy_is_lent():
    load = Load(1, gpu_utilization=0.9, busy_share=0.95)

    assert pairs(["1.7b", "135m"], {"135m": load}) == {PAIR}


@pytest.mark.parametrize("hot", ["1.7b-a", "1.7b-b"])
def test_of_two_equal_queues_the_one_on_the_busier_gpu_wins(hot):
    loads = {"1.7b-a": 4, "1.7b-b": 4} | {hot: Load(4, gpu_utilization=0.9)}
    assert pairs([*loads, profile("135m", max_targets=1)], loads) == {(hot, "135m")}


def test_a_failing_drafter_is_replaced_even_by_a_slower_one():
    assert pairs(["1.7b", "360m", "135m"], {"1.7b": 8}, [PAIR], failing={PAIR: "late"}) == {
        ("1.7b", "360m")
    }


def test_a_failing_drafter_with_no_replacement_stays_to_be_probed():
    assert pairs(["1.7b", "135m"], {"1.7b": 1}, [PAIR], failing={PAIR: "late"}) == {PAIR}


def test_emulated_and_real_replicas_of_one_size_pair_only_with_their_own_kind():
    emulated = [profile(id_, is_emulated=True) for id_ in ("1.7b-a", "135m-b")]
    assert pairs([*emulated, "1.7b-b", "135m-a"]) == {("1.7b-a", "135m-b"), ("1.7b-b", "135m-a")}


@pytest.mark.parametrize("is_emulated", [False, True])
def test_an_emulated_replica_is_a_device_of_its_own(is_emulated):
    one, other = (profile(id_, core_share=1, is_emulated=is_emulated) for id_ in PAIR)
    assert one.takes_turns_with(other) is not is_emulated
