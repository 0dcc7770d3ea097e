"""A lent replica drafts first, yet stays a good service to its own users."""

import numpy as np
import pytest
from msgspec.structs import replace

from spectre_ray.channel.messages import GRADES, Cutoff, Lost, Open, Reply
from spectre_ray.controller.policy import Policy
from spectre_ray.emulation.costs import typed
from spectre_ray.engine.request import Sampling
from spectre_ray.engine.slots import blocks_for
from spectre_ray.speculation.compression import compress
from spectre_ray.speculation.settings import Borrowing, Compression, Lending
from spectre_ray.tools.sim.network import Network, Node
from spectre_ray.worker.commands import Cancel
from tests.channel.frames import ask, opening
from tests.support.memory_fleet import (
    MemoryFleet,
    make_engine,
    make_request,
    paired,
    plain,
    scripted_engine,
)


def lent(lending=None, is_async=False, **limits):
    engines = scripted_engine(), scripted_engine(1.0, **limits)
    return paired(*engines, lending=lending, is_async=is_async)


def open_session(fleet, tokens, count=0):
    """Speaks for the target: opens a session and asks for `count` drafts."""
    port, [lease_id] = fleet.nodes["target"].target_port, fleet.leases
    port.send(lease_id, opening(1, tokens))
    port.send(lease_id, ask([1], len(tokens), count))


def kinds(plan):
    return {"lent" if row.lease else "own" for row in plan}


@pytest.mark.parametrize("k", [3, 10])
def test_draft_work_goes_first_but_own_prefill_gets_a_step_after_every_k(k):
    fleet, _, drafter = lent(Lending(fairness_steps=k), max_batch_tokens=8)
    drafter.submit(make_request(prompt_tokens=100))
    open_session(fleet, [9], count=32)
    fleet.run(lambda: len(drafter.plans) == 3 * (k + 1))
    assert [kinds(plan) for plan in drafter.plans] == ([{"lent"}] * k + [{"own"}]) * 3


def test_own_decodes_ride_in_draft_steps():
    fleet, _, drafter = lent()
    drafter.submit(make_request())
    fleet.run_to("r0", 1)
    open_session(fleet, [9], count=20)
    fleet.run()
    assert [kinds(plan) for plan in drafter.plans].count({"own", "lent"}) == 20
    assert len(drafter.plans) == 60


def test_own_decodes_ride_in_chained_steps_which_max_step_s_keeps_short():
    fleet, _, drafter = lent(Lending(max_step_s=0.055), is_async=True)
    request = make_request()
    drafter.submit(request)
    fleet.run_to("r0", 1)
    open_session(fleet, [9], count=20)
    fleet.run()

    shared = [[row.steps for row in plan] for plan in drafter.plans if "lent" in kinds(plan)]
    assert [sum(steps) for steps in zip(*shared, strict=True)] == [20, 20]
    assert max(shared) == [5, 5]
    assert fleet.longest_gap_s("r0") <= 0.055
    assert fleet.answer("r0").tokens == plain(scripted_engine(), request).tokens


def test_lending_changes_no_own_answer(tiny, expected):
    fleet, target, drafter = paired(make_engine(tiny), make_engine(tiny))
    requests = [make_request(n, 80, 30, sampling=Sampling(n % 2, seed=n)) for n in range(6)]
    target.submit(*requests[:3])
    drafter.submit(*requests[3:])
    fleet.run()

    assert [fleet.answer(r.id).tokens for r in requests] == [expected(r).tokens for r in requests]
    assert any(kinds(plan) == {"own", "lent"} for plan in drafter.plans)
    assert target.status.totals.accepted > 0


@pytest.mark.parametrize("max_step_s", [0.03, 0.06])
def test_max_step_s_bounds_own_users_gaps_while_a_long_session_prefills(max_step_s):
    fleet, _, drafter = lent(Lending(max_step_s=max_step_s))
    drafter.step_s, drafter.token_s = 0.005, 0.002
    drafter.submit(make_request())
    fleet.run_to("r0", 1)
    open_session(fleet, make_request(1, prompt_tokens=240).prompt)
    fleet.run()
    assert 0.7 * max_step_s < fleet.longest_gap_s("r0") <= max_step_s


def crowd(lending, own_tokens=900, prompt_tokens=10, context_us=0):
    """Sixteen rows borrow a drafter that has one user, and whose step grows with its rows."""
    network, limits = Network(), {"max_model_len": 8192, "kv_blocks": 2048, "free_tokens": 192}

    def node(name, pass_ms, **costs):
        engine = scripted_engine(0.9, max_batch_tokens=2048, **limits)
        seconds = typed(pass_ms, on_gpu=True, **costs).seconds
        return Node(
            network, name, engine, seconds, Borrowing(Policy.PARALLEL), lending, is_async=True
        )

    per_row = {1: 4, 2048: 8} if context_us else {1: 4, 2: 4, 18: 20, 2048: 40}
    target = node("target", {1: 100, 2048: 100})
    drafter = node("drafter", per_row, context_us=context_us)
    network.pair((target, drafter))
    target.submit(*(make_request(n, 4000) for n in range(1, 17)))
    drafter.submit(make_request(0, own_tokens, prompt_tokens))
    while drafter.engine.generations:
        network.advance()
    return network, target, drafter


@pytest.mark.parametrize(("own_token_s", "is_cut"), [(None, False), (0.007, True)])
def test_a_drafter_lends_only_the_rows_that_its_own_users_can_bear(own_token_s, is_cut):
    network, target, drafter = crowd(Lending(own_token_s=own_token_s), own_tokens=2500)
    tokens = [len(each.tokens) for each in network.outputs["r0"]]
    late = np.searchsorted(np.cumsum(tokens), 1500)
    times = network.output_times["r0"]
    token_s = (times[-1] - times[late]) / sum(tokens[late + 1 :])
    sessions = len(drafter.worker.drafter.sessions)
    assert (token_s <= 0.0077, sessions < 16) == (is_cut, is_cut)
    assert sessions >= 2
    assert not target.worker.status(None).borrowed[0].tally.breaker_trips


def test_old_strain_does_not_limit_a_later_lease():
    *_, drafter = crowd(Lending(own_token_s=0.007))
    allowance = drafter.worker.drafter.allowance
    assert allowance.sessions < 16
    allowance.review(0, elapsed_s=3600)
    assert allowance.sessions > 100


def test_a_long_own_request_does_not_slow_every_draft_step():
    _, target, _ = crowd(Lending(), own_tokens=300, prompt_tokens=6000, context_us=0.5)
    (borrowed,) = target.worker.status(None).borrowed
    assert borrowed.draft_step_s < 0.004 + 0.0005 + 0.003 / 2  # its own rows, and half of that one


def test_an_idle_session_expires_and_its_target_is_told():
    fleet, _, drafter = lent(Lending(session_idle_s=2))
    open_session(fleet, [9] * 40)
    fleet.idle(1.5)
    assert (drafter.status.draft_sessions, drafter.status.kv_blocks_used) == (1, blocks_for(40))
    fleet.idle(1)
    assert (drafter.status.draft_sessions, drafter.status.kv_blocks_used) == (0, 0)
    assert [message.sessions.tolist() for message in fleet.messages(Lost)] == [[1]]


def test_a_session_is_evicted_before_an_own_user_waits_and_is_reopened_later(tiny, expected):
    fleet, target, drafter = paired(make_engine(tiny), make_engine(tiny, kv_blocks=blocks_for(256)))
    request = make_request(prompt_tokens=100, max_tokens=120)
    target.submit(request)
    fleet.run_to("r0", 10)
    drafter.submit(make_request(1, prompt_tokens=200, max_tokens=5))
    drafter.worker.turn()
    assert (drafter.status.running, drafter.status.waiting) == (1, 0)
    assert drafter.status.draft_sessions == 0

    fleet.run(lambda: len(fleet.messages(Open)) == 2)
    accepted = target.status.totals.accepted
    fleet.run()
    assert target.status.totals.accepted > accepted
    assert fleet.answer("r0").tokens == expected(request).tokens


@pytest.mark.parametrize(
    ("first", "second", "salt", "reused"),
    [
        ("target", "target", b"key", 64),
        ("target", "target", b"other", 0),
        ("target", "drafter", b"key", 0),
        ("drafter", "target", b"key", 0),
    ],
)
def test_a_draft_prompt_is_reused_only_by_targets_with_the_same_salt(first, second, salt, reused):
    fleet, _, drafter = lent()
    request = make_request(prompt_tokens=70, max_tokens=10, cache_salt=b"key")
    fleet.nodes[first].submit(request)
    fleet.idle(2)
    drafter.plans.clear()
    fleet.nodes[second].submit(replace(request, id="again", cache_salt=salt))
    fleet.run()
    assert drafter.plans[0][0].start == reused


@pytest.mark.parametrize(
    ("length", "window", "kept"),
    [(300, 8192, 300), (2000, 8192, 512), (8000, 8192, 800), (8000, 400, 300)],
)
def test_compression_keeps_both_ends_between_a_floor_and_the_window(length, window, kept):
    tokens = list(range(length))
    assert compress(np.array(tokens), window).tolist() == tokens[: kept // 2] + tokens[-kept // 2 :]


def test_a_request_too_long_for_one_drafter_goes_to_another():
    fleet = MemoryFleet()
    target = fleet.add("target", scripted_engine(), compression=Compression.OFF)
    drafters = [fleet.add(f"d{n}", scripted_engine(max_model_len=n), 0.01) for n in (128, 256)]
    fleet.pair(*((target, drafter) for drafter in drafters))
    target.submit(make_request(prompt_tokens=200, max_tokens=20))
    fleet.run()
    assert fleet.answer("r0").usage.accepted > 0


@pytest.mark.parametrize(
    ("mode", "draft_step_s", "window", "opened"),
    [
        (Compression.AUTO, 0.01, 256, [200]),
        (Compression.AUTO, 0.03, 256, [192]),
        (Compression.AUTO, 0.01, 128, [96]),
        (Compression.ON, 0.01, 256, [192]),
        (Compression.OFF, 0.03, 256, [200]),
        (Compression.OFF, 0.01, 128, []),
    ],
)
def test_auto_compresses_only_for_a_slow_drafter_or_a_short_window(
    mode, draft_step_s, window, opened
):
    engines = scripted_engine(), scripted_engine(max_model_len=window)
    fleet, target, _ = paired(*engines, draft_step_s=draft_step_s, compression=mode)
    target.submit(make_request(1, 20))  # to measure T_T and T_D
    fleet.run()
    request = make_request(prompt_tokens=200, max_tokens=20)
    target.submit(request)
    fleet.run()

    assert [len(message.tokens) for message in fleet.messages(Open)[1:]] == opened
    assert (fleet.answer("r0").usage.drafted > 0) == bool(opened)
    assert fleet.answer("r0").tokens == plain(scripted_engine(), request).tokens


def test_a_short_window_reopens_when_full_and_keeps_the_targets_noise(tiny, expected):
    fleet, target, _ = paired(make_engine(tiny), make_engine(tiny, max_model_len=64))
    # So hot that the noise alone picks: drafts hold only if drawn at the target's positions.
    request = make_request(max_tokens=200, sampling=Sampling(100, seed=3))
    target.submit(request)
    fleet.run()

    answer = fleet.answer("r0")
    assert answer.tokens == expected(request).tokens
    assert answer.usage.accepted > 120
    assert len(fleet.messages(Open)) > 3
    assert not fleet.messages(Lost)


def test_a_drafter_whose_last_lease_ends_in_mid_draft_goes_idle():
    fleet, _, drafter = lent()
    open_session(fleet, [9], count=20)
    fleet.run(lambda: len(drafter.plans) == 3)
    fleet.pair()
    assert not drafter.worker.has_work


def test_a_lease_that_is_lost_and_regained_never_meets_its_old_sessions():
    fleet, target, _ = lent()
    target.submit(make_request(0, cache_salt=b"one key"))
    fleet.run_to("r0", 10)
    fleet.faults.loss = 1  # so that the drafter keeps the session
    target.worker.obey(Cancel("r0"))
    target.worker.target.set_leases([])
    target.worker.target.set_leases(list(fleet.leases.values()))
    fleet.faults.loss = 0
    target.submit(make_request(1, cache_salt=b"another"))
    fleet.run()

    usage = fleet.answer("r1").usage
    assert usage.accepted == usage.drafted > 0


def test_contexts_that_the_drafter_has_no_room_for_are_compressed():
    engines = [scripted_engine(1.0, max_model_len=4096, kv_blocks=n) for n in (400, 130)]
    fleet, target, _ = paired(*engines)
    target.submit(*(make_request(n, 200, prompt_tokens=3000) for n in range(2)))
    fleet.run()

    assert [len(message.tokens) for message in fleet.messages(Open)] == [3000, 3000, 512]
    assert fleet.answer("r1").usage.accepted > 100


def test_under_rejection_sampling_a_rows_draft_is_as_long_beside_any_other():
    cutoff = Cutoff(1, np.linspace(0.3, 0.99, GRADES), np.full(GRADES, 1 / GRADES), 0.0, 0.6)

    def lengths(other):
        fleet, target, _ = paired(scripted_engine(), scripted_engine())
        port, [lease_id] = target.target_port, fleet.leases
        for row, fingerprint in enumerate([*range(3), other]):
            sampling = Sampling(1.0, fingerprint=fingerprint)
            port.send(lease_id, replace(opening(row, [9]), sampling=sampling, propose=True))
        port.send(lease_id, replace(ask(list(range(4)), 1, 12), graded=True, cutoff=cutoff))
        fleet.run(lambda: fleet.messages(Reply))
        return tuple(fleet.messages(Reply)[0].counts.tolist())

    drafts = {lengths(other) for other in range(3, 15)}
    assert len(drafts) > 1
    assert len({each[:3] for each in drafts}) == 1


def beside_users(lending, users):
    """The target's seconds for its answers, and the longest that an own user waited for a token."""
    network = Network(latency_s=0.0002)

    def node(name, pass_ms):
        engine = scripted_engine(0.8, max_model_len=8192, kv_blocks=2048, max_batch_tokens=2048)
        seconds = typed({1: pass_ms, 2048: pass_ms}, on_gpu=True).seconds
        return Node(
            network, name, engine, seconds, Borrowing(Policy.ORDINARY), lending, is_async=True
        )

    target, drafter = node("target", 20.5), node("drafter", 2)
    network.pair((target, drafter))
    target.submit(*(make_request(n, 400) for n in range(1, 5)))
    drafter.submit(*[make_request(0, 4000)] * users)
    while target.engine.generations:
        network.advance()
    return target.now, np.diff(network.output_times["r0"][20:]).max(initial=0)


@pytest.mark.parametrize(("max_step_s", "makes_way"), [(0.05, True), (0.007, False)])
def test_an_own_step_makes_way_for_an_ask_that_is_due_if_its_users_have_time(max_step_s, makes_way):
    lending = Lending(max_step_s=max_step_s)
    alone_s, _ = beside_users(lending, users=0)
    beside_s, longest_gap_s = beside_users(lending, users=1)
    assert (beside_s < 1.01 * alone_s) == makes_way
    assert longest_gap_s <= max_step_s + 0.002
