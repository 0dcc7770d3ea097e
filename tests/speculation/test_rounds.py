"""A target's rounds take the time, and make the choices, that the equations predict."""

from collections import Counter
from functools import cache

import pytest
from scipy.stats import chisquare

from spectre_ray.channel.messages import Ask, Open, Ready, Reply, rows_of
from spectre_ray.controller.policy import Mode, Policy
from spectre_ray.engine.request import Request, Sampling
from spectre_ray.speculation.settings import Verification
from tests.channel.frames import ints, reply
from tests.speculation.distributions import opening_chances
from tests.support.checkpoints import write_checkpoint
from tests.support.memory_fleet import make_engine, make_request, paired, plain, scripted_engine

POLICIES = [Policy.ORDINARY, Policy.PARALLEL, Policy.HYBRID]
GAMMA, PASS_S = 5, 0.1
REQUESTS = [make_request(number, max_tokens=70) for number in range(8)]


@cache
def text(row):
    return REQUESTS[row].prompt + plain(scripted_engine(), REQUESTS[row]).tokens


def steady(policy, rollbacks, step_s):
    """A batch of 8 in its steady state. Drafts are right, but some rows never guess the bonus."""
    fleet, target, drafter = paired(scripted_engine(), scripted_engine(), policy=policy)

    def answer(lease_id, message):
        drafter.now = target.now
        if isinstance(message, Open):
            drafter.drafter_port.send(
                lease_id, Ready(ints(message.session), ints(message.position))
            )
        elif isinstance(message, Ask):
            rows, count = rows_of(message.sessions), message.counts.max()
            starts = message.bases + message.committed + message.assumed
            drafts = [text(row)[at : at + count] for row, at in zip(rows, starts, strict=True)]
            for row, draft in zip(rows, drafts, strict=True):
                draft[0] += row < rollbacks and count == GAMMA
            busy_s = float(count * step_s)
            drafter.now += busy_s
            times = {"round": message.round, "busy_s": busy_s, "latency_s": busy_s}
            drafter.drafter_port.send(lease_id, reply(message.sessions, drafts, **times))

    drafter.frozen, target.target_port.send = True, answer
    fleet.pair()
    fleet.pair((target, drafter))  # a new lease, whose frames go to `answer`
    target.submit(*REQUESTS)
    for _ in range(4):
        target.worker.turn()
    return target


@pytest.mark.parametrize("rollbacks", [1, 2, 4, 6])
@pytest.mark.parametrize(("factor", "mode"), [(0.98, Mode.ORDINARY), (1.02, Mode.PARALLEL)])
def test_the_draft_step_time_alone_flips_hybrid_at_r_star(rollbacks, factor, mode):
    r, length = rollbacks / 8, GAMMA
    even_step_s = r * (length - 1) * PASS_S / ((GAMMA - 1) * (length - r * (length - 1)))
    target = steady(Policy.HYBRID, rollbacks, factor * even_step_s)

    for _ in range(5):
        before = target.status.totals.rollbacks
        target.worker.turn()
        assert target.status.totals.rollbacks - before == rollbacks
        assert target.status.mode is mode
        bare = rollbacks if mode is Mode.PARALLEL else 0
        assert [len(row.draft) for row in target.plans[-1]] == [0] * bare + [4] * (8 - bare)
    assert target.status.r_star == pytest.approx(r, rel=0.02)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("rollbacks", [1, 6])
def test_a_batch_runs_at_the_throughput_of_its_equation(policy, rollbacks):
    target = steady(policy, rollbacks, step_s=0.01)
    started, before = target.now, target.engine.scheduler.length.sum()
    for _ in range(5):
        target.worker.turn()
    tokens = target.engine.scheduler.length.sum() - before

    r = rollbacks / 8
    ordinary = 8 * GAMMA / (PASS_S + (GAMMA - 1) * 0.01)
    parallel = 8 * (r + (1 - r) * GAMMA) / PASS_S
    predicted = {"ordinary": ordinary, "parallel": parallel, "hybrid": max(ordinary, parallel)}
    assert tokens / (target.now - started) == pytest.approx(predicted[policy])


@pytest.mark.parametrize("policy", POLICIES)
def test_one_request_runs_at_the_throughput_of_its_equation(policy):
    fleet, target, _ = paired(scripted_engine(), scripted_engine(), policy=policy)
    target.submit(make_request(max_tokens=220))
    fleet.run()

    totals, times = target.status.totals, fleet.output_times["r0"]
    pass_s, step_s = totals.pass_s / totals.rounds, totals.draft_s / totals.draft_steps
    length, r = 1 + totals.accepted / totals.drafted_rows, totals.rollbacks / totals.rows
    predicted = {
        "ordinary": length / (pass_s + (GAMMA - 1) * step_s),
        "parallel": (r + (1 - r) * length) / pass_s,
        "hybrid": length / (pass_s + r * (GAMMA - 1) * step_s),
    }
    assert 1.5 < length < GAMMA
    assert 219 / (times[-1] - times[0]) == pytest.approx(predicted[policy], rel=0.05)


@pytest.mark.parametrize("is_async", [False, True], ids=["step by step", "chained"])
@pytest.mark.parametrize(
    ("acceptance", "step_s", "winner"), [(0.8, 0.002, "ordinary"), (0.97, 0.018, "parallel")]
)
def test_each_mode_wins_on_its_side_of_r_star_and_hybrid_takes_it(
    acceptance, step_s, winner, is_async
):
    rates = {}
    for policy in POLICIES:
        engines = scripted_engine(), scripted_engine(acceptance)
        fleet, target, _ = paired(*engines, draft_step_s=step_s, policy=policy, is_async=is_async)
        target.submit(*(make_request(number, 240) for number in range(8)))
        fleet.run(lambda target=target: len(target.plans) >= 6)
        started, before = target.now, target.engine.scheduler.length.sum()
        fleet.run(lambda target=target: len(target.plans) >= 40)
        rates[policy] = (target.engine.scheduler.length.sum() - before) / (target.now - started)

    status, loser = target.status, "parallel" if winner == "ordinary" else "ordinary"
    assert (status.rollback_ratio <= status.r_star) == (winner == "parallel")
    assert rates[winner] > 1.15 * rates[loser]
    assert rates["hybrid"] >= 0.97 * rates[winner]


def test_a_late_look_ahead_that_is_still_valid_is_awaited():
    fleet, target, _ = paired(
        scripted_engine(), scripted_engine(1.0), draft_step_s=0.04, policy=Policy.PARALLEL
    )
    target.submit(make_request())
    fleet.run()

    assert target.status.totals.rollbacks == 1  # the first round, which nothing looked ahead to
    assert fleet.longest_gap_s("r0") == pytest.approx(GAMMA * 0.04, abs=0.01)


def test_a_useless_look_ahead_is_not_awaited_and_is_dropped_between_draft_steps():
    fleet, target, drafter = paired(
        scripted_engine(), scripted_engine(0.0), draft_step_s=0.04, policy=Policy.ORDINARY
    )
    target.submit(make_request())
    fleet.run_to("r0", 3)
    # With no estimate of L, hybrid waits for a draft: so its look-ahead assumes a wrong one.
    controller = target.worker.target.controller
    controller.policy, controller.estimates.accepted_length.value = Policy.HYBRID, None
    target.worker.turn()
    useless, started = fleet.messages(Ask)[-1], target.now
    assert useless.assumed.tolist() == [GAMMA - 1]
    steps = len(drafter.plans)
    controller.policy = Policy.PARALLEL
    target.worker.turn()
    assert target.now - started == pytest.approx(PASS_S)

    fleet.run()
    assert len(drafter.plans) > steps
    assert useless.round not in {each.round for each in fleet.messages(Reply)}
    drafted_on = [row.tokens for plan in drafter.plans[steps : steps + 1] for row in plan]
    assert drafted_on == [useless.tokens[-1:].tolist()]  # it had been begun


@pytest.fixture(scope="module")
def rough(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("rough"), noise=0.05)


def fit_of_rejection_sampling(tiny, drafter, policy, samples=800):
    """The p-value of the first three tokens' joint counts against the target's distribution."""
    engine, prompt = make_engine(tiny, max_batch_tokens=256), [60, 61]
    chances = opening_chances(engine, prompt, Sampling(1.0, top_k=3), 3)

    fleet, target, _ = paired(
        engine, make_engine(drafter), policy=policy, verification=Verification.REJECTION
    )
    for seed in range(samples):
        sampling = Sampling(1.0, top_k=3, seed=seed)
        target.submit(Request(str(seed), prompt, 4, sampling, ignore_eos=True))
    fleet.run()

    answers = [fleet.answer(str(seed)) for seed in range(samples)]
    assert sum(a.usage.accepted > 0 for a in answers) > samples / 10
    assert sum(a.usage.accepted < a.usage.drafted for a in answers) > samples / 10
    counts = Counter(tuple(answer.tokens[:3]) for answer in answers)
    assert counts.keys() <= chances.keys()
    return chisquare([counts[key] for key in chances], [samples * p for p in chances.values()])[1]


@pytest.mark.parametrize("policy", POLICIES)
def test_rejection_verification_keeps_the_distribution(tiny, rough, policy):
    assert fit_of_rejection_sampling(tiny, rough, policy) > 0.01


def test_the_distribution_check_notices_a_wrong_residual(tiny, rough, monkeypatch):
    monkeypatch.setattr("spectre_ray.engine.sampling.residual", lambda p, q: p)
    assert fit_of_rejection_sampling(tiny, rough, Policy.ORDINARY) < 0.001
