"""Both ends of the protocol, against each other and against a network that misbehaves."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from spectre_ray.speculation.borrower import Order

from spectre_ray.channel.messages import Ask, Close, Cutoff, Lost, Open, Reply
from spectre_ray.controller.breaker import BreakerState
from spectre_ray.controller.policy import Policy
from spectre_ray.engine.plan import Draft, Proposal
from spectre_ray.engine.request import Sampling
from spectre_ray.engine.slots import blocks_for
from spectre_ray.speculation.settings import Lending, Verification
from spectre_ray.worker.commands import Cancel
from tests.support.memory_fleet import Faults, MemoryFleet, make_engine, make_request, paired

POLICIES = [Policy.ORDINARY, Policy.PARALLEL, Policy.HYBRID]
Q = Proposal([5, 6], [0.25, 0.75])
UNSOUND = {
    "session": lambda reply: replace(reply, session=reply.session + 1),
    "earlier round": lambda reply: replace(reply, round=reply.round - 1),
    "later round": lambda reply: replace(reply, round=reply.round + 1),
    "position": lambda reply: replace(reply, position=reply.position + 1),
    "too short": lambda reply: replace(reply, draft=Draft([5], [Q, Q])),
    "too long": lambda reply: replace(reply, draft=Draft([5, 6, 5], [Q, Q])),
    "no proposals": lambda reply: replace(reply, draft=Draft([5, 6])),
    "one proposal short": lambda reply: replace(reply, draft=Draft([5, 6], [Q])),
    "copied": lambda reply: replace(reply, draft=Draft([5, 6], [Q, Q], copied=1)),
    "one confidence short": lambda reply: replace(reply, draft=Draft([5, 6], [Q, Q], [0.5])),
    "token not proposed": lambda reply: replace(reply, draft=Draft([5, 7], [Q, Q])),
} | {
    name: lambda reply, q=q: replace(reply, draft=Draft([5, 6], [Q, q]))
    for name, q in {
        "token of no chance": Proposal([5, 6], [1.0, 0.0]),
        "mass not one": Proposal([5, 6], [0.25, 0.25]),
        "token listed twice": Proposal([6, 6], [0.5, 1.0]),
        "ragged proposal": Proposal([6, 5], [1.0]),
    }.items()
}


@pytest.mark.parametrize("fault", UNSOUND)
def test_only_a_sound_reply_to_the_outstanding_ask_counts(tiny, fault):
    fleet, target, _ = paired(
        make_engine(tiny), make_engine(tiny), verification=Verification.REJECTION
    )
    target.submit(make_request(sampling=Sampling(1.0)))
    fleet.run_to("r0", 2)
    [borrower] = target.worker.target.remote.borrowers.values()
    borrower.ask("r0", [], Order(2), 0, now=0)
    ask = fleet.messages(Ask)[-1]
    sound = Reply(ask.session, ask.round, ask.position, Draft([5, 6], [Q, Q]), 0.01, 0.01)

    assert borrower.receive(UNSOUND[fault](sound), now=0) is None
    assert borrower.receive(sound, now=0) is sound
    assert borrower.receive(sound, now=0) is None
    assert borrower.take("r0") == sound.draft


@pytest.mark.parametrize(
    ("draft", "counts"),
    [
        (Draft([5], [], [0.5]), True),
        (Draft([5, 6], [], [0.5, 0.5]), True),
        (Draft(), False),
        (Draft([5, 6, 7], [], [0.5] * 3), False),
        (Draft([5, 6]), False),
        (Draft([5, 6], [], [0.5]), False),
        (Draft([5], [], [0.5], copied=-1), False),
    ],
)
def test_with_a_cutoff_a_draft_may_be_short_but_must_state_its_confidences(tiny, draft, counts):
    fleet, target, _ = paired(make_engine(tiny), make_engine(tiny))
    target.submit(make_request())
    fleet.run_to("r0", 2)
    [borrower] = target.worker.target.remote.borrowers.values()
    borrower.ask("r0", [], Order(2, Cutoff([0.5] * 8, [0.0, 0.0])), 0, now=0)
    ask = fleet.messages(Ask)[-1]
    borrower.receive(Reply(ask.session, ask.round, ask.position, draft, 0.01, 0.01), now=0)

    assert borrower.take("r0") == (draft if counts else Draft())


@pytest.mark.parametrize(("floor", "length"), [(0.6, 1), (0.2, 3), (0.0, 6)])
def test_a_drafter_stops_at_the_cutoff(tiny, floor, length):
    fleet, target, _ = paired(make_engine(tiny), make_engine(tiny))
    [lease_id] = fleet.leases
    target.target_port.send(lease_id, Open(1, [9], 1, Sampling(), False, b""))
    target.target_port.send(lease_id, Ask(1, 1, 1, [], [], 6, Cutoff([0.5] * 8, [floor] * 9)))
    fleet.idle(0.2)

    [reply] = fleet.messages(Reply)
    assert len(reply.draft) == len(reply.draft.confidences) == length


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("pass_s", [0.01, 0.1, 2.0])
def test_a_frozen_drafter_stretches_no_gap_past_three_passes_and_half_a_second(
    tiny, expected, policy, pass_s
):
    fleet, target, drafter = paired(
        make_engine(tiny), make_engine(tiny), draft_step_s=pass_s / 10, policy=policy, step_s=pass_s
    )
    requests = [make_request(number, 40) for number in range(3)]
    target.submit(*requests)
    fleet.run_to("r0", 12)
    drafter.frozen, missed = True, target.status.borrowed[0].tally.missed_deadlines
    fleet.run()

    assert target.status.borrowed[0].tally.missed_deadlines == missed + 3
    for request in requests:
        assert fleet.answer(request.id).tokens == expected(request).tokens
        assert fleet.longest_gap_s(request.id) <= 3 * pass_s + 0.5


@pytest.mark.parametrize("policy", POLICIES)
def test_the_breaker_holds_drafting_off_and_then_resumes_by_itself(tiny, expected, policy):
    fleet, target, drafter = paired(
        make_engine(tiny), make_engine(tiny), policy=policy, breaker_misses=2, breaker_rounds=20
    )
    request = make_request(max_tokens=90)
    target.submit(request)
    fleet.run_to("r0", 10)
    drafter.frozen = True
    fleet.run(lambda: target.status.borrowed[0].breaker is BreakerState.OPEN)
    assert target.status.borrowed[0].tally.missed_deadlines == 2

    drafter.frozen, drafter.now = False, target.now
    sent, passes, accepted = len(fleet.sent), len(target.plans), target.status.totals.accepted
    fleet.run(lambda: target.status.borrowed[0].breaker is BreakerState.PROBING)
    assert len(target.plans) - passes == 19  # the round that opened it was the first of the 20
    assert not any(isinstance(message, Open | Ask) for _, message in fleet.sent[sent:])

    fleet.run()
    assert target.status.borrowed[0].breaker is BreakerState.CLOSED
    assert target.status.totals.accepted > accepted
    assert fleet.answer("r0").tokens == expected(request).tokens


def test_a_session_in_prefill_is_neither_awaited_nor_a_miss(tiny):
    fleet, target, _ = paired(make_engine(tiny), make_engine(tiny, max_batch_tokens=8), step_s=0.1)
    fleet.nodes["drafter"].token_s = 0.02
    target.submit(make_request(prompt_tokens=90, max_tokens=100))
    fleet.run_to("r0", 15)
    assert fleet.answer("r0").usage.drafted == 0
    assert fleet.longest_gap_s("r0") == pytest.approx(0.1)

    fleet.nodes["drafter"].token_s = 0
    fleet.run()
    assert fleet.answer("r0").usage.accepted > 0
    assert target.status.borrowed[0].tally.missed_deadlines == 0


def test_only_deltas_travel_and_run_after_the_opening(tiny, fair):
    fleet, target, drafter = paired(make_engine(tiny), make_engine(fair))
    target.submit(make_request(prompt_tokens=90, max_tokens=100))
    fleet.run()

    assert fleet.answer("r0").usage.accepted > 0
    assert [len(message.tokens) for message in fleet.messages(Open)] == [90]
    assert max(len(ask.committed) for ask in fleet.messages(Ask)) <= 10
    assert max(len(row.tokens) for plan in drafter.plans[1:] for row in plan) <= 2


def test_a_request_moves_to_a_new_drafter_in_mid_answer(tiny, expected):
    fleet, target, old = paired(make_engine(tiny), make_engine(tiny))
    new = fleet.add("new", make_engine(tiny), 0.01)
    request = make_request()
    target.submit(request)
    fleet.run_to("r0", 20)
    accepted = fleet.answer("r0").usage.accepted
    fleet.pair((target, new))
    assert (old.status.draft_sessions, old.status.kv_blocks_used) == (0, 0)
    fleet.run()

    assert fleet.answer("r0").tokens == expected(request).tokens
    assert fleet.answer("r0").usage.accepted > accepted > 0


def test_one_target_spreads_its_requests_over_two_drafters(tiny, fair, expected):
    fleet, target, first = paired(make_engine(tiny), make_engine(tiny))
    second = fleet.add("second", make_engine(fair), 0.01)
    fleet.pair((target, first), (target, second))
    requests = [make_request(number) for number in range(4)]
    target.submit(*requests)
    fleet.run_to("r0", 10)
    assert (first.status.draft_sessions, second.status.draft_sessions) == (2, 2)
    fleet.run()

    assert [fleet.answer(r.id).tokens for r in requests] == [expected(r).tokens for r in requests]
    twin, other = (borrowed.accepted_length for borrowed in target.status.borrowed)
    assert twin > other > 1


def test_one_drafter_gives_two_targets_equal_shares_of_a_full_step(tiny, expected):
    fleet = MemoryFleet()
    big, small = (fleet.add(name, make_engine(tiny), step_s=1.0) for name in ("big", "small"))
    drafter = fleet.add("drafter", make_engine(tiny, max_batch_tokens=4), 0.01)
    fleet.pair((big, drafter), (small, drafter))
    requests = [make_request(number, 30, 4) for number in range(10)]
    big.submit(*requests[:8])
    small.submit(*requests[8:])
    fleet.run()
    assert [fleet.answer(r.id).tokens for r in requests] == [expected(r).tokens for r in requests]
    assert all(fleet.answer(request.id).usage.accepted for request in requests)

    fleet.idle(1)
    for lease_id, sessions in zip(fleet.leases, (8, 2), strict=True):
        for session in range(100, 100 + sessions):
            for message in (
                Open(session, [9], 1, Sampling(), False, b""),
                Ask(session, 1, 1, [], [], 4),
            ):
                drafter.worker.drafter.lender.receive(lease_id, message, drafter.now)
    for _ in range(4):
        drafter.worker.turn()
        served = sorted(row.sequence.split("/")[0] for row in drafter.plans[-1])
        assert served == sorted([*fleet.leases] * 2)


@pytest.mark.parametrize("tokens", [0, 10], ids=["in prefill", "in decode"])
def test_cancelling_frees_kv_at_both_ends(tiny, tokens):
    fleet, target, drafter = paired(make_engine(tiny), make_engine(tiny))
    target.submit(make_request(prompt_tokens=150))
    fleet.run(lambda: drafter.status.kv_blocks_used)
    if tokens:
        fleet.run_to("r0", tokens)
    assert target.status.kv_blocks_used > 0
    target.worker.obey(Cancel("r0"))
    fleet.idle(1)  # far less than a session takes to expire
    assert target.status.kv_blocks_used == drafter.status.kv_blocks_used == 0


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("seed", range(6))
def test_a_bad_network_changes_no_output_and_leaks_no_block(tiny, fair, expected, policy, seed):
    rate = 0.04 * (1 + seed % 3)
    fleet, target, drafter = paired(
        make_engine(tiny, kv_blocks=blocks_for(256)),
        make_engine(fair, kv_blocks=blocks_for(256)),
        faults=Faults(rate, rate, rate, rate, seed=seed),
        lending=Lending(session_idle_s=3),
        policy=policy,
        breaker_rounds=3,
    )
    requests = [
        make_request(n, 50, 5 + 9 * n, sampling=Sampling(n % 2, seed=seed)) for n in range(5)
    ]
    target.submit(*requests[:4])
    drafter.submit(requests[4])
    fleet.run()
    fleet.idle(4)

    for request in requests[:4]:
        assert fleet.answer(request.id).tokens == expected(request).tokens
    assert target.status.totals.accepted > 0
    assert target.status.borrowed[0].tally.missed_deadlines > 0
    assert target.status.kv_blocks_used == drafter.status.kv_blocks_used == 0
    assert drafter.status.draft_sessions == 0


# Mostly small numbers, so that a message often names a live session, round and position.
sessions = st.integers(1, 2)
counts = st.integers(0, 14) | st.just(2**31 - 1)
tokens = st.lists(st.integers(0, 300) | st.just(2**31 - 1), max_size=12)
seconds = st.floats(0, 3600)
samplings = st.builds(
    Sampling,
    st.floats(0, 100),
    st.floats(0, 1, exclude_min=True),
    counts,
    st.integers(-(2**63), 2**63 - 1),
)
drafts = st.builds(
    Draft, tokens, st.lists(st.builds(Proposal, tokens, st.lists(st.floats(0, 1))), max_size=2)
)
openings = st.builds(
    Open, sessions, tokens.filter(bool), counts, samplings, st.booleans(), st.binary()
)
chances = st.floats(0, 1)
cutoffs = st.none() | st.builds(
    Cutoff, st.lists(chances, min_size=8, max_size=8), st.lists(chances), st.integers(0, 1)
)
messages = st.one_of(
    openings,
    st.builds(Ask, sessions, counts, counts, tokens, tokens, st.integers(0, 64), cutoffs),
    st.builds(Reply, sessions, counts, counts, drafts, seconds, seconds),
    st.builds(Close, sessions),
    st.builds(Lost, sessions),
)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@settings(max_examples=40)
@example(opening=Open(2, [5], 1, Sampling(temperature=0), True, b""), stray=[])
@given(opening=openings, stray=st.lists(messages, max_size=12))
def test_no_well_typed_message_upsets_either_end(tiny, expected, opening, stray):
    fleet, target, drafter = paired(
        make_engine(tiny),
        make_engine(tiny, kv_blocks=blocks_for(256)),
        lending=Lending(session_idle_s=1),
    )
    [lease_id] = fleet.leases
    request = make_request(max_tokens=30)
    target.submit(request)
    opened = [replace(opening, session=2), Ask(2, 1, opening.position, [], [], 3)]
    for message in opened + stray:
        target.target_port.send(lease_id, message)
        drafter.drafter_port.send(lease_id, message)
        fleet.idle(0.02)
    fleet.run()
    fleet.idle(2)

    assert fleet.answer("r0").tokens == expected(request).tokens
    assert target.status.kv_blocks_used == drafter.status.kv_blocks_used == 0
