import msgspec
import pytest

from spectre_ray.tools.status import DecisionStatus, FleetStatus
from spectre_ray.tools.traffic.driver import DecisionLog, state_of
from spectre_ray.tools.traffic.figures import Economics, RunFigures, over_time
from spectre_ray.tools.traffic.record import (
    FleetState,
    Outcome,
    PairingCount,
    ReplicaCounts,
    TokenPrice,
)
from spectre_ray.tools.traffic.tables import compare_runs, titled
from tests.tools.bench.mock_server import fleet_status, model_status, replica_status
from tests.tools.traffic.runs import request, run, three_ways


def test_a_good_request_is_answered_and_meets_both_times():
    requests = [
        request(0, first_token_s=1, per_token_s=0.1),
        request(1, per_token_s=None),
        request(2, first_token_s=1.5),
        request(3, per_token_s=0.11),
        request(4, outcome=Outcome.REFUSED),
        request(5, outcome=Outcome.CUT),
    ]
    figures = RunFigures(run(requests))
    assert (figures.fleet.good, figures.fleet.good_share, figures.held) == (2, 0.4, False)
    assert (figures.fleet.goodput_per_s, figures.fleet.good_tokens_per_s) == (2 / 80, 1000 / 80)
    assert figures.fleet.first_token_s.p50 == 0.75
    assert figures.replica_seconds is None


def test_replicas_cost_in_every_state_and_through_a_gap():
    snapshots = [
        FleetState(0, {"big": ReplicaCounts(running=1)}),
        FleetState(
            30, {"big": ReplicaCounts(running=1, starting=2)}, [PairingCount("big", "small", 2)]
        ),
        FleetState(40, None),
        FleetState(60, {"big": ReplicaCounts(stopping=1), "small": ReplicaCounts(running=1)}),
    ]
    record = run([request(10), request(49, first_token_s=2), request(50)], snapshots)
    figures = RunFigures(record)
    assert figures.replica_seconds_by_model == {"big": 30 + 3 * 30 + 40, "small": 40}
    assert (figures.replica_seconds, figures.pairing_seconds, figures.unobserved_s) == (200, 60, 20)
    assert figures.peak_replicas == {"big": 3, "small": 1}
    first, second = over_time(record, 50)
    assert (first.arrivals_per_s, first.service.goodput_per_s) == (2 / 50, 1 / 50)
    assert (first.replica_seconds, second.replica_seconds) == (
        {"big": 90, "small": 0},
        {"big": 70, "small": 40},
    )


def test_the_tail_earns_and_is_charged_while_it_stays_awake():
    revenue = 3 * (1000 * 1 + 500 * 4) / 1e6 + 500 * 2 / 1e6
    plain, dedicated, lending = map(Economics, three_ways())
    for economics, gpu_s, drafting_s, idle_s in [
        (plain, 420, 0, 4 * 70 + 10),
        (dedicated, 520, 100, 4 * 70 + 10),
        (lending, 500, 90, 4 * 70),
    ]:
        assert economics.on_gpus
        assert economics.device_hours == pytest.approx(gpu_s / 3600)
        assert economics.drafting_only_hours == pytest.approx(drafting_s / 3600)
        assert economics.idle_hours == pytest.approx(idle_s / 3600)
        assert economics.revenue_per_device_1000_s == pytest.approx(revenue / gpu_s * 1000)
    assert plain.good_revenue == pytest.approx(0.004)
    assert [RunFigures(each).held for each in three_ways()] == [False, True, True]


def test_on_cpus_a_replica_is_a_device_and_overlapping_requests_count_once():
    economics = Economics(
        run([request(0), request(5)], [FleetState(0, {"big": ReplicaCounts(running=2)})])
    )
    assert not economics.on_gpus
    assert (economics.device_hours, economics.idle_hours) == (200 / 3600, 2 * 85 / 3600)
    assert economics.revenue is None


def test_a_failed_or_unpriced_request_earns_nothing():
    requests = [request(0), request(1, outcome=Outcome.TIMEOUT), request(2, "small")]
    named = Economics(run(requests, prices={"big": TokenPrice(output=2)}))
    assert (named.revenue, named.unpriced) == (0.001, ["small"])
    rest = Economics(run(requests, prices={"big": TokenPrice(output=0), "*": TokenPrice(output=6)}))
    assert (rest.revenue_by_model, rest.unpriced) == ({"big": 0, "small": 0.003}, [])


def state(at_s, **parts):
    return state_of(msgspec.convert(fleet_status(**parts), FleetStatus), at_s)


def test_a_status_is_counted_by_model():
    counts = {"running": 2, "starting": 1, "stopping": 3, "gpus": 0.5}
    replicas = [replica_status(*each) for each in [("a", "big"), ("b", "big"), ("c", "small")]]
    pairings = [{"target": target, "drafter": "c"} for target in ("a", "b", "gone")]
    found = state(3, replicas=replicas, models=[model_status("big", **counts)], pairings=pairings)
    assert found == FleetState(
        3, {"big": ReplicaCounts(**counts)}, [PairingCount("big", "small", 2)]
    )


def test_a_run_is_labelled_emulated_if_its_fleets_status_was():
    emulated = run(
        [request(0)], [state(0, replicas=[replica_status("a", "big", device="emulated")])]
    )
    columns = compare_runs([emulated, run([request(0)], label="real")])

    assert [column.name for column in columns] == ["run (emulated)", "real"]
    assert titled("Cost", columns[:1]) == "Cost (emulated)"
    assert titled("Cost", columns) == "Cost (partly emulated)"


def test_each_decision_is_logged_once_across_a_gap_and_a_restart_of_the_router():
    log = DecisionLog()
    for at_s, numbers in {0: [2, 1], 1: [3, 2, 1], 3: [3, 2], 4: [7, 6], 5: [1]}.items():
        log.read([DecisionStatus(n, 0.5, "paired", f"#{n}", "") for n in numbers], at_s)
    assert [(each.at_s, each.subject) for each in log.decisions] == [
        (0.5, "#3"),
        (3.5, "2 decision(s)"),
        (3.5, "#6"),
        (3.5, "#7"),
        (4.5, "#1"),
    ]
