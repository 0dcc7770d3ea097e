"""What `auto` counts for a request, and what it keeps of one."""

import weakref

import pytest

from spectre_ray.channel.messages import Open
from spectre_ray.controller.policy import Policy
from spectre_ray.engine.request import Sampling
from spectre_ray.speculation.settings import Borrowing
from spectre_ray.worker.commands import Cancel
from tests.support.memory_fleet import make_engine, make_request, paired

LOOPING = Sampling(1.0, logit_bias={50: 30.0, 51: 30.0})


@pytest.fixture
def pair(tiny, fair):
    return paired(make_engine(tiny), make_engine(fair), policy=Policy.AUTO)


def test_auto_is_the_default_policy():
    assert Borrowing().policy is Policy.AUTO


@pytest.mark.usefixtures("eager_auto")
def test_copies_are_counted_apart_from_a_drafters_tokens(pair):
    fleet, target, _ = pair
    target.submit(make_request(max_tokens=100, sampling=LOOPING))
    fleet.run()

    rows = [row for [row] in target.plans]
    kept = [len(output.tokens) - 1 for output in fleet.outputs["r0"]]
    accepted = sum(min(count, row.drafted) for count, row in zip(kept, rows, strict=True))
    usage, totals = fleet.answer("r0").usage, target.status.totals
    assert any(row.drafted and row.copied for row in rows)
    assert usage.rounds == sum(bool(row.draft) for row in rows)
    assert usage.drafted == sum(row.drafted for row in rows)
    assert usage.copied == totals.copied == sum(row.copied for row in rows)
    assert usage.accepted == totals.accepted == accepted > 0
    assert usage.copied_accepted == totals.copied_accepted == sum(kept) - accepted > 0
    assert totals.drafted_rows == sum(row.drafted > 0 for row in rows)


@pytest.mark.usefixtures("eager_auto")
def test_a_request_that_declines_speculation_gets_no_draft_and_no_copy(pair):
    fleet, target, _ = pair
    requests = [make_request(n, sampling=LOOPING, speculation=bool(n)) for n in range(2)]
    target.submit(*requests)
    fleet.run()

    assert not any(row.draft for plan in target.plans for row in plan if row.request == "r0")
    assert [message.tokens.tolist() for message in fleet.messages(Open)] == [requests[1].prompt]
    assert min(fleet.answer("r1").usage.drafted, fleet.answer("r1").usage.copied) > 0


@pytest.mark.parametrize("ending", ["finished", "cancelled", "finished under another policy"])
def test_nothing_holds_a_request_once_it_has_ended(pair, ending):
    fleet, target, drafter = pair
    target.submit(*(make_request(n, sampling=LOOPING) for n in range(3)))
    held = weakref.WeakSet(target.engine.generations.values())
    fleet.run_to("r0", 10)
    if ending == "cancelled":
        for n in range(3):
            target.worker.obey(Cancel(f"r{n}"))
    elif ending != "finished":
        target.worker.target.controller.policy = Policy.HYBRID
    fleet.run()
    fleet.idle(1)

    assert drafter.status.draft_sessions == drafter.status.kv_blocks_used == 0
    assert [generation.request.id for generation in held] == []
