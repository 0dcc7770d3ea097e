"""Speculation changes the speed, never the answer."""

import pytest

from spectre_ray.controller.policy import Policy
from spectre_ray.engine.request import Request, Sampling
from tests.support.memory_fleet import make_engine, paired

POLICIES = [Policy.ORDINARY, Policy.PARALLEL, Policy.HYBRID]


def requests(count):
    """Greedy and seeded ones by turns, the last of them seeded."""
    samplings = Sampling(), Sampling(0.8, top_p=0.9, top_k=40, seed=7)
    return [
        Request(
            f"r{i}",
            list(range(10 + i, 20 + 9 * i)),
            40,
            samplings[(count - i) % 2],
            ignore_eos=True,
        )
        for i in range(count)
    ]


@pytest.mark.parametrize("batch", [1, 8])
@pytest.mark.parametrize("drafter", ["tiny", "fair", "poor"])
@pytest.mark.parametrize("policy", POLICIES)
def test_every_policy_gives_the_tokens_of_plain_decoding(
    request, tiny, expected, policy, drafter, batch
):
    drafter_engine = make_engine(request.getfixturevalue(drafter))
    fleet, target, _ = paired(make_engine(tiny), drafter_engine, policy=policy)
    target.submit(*requests(batch))
    fleet.run()

    for each in requests(batch):
        assert fleet.answer(each.id).tokens == expected(each).tokens
    usages = [fleet.answer(each.id).usage for each in requests(batch)]
    drafted, accepted = sum(u.drafted for u in usages), sum(u.accepted for u in usages)
    if drafter == "tiny":
        assert accepted == drafted > 0
    elif drafter == "fair":
        assert 0 < accepted < drafted
    else:
        assert target.status.totals.rollbacks > 0.8 * target.status.totals.rows > 0
