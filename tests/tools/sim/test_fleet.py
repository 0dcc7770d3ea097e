from dataclasses import replace
from statistics import mean

import pytest

from spectre_ray.config.validation import ConfigError
from spectre_ray.controller.policy import Policy
from spectre_ray.emulation.costs import Host
from spectre_ray.router.snapshot import expected_length
from spectre_ray.tools.sim.fleet.paces import Paces
from spectre_ray.tools.sim.fleet.run import FleetSpec, simulate_fleet
from spectre_ray.tools.sim.rehearsal import PairSpec, rehearse
from spectre_ray.tools.sim.scenario.models import models_of
from spectre_ray.tools.sim.scenario.schema import Scenario
from spectre_ray.tools.sim.scripts import synthetic
from spectre_ray.tools.traffic.figures import RunFigures
from spectre_ray.tools.traffic.record import Outcome, RunSettings, TrafficRun
from spectre_ray.tools.traffic.schedule import Arrival, Poisson, Traffic, schedule

NO_HOST = Host(0, 0, 0, 0)
PACES = Paces(NO_HOST)  # so that tests share its rehearsals
FLAT = {1: 80, 4096: 80}
HEAD = {"name": "head", "pass_ms": FLAT, "speculation": {"policy": "ordinary"}}
TAIL = {"name": "tail", "pass_ms": {1: 10, 4096: 10}, "speculation": {"policy": "off"}}


def build(*entries, acceptance=1):
    fleet = {"traffic": {"source": {"rates": [1], "duration_s": 1}}}
    scenario = Scenario.parse({"acceptance": acceptance, "models": list(entries), "fleet": fleet})
    return models_of(scenario, None)


def play(models, arrivals, duration_s=1, host=NO_HOST, **options) -> TrafficRun:
    paces = PACES if host is NO_HOST else Paces(host)
    settings = RunSettings(
        label="", traffic=Traffic(source=Poisson(rates=[1], duration_s=duration_s))
    )
    arrivals = sorted(arrivals, key=lambda arrival: arrival.at_s)
    return simulate_fleet(FleetSpec(models.values(), paces, **options), settings, arrivals)


def poisson(rate, duration_s, prompt_tokens, answer_tokens):
    source = Poisson(
        rates=[rate],
        duration_s=duration_s,
        prompt_tokens=prompt_tokens,
        answer_tokens=answer_tokens,
    )
    return schedule(Traffic(source=source, models=["head"]))


def per_token_s(run: TrafficRun, model: str) -> float:
    return mean(request.per_token_s for request in run.requests if request.model == model)


def running(run: TrafficRun, model: str, at_s: float) -> int:
    return [each for each in run.snapshots if each.at_s <= at_s][-1].models[model].running


def test_a_lone_request_takes_its_chunks_and_a_pass_for_each_further_token():
    models = build(HEAD | {"max_batch_tokens": 200})
    run = play(models, [Arrival(0.3, "head", 600, 26)])
    (request,) = run.requests
    assert request.first_token_s == pytest.approx(3 * 0.08)
    assert request.per_token_s == pytest.approx(0.08)
    assert run.elapsed_s == pytest.approx(0.3 + 28 * 0.08)
    assert run.settings.simulated


def test_one_request_at_a_time_waits_as_pollaczek_and_khinchine_say():
    models = build(HEAD | {"max_running_requests": 1})
    service_s, load = 10 * 0.08, 0.6
    run = play(models, poisson(load / service_s, 10_000, 1, 10), period_s=10)
    waited_s = mean(request.latency_s for request in run.requests) - service_s
    assert waited_s == pytest.approx(load * service_s / (2 * (1 - load)), rel=0.1)


def test_a_compute_bound_replica_is_a_processor_sharing_queue():
    models = build(HEAD | {"pass_ms": {1: 10, 2: 20}})
    service_s, load = 100 * 0.01, 0.5
    run = play(models, poisson(load / service_s, 10_000, 1, 100), period_s=10)
    latency_s = mean(request.latency_s for request in run.requests)
    assert latency_s == pytest.approx(service_s / (1 - load), rel=0.07)


def test_with_no_queue_it_refuses_as_erlang_says():
    models = build(HEAD | {"max_running_requests": 2, "max_queued_requests": 0})
    offered = 2.0
    run = play(models, poisson(offered / 8, 20_000, 1, 100), period_s=10)
    refused = mean(request.outcome is Outcome.REFUSED for request in run.requests)
    assert refused == pytest.approx(offered**2 / 2 / (1 + offered + offered**2 / 2), rel=0.05)


def test_a_request_waits_for_kv_and_one_that_can_never_fit_is_an_error():
    arrivals = [Arrival(0, "head", 50, 10), Arrival(0, "head", 50, 10), Arrival(0, "head", 99, 2)]
    run = play(build(HEAD | {"kv_tokens": 100}), arrivals)
    failed, first, second = sorted(run.requests, key=lambda request: request.latency_s)
    assert (failed.outcome, failed.error) == (Outcome.ERROR, "longer than 100 tokens")
    assert (first.latency_s, second.latency_s) == pytest.approx((0.8, 1.6))


def test_requests_are_spread_over_replicas():
    models = build(HEAD | {"replicas": 4, "pass_ms": {1: 10, 2: 20}})
    run = play(models, [Arrival(0, "head", 1, 100)] * 40)
    assert max(request.latency_s for request in run.requests) <= 12 * 1.01  # ten each, or so


@pytest.mark.parametrize(("acceptance", "step_cost"), [(1, 0.125), (1, 0.19), (0.7, 0.125)])
def test_the_pace_of_ordinary_meets_the_papers_equation(acceptance, step_cost):
    pace = PACES.pace(build(HEAD)["head"], acceptance, 3, 100, step_cost)
    assert pace.tokens == pytest.approx(expected_length(acceptance, 5), rel=0.08)
    assert pace.stretch == pytest.approx(1 + 4 * step_cost, rel=0.03)
    assert pace.drafter_share == pytest.approx(4 * step_cost / (1 + 4 * step_cost), rel=0.1)


@pytest.mark.parametrize("policy", [Policy.OFF, Policy.HYBRID])
def test_the_fluid_agrees_with_the_real_workers(policy):
    head = HEAD | {"pass_ms": {1: 80, 16: 80, 32: 160}, "context_us": 10, "max_batch_tokens": 256}
    tail = TAIL | {"pass_ms": {1: 6, 64: 6, 128: 12}, "context_us": 2}
    speculation = {"speculation": {"policy": policy, "compression": "off"}}
    models = build(head | speculation, tail, acceptance=0.75)
    run = play(models, [Arrival(0, "head", 400, 300)] * 4, host=Host())

    transcripts = [synthetic(400, 300, 0.75, seed) for seed in range(4)]
    rig = PairSpec(models["head"], models["tail"])
    replies = rehearse(transcripts, rig, models["head"].profile.borrowing, 4).replies
    expected_s = mean(reply.chunks[-1].at_s for reply in replies)
    assert mean(r.latency_s for r in run.requests) == pytest.approx(expected_s, rel=0.08)


def test_auto_leaves_a_slow_drafter_alone_where_ordinary_loses():
    def speed_up(policy):
        slow = TAIL | {"pass_ms": {1: 40, 4096: 40}}
        models = build(HEAD | {"speculation": {"policy": policy}}, slow, acceptance=0.25)
        return 0.08 / per_token_s(play(models, [Arrival(0, "head", 8, 200)]), "head")

    assert speed_up("ordinary") == pytest.approx(expected_length(0.25, 5) / 3, rel=0.05)
    assert speed_up("auto") == pytest.approx(1, abs=0.1)


def test_a_drafters_users_and_its_target_cost_each_other_time():
    tail = TAIL | {"pass_ms": {1: 10, 2: 20}}
    models = build(HEAD, tail)
    head_request, own_request = Arrival(0, "head", 1, 2001), Arrival(0, "tail", 1, 2001)
    alone = play(models, [head_request])
    assert per_token_s(alone, "head") == pytest.approx((0.08 + 4 * 0.01) / 5, rel=0.02)
    assert RunFigures(alone).fleet.accepted_length == pytest.approx(5, rel=0.03)

    # In a round the drafter takes four steps of two rows, and then eight of its own.
    together = play(models, [head_request, own_request])
    assert per_token_s(together, "tail") == pytest.approx(0.16 / 12, rel=0.05)
    both = play(models, [head_request, Arrival(0, "tail", 1, 6000)])
    assert per_token_s(both, "head") == pytest.approx((0.08 + 4 * 0.02) / 5, rel=0.05)


@pytest.mark.parametrize(("drafting", "token_s"), [({}, 0.024), ({"max_own_requests": 3}, 0.08)])
def test_a_busy_tail_is_lent_unless_it_is_over_its_max_own_requests(drafting, token_s):
    busy = [Arrival(0, "tail", 1, 10_000)] * 8
    run = play(build(HEAD, TAIL | {"drafting": drafting}), [*busy, Arrival(5, "head", 1, 101)])
    assert per_token_s(run, "head") == pytest.approx(token_s, rel=0.05)


@pytest.mark.parametrize(("compression", "seen"), [("off", 8000), ("on", 800)])
def test_compression_shortens_a_draft_step(compression, seen):
    head = HEAD | {"speculation": {"policy": "ordinary", "compression": compression}}
    run = play(build(head, TAIL | {"context_us": 4}), [Arrival(0, "head", 7000, 2001)])
    step_s = 0.01 + 4e-6 * seen
    assert per_token_s(run, "head") == pytest.approx((0.08 + 4 * step_s) / 5, rel=0.05)


def test_a_sleeping_model_wakes_at_once_takes_time_to_start_and_sleeps_again():
    models = build(HEAD | {"replicas": {"min": 0, "max": 3, "down_delay_s": 50}, "start_s": 20})
    run = play(models, [Arrival(9.5, "head", 1, 10)], duration_s=200)
    assert run.requests[0].first_token_s == pytest.approx(0.5 + 20 + 0.08)
    # Its request ends at 31 s, and is in the look-back for ten more.
    assert RunFigures(run).replica_seconds == pytest.approx(31 + 10 + 50 - 10, abs=1.5)


def test_it_scales_up_after_the_delay_and_drains_a_replica_that_it_removes():
    scaling = {"max": 9, "target_requests": 2, "up_delay_s": 15, "down_delay_s": 5}
    models = build(HEAD | {"replicas": scaling, "start_s": 10})
    late = [Arrival(40, "head", 1, 1000)] * 2
    run = play(models, [Arrival(0, "head", 1, 625)] * 6 + late)
    assert [running(run, "head", at_s) for at_s in (24, 28, 100)] == [1, 3, 1]
    assert any(snapshot.models["head"].stopping for snapshot in run.snapshots)
    assert [request.outcome for request in run.requests] == [Outcome.OK] * 8


@pytest.mark.parametrize(("policy", "kept"), [("lending", 1), ("stock", 0)])
def test_a_lent_tail_survives_only_under_the_lending_policy(policy, kept):
    scaling = {"min": 0, "initial": 1, "max": 1, "down_delay_s": 10, "policy": policy}
    run = play(build(HEAD, TAIL | {"replicas": scaling}), [Arrival(0, "head", 1, 2000)] * 32)
    assert running(run, "tail", 30) == kept


@pytest.mark.parametrize(
    ("pass_ms", "requests", "woken"), [(FLAT, 100, 1), (FLAT, 8, 0), ({1: 80, 2: 160}, 100, 0)]
)
def test_a_head_wakes_a_tail_only_if_that_saves_gpus(pass_ms, requests, woken):
    tail = TAIL | {"replicas": {"min": 0, "max": 1}, "start_s": 5}
    head = HEAD | {"pass_ms": pass_ms, "max_running_requests": 128}
    run = play(build(head, tail), [Arrival(0, "head", 1, 400)] * requests, period_s=5)
    assert running(run, "tail", 30) == woken


def test_a_dedicated_drafter_is_charged_and_leaves_the_tail_alone():
    models = build(HEAD | {"replicas": 2, "tensor_parallel": 4}, TAIL | {"pass_ms": {1: 10, 2: 20}})
    arrivals = [Arrival(0, "head", 1, 2001), Arrival(0, "tail", 1, 2001)]
    half = build(TAIL | {"pass_ms": {1: 10, 2: 20}, "num_gpus": 0.5})["tail"]
    run = play(models | {"head": replace(models["head"], own_drafter=half)}, arrivals)
    assert per_token_s(run, "head") == pytest.approx(0.12 / 5, rel=0.02)
    assert per_token_s(run, "tail") == pytest.approx(0.01)
    gpus = {name: each.total * each.gpus for name, each in run.snapshots[-1].models.items()}
    assert gpus == {"head": 8, "tail": 1, "drafter of head": 1}


def test_a_latency_target_is_held_with_fewer_replicas_when_there_are_drafts():
    def replicas(policy):
        head = HEAD | {"pass_ms": {1: 30, 256: 32, 2048: 200}, "speculation": {"policy": policy}}
        head |= {"latency_target": {"per_token_s": 0.05}, "start_s": 5}
        head |= {"replicas": {"initial": 4, "max": 9, "down_delay_s": 30}}
        models = build(head, TAIL | {"pass_ms": {1: 2, 4096: 2}, "replicas": 2}, acceptance=0.8)
        run = play(models, poisson(10, 200, 1000, 100), 200, period_s=2)
        assert mean(request.per_token_s <= 0.05 for request in run.requests) > 0.9
        return running(run, "head", 190)

    assert replicas("ordinary") < replicas("off")


def test_a_cluster_gives_out_no_more_gpus_than_it_has():
    head = HEAD | {"replicas": {"max": 9, "target_requests": 1, "up_delay_s": 0}, "start_s": 1}
    models = build(head, TAIL | {"replicas": {"min": 0, "max": 1, "policy": "stock"}})
    arrivals = [Arrival(0, "head", 1, 3000)] * 9 + [Arrival(10, "tail", 1, 10)]
    run = play(models, arrivals, gpus=3)
    assert max(sum(m.total for m in each.models.values()) for each in run.snapshots) == 3
    assert "no GPU" in run.requests[-1].error
    with pytest.raises(ConfigError, match="starts with 1 GPUs"):
        play(models, arrivals, gpus=0.5)


def test_the_example_policies_steer_a_simulated_fleet_and_each_decision_is_recorded():
    scaling = {"max": 3, "up_delay_s": 2, "policy": "examples.policies:keep_a_spare"}
    models = build(HEAD | {"replicas": scaling, "start_s": 1}, TAIL)
    run = play(models, [Arrival(0, "head", 1, 1000)] * 2, placement="examples.policies:one_each")
    assert [(each.subject, each.reason) for each in run.decisions[:2]] == [
        ("head goes from 1 to 2 replica(s)", "examples.policies:keep_a_spare chose 2"),
        ("tail#0 drafts for head#0", "chosen by examples.policies:one_each"),
    ]
    with pytest.raises(ConfigError, match="cannot be imported: ModuleNotFoundError"):
        play(models, [Arrival(0, "head", 1, 10)], placement="nowhere:place")
