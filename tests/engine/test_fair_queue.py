"""Tenants share a replica's slots, and a request's priority orders it within its tenant."""

from collections import Counter
from itertools import count

import pytest

from spectre_ray.engine.fair_queue import OLDEST_EVERY
from spectre_ray.engine.request import Tenant
from tests.engine.driving import advance, answers
from tests.support.memory_fleet import make_request, scripted_engine

A, B = Tenant("a"), Tenant("b")
HIGH, LOW = Tenant("high", 16), Tenant("low", 1)


def running(engine):
    return Counter(each.request.tenant for each in engine.scheduler.running.values())


def started(engine, requests):
    return list(answers(engine, *requests))


def flood(engine, tokens, passes):
    """Keeps ten requests of each tenant waiting. Yields each pass's rows."""
    numbers = count()
    for _ in range(passes):
        waiting = Counter(each.request.tenant for each in engine.scheduler.waiting)
        for tenant, length in tokens.items():
            for _ in range(10 - waiting[tenant]):
                engine.add(make_request(next(numbers), length, tenant=tenant))
        engine.admit()
        yield running(engine)
        advance(engine)


@pytest.mark.parametrize("slots", [1, 4])
@pytest.mark.parametrize(("flooder", "other"), [(A, B), (HIGH, LOW)])
def test_a_tenant_behind_a_flood_gets_the_next_free_slot(slots, flooder, other):
    engine = scripted_engine(max_running_requests=slots)
    for number in range(40):
        engine.add(make_request(number, 5 + number, tenant=flooder, priority=-100))
    advance(engine)
    order = started(engine, [make_request(99, 5, tenant=other)])
    assert order.index("r99") == slots


def test_slots_are_shared_equally_however_long_the_requests_are():
    engine = scripted_engine(max_running_requests=4)
    assert all(held == {A: 2, B: 2} for held in flood(engine, {A: 40, B: 3}, 100))


def test_slots_are_shared_by_weight():
    engine = scripted_engine(max_running_requests=10)
    *_, last = flood(engine, {HIGH: 7, A: 5}, 50)
    assert last == {HIGH: 8, A: 2}


def test_a_single_slot_goes_round_by_weight():
    engine = scripted_engine(max_running_requests=1)
    assert sum(flood(engine, {HIGH: 1, LOW: 1}, 170), Counter()) == {HIGH: 160, LOW: 10}


def test_a_tenant_gains_nothing_by_sending_one_request_at_a_time():
    engine, order = scripted_engine(max_running_requests=1), []
    for number in range(20):
        engine.add(make_request(number, 1, tenant=A))
    for number in range(20, 40):
        if all(each.request.tenant != B for each in engine.scheduler.waiting):
            engine.add(make_request(number, 1, tenant=B))
        engine.admit()
        order += running(engine)
        advance(engine)
    assert Counter(order) == {A: 10, B: 10}


def test_a_tenant_saves_up_no_turns_while_it_is_away():
    engine = scripted_engine(max_running_requests=1)
    assert sum(flood(engine, {A: 1}, 30), Counter()) == {A: 30}
    for number in range(100, 120):
        engine.add(make_request(number, 1, tenant=B))
    assert sum(flood(engine, {}, 10), Counter()) == {A: 5, B: 5}


def test_a_preempted_request_starts_again_before_those_that_never_started():
    engine = scripted_engine(kv_blocks=5, max_model_len=128, max_running_requests=3)
    for number in range(4):
        engine.add(make_request(number, 40))
    while len(engine.scheduler.waiting) != 2:
        advance(engine)
    assert engine.scheduler.waiting.first([]).request.id == "r2"


def test_a_lower_priority_starts_first_and_equal_ones_in_order_of_arrival():
    requests = [make_request(n, 2, priority=each) for n, each in enumerate([3, 0, -2, 0, 3])]
    order = started(scripted_engine(max_running_requests=1), requests)
    assert order == ["r2", "r1", "r3", "r0", "r4"]


def test_the_oldest_request_starts_whatever_its_priority():
    requests = [make_request(n, 1, priority=0 if n else 9) for n in range(30)]
    order = started(scripted_engine(max_running_requests=1), requests)
    assert order.index("r0") == OLDEST_EVERY - 1


@pytest.mark.parametrize(
    ("fields", "victim"),
    [
        ([{}, {}, {}], "r2"),
        ([{}, {"priority": 1}, {}], "r1"),
        ([{"priority": 1}, {}, {}], "r2"),  # the oldest is spared, so that some request ends
        ([{"tenant": A}, {"tenant": A}, {"tenant": B, "priority": 1}], "r1"),
        ([{"tenant": HIGH}, {"tenant": HIGH}, {"tenant": LOW}], "r1"),
    ],
)
def test_a_full_pool_preempts_whoever_runs_most_and_the_answer_says_so(fields, victim):
    engine = scripted_engine(kv_blocks=5, max_model_len=128)
    for number, each in enumerate(fields):
        engine.add(make_request(number, 40, **each))
        engine.admit()
    counts = {id_: answer.service.preemptions for id_, answer in answers(engine).items()}
    assert counts == {"r0": 0, "r1": 0, "r2": 0} | {victim: 1}


def test_the_first_output_says_how_long_its_request_waited_for_a_slot(monkeypatch):
    engine, passes = scripted_engine(max_running_requests=1), []
    monkeypatch.setattr("spectre_ray.engine.generation.monotonic", lambda: len(passes))
    done = answers(engine, make_request(0, 7), make_request(1, 7), watch=passes.append)
    assert [done[id_].service.queue_s for id_ in ("r0", "r1")] == [0, 7]
