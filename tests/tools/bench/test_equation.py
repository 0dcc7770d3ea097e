import msgspec
import pytest

from spectre_ray.speculation.ledger import Totals
from spectre_ray.tools.bench.equation import RoundCosts, Rounds, predict, solve, totals_between
from spectre_ray.tools.status import ReplicaStatus
from tests.tools.bench.mock_server import replica_status

COSTS = RoundCosts(target_pass_s=0.5, draft_step_s=0.125, accepted_length=3, rollback_ratio=0.25)


@pytest.mark.parametrize(
    ("policy", "expected"), [("ordinary", 3), ("parallel", 5), ("hybrid", 4.8), ("auto", None)]
)
def test_each_policy_predicts_by_its_own_equation(policy, expected):
    assert predict(policy, 5, COSTS) == expected


def test_only_concurrency_one_gets_a_prediction():
    rounds = Rounds("ordinary", 5, COSTS)
    assert solve(rounds, 1, measured=1.5).measured_over_predicted == 0.5
    assert solve(rounds, 2, measured=1.5).predicted_tokens_per_s is None


def replicas(**rounds):
    found = [replica_status(id_, "m", totals={"rounds": count}) for id_, count in rounds.items()]
    return msgspec.convert(found, list[ReplicaStatus])


def test_growth_is_summed_over_old_and_new_replicas():
    assert totals_between(replicas(a=5), replicas(a=7, b=4)) == Totals(rounds=6)


@pytest.mark.parametrize("after", [replicas(a=4), replicas(b=9)])
def test_a_restarted_or_lost_replica_voids_the_counters(after):
    assert totals_between(replicas(a=5), after) is None
