"""Both ends of the protocol, against each other and against a network that misbehaves."""

import itertools
from collections import Counter

import pytest
from llguidance import LLTokenizer

from spectre_ray.channel.lease import Lease
from spectre_ray.channel.messages import Ask, Lost, Open, Ready, Reply, Spelling, decode, encode
from spectre_ray.controller.breaker import IDLE_ROUND_S, BreakerState
from spectre_ray.controller.policy import Policy
from spectre_ray.engine.request import Sampling
from spectre_ray.engine.slots import MAX_REQUESTS, MAX_RUN, Slots, blocks_for
from spectre_ray.models.turns import NO_CHAT_FORMAT
from spectre_ray.speculation.remote import RemoteDrafter
from spectre_ray.speculation.settings import Borrowing, Lending, Verification
from spectre_ray.speculation.translation import Language
from spectre_ray.worker.commands import Cancel
from tests.channel.frames import ask, cutoff, ints, opening, reply, tokens
from tests.support.checkpoints import byte_tokenizer
from tests.support.memory_fleet import (
    Faults,
    MemoryFleet,
    make_engine,
    make_request,
    paired,
    plain,
    scripted_engine,
)

POLICIES = [Policy.ORDINARY, Policy.PARALLEL, Policy.HYBRID]


def twins(limits=None, **settings):
    """A scripted pair whose every draft is right."""
    return paired(*(scripted_engine(1.0, **limits or {}) for _ in range(2)), **settings)


def is_unchanged(fleet, *requests):
    engine = scripted_engine()
    return all(fleet.answer(each.id).tokens == plain(engine, each).tokens for each in requests)


def asking(verification=Verification.SHARED_NOISE, rule=None, language=None):
    """A target's end that has asked for two tokens for the first two of its three sessions."""
    slots, sent = Slots(requests=3, window=64), []
    lease = Lease("lease", "target", "drafter", "ipc", "", "", 64)
    settings = Borrowing(verification=verification)
    remote = RemoteDrafter(lease, settings, slots, sent.append, itertools.count(1), language)
    for row in range(3):
        slots.occupy(row, [3, 4], Sampling(1.0))
        remote.open(row, 20, b"", compress=False, int8=False, now=0)
    remote.ask(ints(0, 1), ints(2, 2), None, rule is not None, rule, pass_s=0.1, now=0)
    return remote, [message.session for message in sent[:3]]


def drafts_taken(remote, *replies):
    for message in replies:
        remote.receive(decode(encode(message)), now=0)
    draft = remote.take(waited_s=0, now=0).draft
    rows = zip(draft.rows, draft.tokens.tolist(), draft.counts, strict=True) if draft else []
    return {row: tokens[:count] for row, tokens, count in rows}


Q, TWO = [(5, 0.25), (6, 0.75)], [[6, 6], [6, 6]]
UNSOUND = {
    "a later session of the row": lambda a, b, c: reply([a, b + MAX_REQUESTS], TWO, Q),
    "a session that was not asked about": lambda a, b, c: reply([a, c], TWO, Q),
    "earlier round": lambda a, b, c: reply([a, b], TWO, Q, round=0),
    "later round": lambda a, b, c: reply([a, b], TWO, Q, round=2),
    "too short": lambda a, b, c: reply([a, b], [[6, 6], [6]], Q),
    "too long": lambda a, b, c: reply([a, b], [[6, 6], [6, 6, 6]], Q),
    "too wide a table": lambda a, b, c: reply([a, b], [[6] * 3] * 2, Q, counts=ints(2, 2)),
    "no proposals": lambda a, b, c: reply([a, b], TWO),
    "no chances": lambda a, b, c: reply([a, b], TWO, Q, proposal_chances=None),
    "token not proposed": lambda a, b, c: reply([a, b], [[6, 6], [6, 7]], Q),
    "token of no chance": lambda a, b, c: reply([a, b], TWO, [(5, 1.0), (6, 0.0)]),
    "mass not one": lambda a, b, c: reply([a, b], TWO, [(5, 0.25), (6, 0.25)]),
    "token listed twice": lambda a, b, c: reply([a, b], TWO, [(6, 0.5), (6, 1.0)]),
}


@pytest.mark.parametrize("fault", UNSOUND)
def test_only_the_first_sound_reply_to_the_outstanding_ask_counts(fault):
    remote, (a, b, c) = asking(Verification.REJECTION)
    replies = UNSOUND[fault](a, b, c), reply([a, b], [[5, 6], [6, 5]], Q), reply([a, b], TWO, Q)
    assert drafts_taken(remote, *replies) == {0: [5, 6], 1: [6, 5]}


def test_proposals_that_were_not_asked_for_are_refused():
    """They would turn on rejection sampling, and a seed would no longer give the same answer."""
    remote, (a, b, _) = asking()
    assert drafts_taken(remote, reply([a, b], TWO, Q)) == {}


def test_a_drafter_with_another_vocabulary_must_send_its_drafts_text():
    vocabulary = LLTokenizer(byte_tokenizer().to_str(), slices=[])
    remote, (a, _, _) = asking(language=Language(vocabulary, NO_CHAT_FORMAT, []))
    spelt = reply([a], [[5, 6]], spelling=Spelling(tokens(1, 1), b"ab"))
    assert drafts_taken(remote, reply([a], [[5, 6]]), spelt) == {
        0: byte_tokenizer().encode("ab").ids
    }


def test_a_reply_may_leave_out_rows():
    remote, (_, b, _) = asking()
    assert drafts_taken(remote, reply([b], [[5, 6]])) == {1: [5, 6]}


def test_a_draft_for_a_session_that_has_been_lost_is_dropped():
    remote, (a, b, _) = asking()
    assert drafts_taken(remote, reply([a, b], TWO), Lost(ints(a))) == {1: [6, 6]}


@pytest.mark.parametrize(("draft", "counts"), [([5], True), ([5, 6], True), ([5, 6, 7], False)])
def test_with_a_cutoff_a_draft_may_be_short_but_not_long(draft, counts):
    remote, (a, b, _) = asking(rule=cutoff())
    taken = drafts_taken(remote, reply([a, b], [draft, [8, 9]]))
    assert taken == ({0: draft, 1: [8, 9]} if counts else {})


def drafter_is_told(fleet, *messages):
    """Speaks for the target, and returns the drafter's one reply."""
    [lease_id] = fleet.leases
    for message in messages:
        fleet.nodes["target"].target_port.send(lease_id, message)
    fleet.idle(0.5)
    [answer] = fleet.messages(Reply)
    return answer


@pytest.mark.parametrize(
    ("rows", "token_price", "step_price", "length"),
    [(1, 0.3, 0, 1), (1, 0.1, 0, 3), (1, 0, 0, 6), (1, 0, 0.1, 3), (4, 0, 0.1, 5), (4, 0.1, 0, 3)],
)
def test_a_draft_ends_when_a_token_is_not_worth_its_place_and_its_share_of_a_step(
    rows, token_price, step_price, length
):
    rule = cutoff(chance=0.5, token_price=token_price, step_price=step_price)
    openings = [opening(session, [9]) for session in range(rows)]
    answer = drafter_is_told(twins()[0], *openings, ask(range(rows), 1, 6, cutoff=rule))
    assert answer.counts.tolist() == [length] * rows


@pytest.mark.parametrize("is_async", [False, True], ids=["step by step", "chained"])
def test_a_frame_carries_32_tokens_for_a_row_each_way(is_async):
    fleet, _, drafter = twins(is_async=is_async)
    assumed = list(range(100, 132))
    answer = drafter_is_told(fleet, opening(0, [9]), ask([0], 1, 32, [], assumed))

    assert drafter.plans[0][0].tokens == [9, *assumed]
    script = scripted_engine().runner.script
    assert answer.tokens.tolist() == script.answers([Sampling()], ints(*range(33, 65)))[0].tolist()
    assert answer.counts.tolist() == [MAX_RUN]


@pytest.mark.parametrize("is_async", [False, True], ids=["step by step", "chained"])
def test_a_round_of_64_rows_is_one_ask_and_one_reply_for_each_lease(is_async):
    limits = {"max_running_requests": 64, "max_batch_tokens": 1024, "kv_blocks": 512}
    fleet, target, first = twins(limits, policy=Policy.ORDINARY, is_async=is_async)
    second = fleet.add("second", scripted_engine(1.0, **limits), 0.01, is_async=is_async)
    fleet.pair((target, first), (target, second))
    target.submit(*(make_request(number) for number in range(64)))
    fleet.run_to("r0", 15)

    for _ in range(3):
        fleet.sent.clear()
        target.worker.turn()
        frames = Counter((lease, type(each), len(each.sessions)) for lease, each in fleet.sent)
        assert frames == {(lease, kind, 32): 1 for lease in fleet.leases for kind in (Ask, Reply)}
        assert [row.drafted for row in target.plans[-1]] == [4] * 64


@pytest.mark.parametrize(("is_async", "launches"), [(False, [1, 1, 1, 1]), (True, [4])])
def test_a_drafter_that_can_chain_makes_a_rounds_steps_in_one_launch(is_async, launches):
    fleet, target, drafter = twins(policy=Policy.ORDINARY, is_async=is_async)
    requests = [make_request(number) for number in range(3)]
    target.submit(*requests)
    fleet.run_to("r0", 15)
    drafter.plans.clear()
    target.worker.turn()

    assert [[row.steps for row in plan] for plan in drafter.plans] == [[n] * 3 for n in launches]
    assert [row.drafted for row in target.plans[-1]] == [4] * 3
    fleet.run()
    assert is_unchanged(fleet, *requests)


@pytest.mark.parametrize("policy", [*POLICIES, Policy.AUTO])
@pytest.mark.parametrize(("pass_s", "grace_s"), [(0.005, 0.03), (0.02, 0.04), (2.0, 0.2)])
def test_a_frozen_drafter_costs_a_few_waits_that_scale_with_the_pass(policy, pass_s, grace_s):
    fleet, target, drafter = twins(draft_step_s=pass_s / 10, policy=policy, step_s=pass_s)
    requests = [make_request(number, 100) for number in range(3)]
    target.submit(*requests)
    fleet.run_to("r0", 12)
    drafter.frozen, started, passes = True, target.now, len(target.plans)
    assert target.status.borrowed[0].tally.missed_deadlines == 0
    fleet.run()

    missed = target.status.borrowed[0].tally.missed_deadlines
    assert 0 < missed <= 3 if policy is Policy.AUTO else missed == 3
    lost_s = target.now - started - pass_s * (len(target.plans) - passes)
    assert lost_s <= missed * (pass_s + grace_s) + 1e-6
    assert max(fleet.longest_gap_s(each.id) for each in requests) <= 2 * (pass_s + grace_s) + 1e-6
    assert is_unchanged(fleet, *requests)


@pytest.mark.parametrize("policy", POLICIES)
def test_the_breaker_holds_drafting_off_and_then_resumes_by_itself(policy):
    fleet, target, drafter = twins(policy=policy, breaker_misses=2, breaker_rounds=20)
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
    assert is_unchanged(fleet, request)


def test_an_idle_targets_breaker_probes_once_its_rounds_would_have_passed():
    fleet, target, drafter = twins(breaker_misses=1, breaker_rounds=100)
    target.submit(make_request(max_tokens=30))
    fleet.run_to("r0", 10)
    drafter.frozen = True
    fleet.run()

    fleet.idle(20 * IDLE_ROUND_S)
    assert target.status.borrowed[0].breaker is BreakerState.OPEN
    fleet.idle(100 * IDLE_ROUND_S)
    assert target.status.borrowed[0].breaker is BreakerState.PROBING


def test_a_session_in_prefill_is_neither_awaited_nor_a_miss():
    fleet, target, _ = paired(scripted_engine(), scripted_engine(max_batch_tokens=8), step_s=0.1)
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
    assert max(each.committed.max() for each in fleet.messages(Ask)) <= 10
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


def test_one_drafter_gives_two_targets_equal_shares_of_a_full_step():
    fleet = MemoryFleet()
    big, small = (fleet.add(name, scripted_engine(), step_s=1.0) for name in ("big", "small"))
    drafter = fleet.add("drafter", scripted_engine(max_batch_tokens=4), 0.01)
    fleet.pair((big, drafter), (small, drafter))
    requests = [make_request(number, 30, 4) for number in range(10)]
    big.submit(*requests[:8])
    small.submit(*requests[8:])
    fleet.run()
    assert is_unchanged(fleet, *requests)
    assert all(fleet.answer(request.id).usage.accepted for request in requests)

    fleet.idle(1)
    for lease_id, sessions in zip(fleet.leases, (range(8), range(2)), strict=True):
        for message in [*(opening(each, [9]) for each in sessions), ask(sessions, 1, 4)]:
            drafter.worker.drafter.sessions.receive(lease_id, message, drafter.now)
    for _ in range(4):
        drafter.worker.turn()
        served = sorted(row.lease for row in drafter.plans[-1])
        assert served == sorted([*fleet.leases] * 2)


@pytest.mark.parametrize("tokens", [0, 10], ids=["in prefill", "in decode"])
def test_cancelling_frees_kv_at_both_ends(tokens):
    fleet, target, drafter = twins()
    target.submit(make_request(prompt_tokens=150))
    fleet.run(lambda: drafter.status.kv_blocks_used)
    if tokens:
        fleet.run_to("r0", tokens)
    assert target.status.kv_blocks_used > 0
    target.worker.obey(Cancel("r0"))
    fleet.idle(1)  # far less than a session takes to expire
    assert target.status.kv_blocks_used == drafter.status.kv_blocks_used == 0


@pytest.mark.parametrize("policy", [*POLICIES, Policy.AUTO])
@pytest.mark.parametrize("seed", range(4))
def test_a_bad_network_changes_no_output_and_leaks_no_block(tiny, fair, expected, policy, seed):
    """Odd seeds have scripted engines, which chain their steps."""
    rate, is_scripted, kv_blocks = 0.06 + 0.03 * seed, seed % 2 == 1, blocks_for(256)
    fleet, target, drafter = paired(
        *(
            scripted_engine(kv_blocks=kv_blocks)
            if is_scripted
            else make_engine(folder, kv_blocks=kv_blocks)
            for folder in (tiny, fair)
        ),
        is_async=is_scripted,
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

    if is_scripted:
        assert is_unchanged(fleet, *requests)
    else:
        assert all(fleet.answer(each.id).tokens == expected(each).tokens for each in requests[:4])
    assert target.status.totals.accepted > 0
    if policy is not Policy.AUTO:  # which may give such a drafter up before it misses one
        assert target.status.borrowed[0].tally.missed_deadlines > 0
    assert target.status.kv_blocks_used == drafter.status.kv_blocks_used == 0
    assert drafter.status.draft_sessions == 0


@pytest.mark.parametrize("kind", [Open, Ready, Ask, Reply], ids=lambda kind: kind.__name__)
def test_drafting_resumes_after_the_loss_of_any_one_frame(kind):
    fleet, target, _ = twins()
    carry = fleet._carry

    def lose_the_first(message):
        is_first = isinstance(message, kind) and len(fleet.messages(kind)) == 1
        return [] if is_first else carry(message)

    fleet._carry = lose_the_first
    target.submit(make_request(max_tokens=100))
    fleet.run()
    assert fleet.answer("r0").usage.accepted > 50
