"""The ledger's saving, against the same requests with speculation off, on simulated time."""

from collections import deque

import pytest

from spectre_ray.controller.policy import Policy
from spectre_ray.speculation.ledger import COPYING
from tests.speculation.machines import Machine, Pair, make_requests
from tests.support.memory_fleet import MemoryFleet, make_request, scripted_engine

FLAT = Machine(
    pass_s=0.02, token_s=1e-4, free_tokens=64, draft_step_s=0.001, guessed_free_tokens=96
)
SHARED = Machine(shares_cores=True)


def saved_s(node, source=None):
    accounts = node.status.accounts
    return sum(a.plain_s - a.target_s for name, a in accounts.items() if source in (None, name))


def benchmark_s(pair, requests, concurrency):
    """A new request is sent for each that ends."""
    queue, running = deque(requests), pair.target.engine.generations
    while queue:
        pair.target.submit(queue.popleft())
        pair.fleet.run(lambda: len(running) < concurrency)
    pair.fleet.run()
    return pair.target.now


CASES = {
    "one request": (Machine(), 0.8, 1, 1),
    "a batch": (FLAT, 0.8, 16, 16),
    "a stream": (FLAT, 0.8, 24, 8),
    "shared cores": (SHARED, 0.8, 2, 1),
}


@pytest.mark.parametrize("policy", [Policy.ORDINARY, Policy.HYBRID, Policy.AUTO])
@pytest.mark.parametrize(
    ("machine", "acceptance", "count", "concurrency"), CASES.values(), ids=CASES
)
def test_the_saving_is_the_difference_from_speculation_off(
    machine, acceptance, count, concurrency, policy
):
    on, off = Pair(machine, acceptance, policy), Pair(machine, acceptance, Policy.OFF)
    on_s, off_s = (benchmark_s(p, make_requests(count, 120), concurrency) for p in (on, off))

    assert saved_s(on.target) == pytest.approx(off_s - on_s, rel=0.15)
    assert saved_s(on.target, "drafter") > 0 == saved_s(off.target)
    assert on.drafter.status.lent_s_by_model == pytest.approx({"target": on.drafter.status.lent_s})


def test_the_host_time_between_the_rounds_that_were_spared_is_saved_too():
    on, off = Pair(FLAT, 0.8, Policy.AUTO), Pair(FLAT, 0.8, Policy.OFF)
    on.target._host_s = off.target._host_s = lambda plan: FLAT.pass_s / 4
    on_s, off_s = (each.time(*make_requests(1, 200)) for each in (on, off))
    assert saved_s(on.target) == pytest.approx(off_s - on_s, rel=0.1)


def test_a_drafters_prefill_on_the_same_cores_is_not_taken_for_the_cost_of_plain_decoding():
    on, off = Pair(SHARED, 0.8, Policy.AUTO), Pair(SHARED, 0.8, Policy.OFF)
    on_s, off_s = (benchmark_s(p, make_requests(8, 80, prompt_tokens=200), 4) for p in (on, off))
    assert saved_s(on.target) == pytest.approx(off_s - on_s, rel=0.15)


@pytest.mark.parametrize(
    ("machine", "count", "policy"),
    [
        (Machine(), 1, Policy.ORDINARY),
        (Machine(), 8, Policy.ORDINARY),
        (SHARED, 1, Policy.PARALLEL),
    ],
    ids=["one request", "a compute-bound batch", "shared cores"],
)
def test_a_useless_drafter_shows_as_a_loss(machine, count, policy):
    on, off = Pair(machine, 0.0, policy), Pair(machine, 0.0, Policy.OFF)
    on_s, off_s = (each.time(*make_requests(count, 100)) for each in (on, off))

    assert on_s > off_s
    assert saved_s(on.target, "drafter") == pytest.approx(off_s - on_s, rel=0.15)


def test_each_drafters_model_has_its_own_account_which_outlasts_the_lease():
    fleet = MemoryFleet()
    target = fleet.add("large#1", scripted_engine(), policy=Policy.ORDINARY)
    good, bad = (
        fleet.add(name, scripted_engine(acceptance), 0.01)
        for name, acceptance in [("good#1", 0.9), ("bad#1", 0.0)]
    )
    fleet.pair((target, good), (target, bad))
    target.submit(*make_requests(2, 100))
    fleet.run_to("r0", 60)
    fleet.pair()

    assert saved_s(target, "good") > 0 > saved_s(target, "bad")


@pytest.mark.usefixtures("eager_auto")
def test_what_copying_saves_is_not_put_down_to_a_drafter():
    def run(policy):
        fleet = MemoryFleet()
        target = fleet.add("target", scripted_engine(words=2), policy=policy)
        target.submit(make_request(max_tokens=200))
        fleet.run()
        return target

    on, off = run(Policy.AUTO), run(Policy.OFF)
    assert saved_s(on, COPYING) == pytest.approx(off.now - on.now, rel=0.15)
    assert saved_s(on, COPYING) == saved_s(on) > 0


def test_a_shared_drafter_charges_each_target_for_its_own_work():
    fleet = MemoryFleet()
    busy, quiet = (fleet.add(name, scripted_engine()) for name in ("busy#1", "quiet#1"))
    drafter = fleet.add("drafter", scripted_engine(), 0.01)
    fleet.pair((busy, drafter), (quiet, drafter))
    busy.submit(make_request(0, 200))
    quiet.submit(make_request(1, 20))
    fleet.run()

    charged = drafter.status.lent_s_by_model
    assert sum(charged.values()) == pytest.approx(drafter.status.lent_s)
    assert 0 < 5 * charged["quiet"] < charged["busy"]
