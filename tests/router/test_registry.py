import json
from dataclasses import dataclass, field

import pytest

from spectre_ray.channel.lease import Address
from spectre_ray.controller.breaker import BreakerState
from spectre_ray.controller.policy import Mode, Policy
from spectre_ray.router.meter import Meter
from spectre_ray.router.overrides import Overrides
from spectre_ray.router.registry import SETTLE_S, Registry
from spectre_ray.router.reports import REPORT_PERIOD_S, REPORT_TTL_S, Load, Orders, Profile, Report
from spectre_ray.router.scaling import Demand, Pool
from spectre_ray.router.view import fleet_status
from spectre_ray.speculation.settings import Borrowing
from spectre_ray.worker.commands import Assign
from spectre_ray.worker.status import Borrowed, Status, Tally, Totals
from tests.router.profiles import profile


@dataclass
class Replica:
    """Follows its orders at once, and reports what it holds."""

    profile: Profile
    requests: float = 0
    obeys: bool = True
    found: dict = field(default_factory=dict)  # fields of `Borrowed`, by drafter
    meter: Meter = field(default_factory=lambda: Meter(0))
    orders: Orders = field(default_factory=lambda: Orders(Assign(Policy.HYBRID), Overrides()))

    def report(self, now):
        id_, assign = self.profile.id, self.orders.assign
        lent = list(assign.lend) if self.obeys else []
        tcp = f"tcp://{id_}" if any(lease.transport == "tcp" for lease in lent) else None
        status = Status(
            address=Address(f"ipc://{id_}", tcp, f"key-of-{id_}"),
            running=2,
            waiting=1,
            kv_blocks_used=7,
            draft_sessions=3,
            lent_s=0,
            policy=assign.policy,
            mode=Mode.PARALLEL,
            pass_s=0.1,
            rollback_ratio=0.5,
            r_star=0.4,
            totals=Totals(),
            borrowed=[self._borrowed(lease) for lease in assign.borrow],
            lent=lent,
        )
        requests = self.meter.hold(self.requests, now)
        load = Load(requests, sustained_requests=requests)
        return Report(self.profile, load, status, self.orders.overrides)

    def _borrowed(self, lease):
        usual = {
            "sessions": 1,
            "breaker": BreakerState.CLOSED,
            "tally": Tally(),
            "drafted_rows": 0,
            "accepted_length": 3.0,
            "draft_step_s": 0.008,
            "idle_s": 0.0,
        }
        return Borrowed(lease, **usual | self.found.get(lease.drafter, {}))


class Fleet:
    def __init__(self, *replicas):
        profiles = [profile(r) if isinstance(r, str) else r for r in replicas]
        self.replicas = {p.id: Replica(p) for p in profiles}
        self.registry, self.now = Registry(), 0.0

    def __getitem__(self, id_):
        return self.replicas[id_]

    def run(self, seconds=SETTLE_S + 4 * REPORT_PERIOD_S):
        for _ in range(round(seconds / REPORT_PERIOD_S)):
            for replica in self.replicas.values():
                self.now += REPORT_PERIOD_S / len(self.replicas)
                orders = self.registry.report(replica.report(self.now), self.now)
                replica.orders = orders or replica.orders
        return self

    def drafters(self, target):
        return {lease.drafter for lease in self[target].orders.assign.borrow}

    def orders(self):
        return [replica.orders for replica in self.replicas.values()]

    def stays_undisturbed(self, seconds):
        before, ticks = self.orders(), round(seconds / REPORT_PERIOD_S)
        return all(self.run(REPORT_PERIOD_S).orders() == before for _ in range(ticks))


def test_a_target_is_offered_a_lease_only_once_the_drafter_holds_it():
    fleet = Fleet("1.7b", "135m")
    fleet["135m"].obeys = False
    (lent,) = fleet.run()["135m"].orders.assign.lend
    assert not fleet.drafters("1.7b")
    assert fleet_status(fleet.registry, fleet.now)["pairings"] == []

    fleet["135m"].obeys = True
    (borrowed,) = fleet.run()["1.7b"].orders.assign.borrow
    assert borrowed.id == lent.id
    assert (borrowed.target_key, borrowed.drafter_key) == ("key-of-1.7b", "key-of-135m")


@pytest.mark.parametrize(("node", "transport"), [("here", "ipc"), ("there", "tcp")])
def test_the_transport_follows_the_node(node, transport):
    (lease,) = Fleet("1.7b", profile("135m", node=node)).run()["1.7b"].orders.assign.borrow
    assert (lease.transport, lease.endpoint) == (transport, f"{transport}://135m")


@pytest.mark.parametrize("holder", [None, "first"], ids=["own", "joined"])
def test_an_allow_list_does_not_admit_another_applications_model_of_that_name(holder):
    fleet = Fleet(
        profile("1.7b", drafters=frozenset({"135m"})),
        profile("135m-real", joined_from=holder, node="there"),
        profile("135m-namesake", joined_from="second"),
    )
    assert fleet.run().drafters("1.7b") == {"135m-real"}
    assert "135m-namesake" not in fleet.registry.reports


def test_the_fleets_own_name_is_kept_for_it_while_its_model_sleeps():
    fleet = Fleet(
        "1.7b", profile("135m", joined_from="extra"), profile("360m", joined_from="extra")
    )
    fleet.registry = Registry(own_models=["1.7b", "135m"])
    assert fleet.run().drafters("1.7b") == {"360m"}


def test_a_silent_drafter_expires_and_is_replaced():
    fleet = Fleet("1.7b", "360m", "135m").run()
    del fleet.replicas["135m"]
    assert fleet.run(REPORT_TTL_S - 1).drafters("1.7b") == {"135m"}
    assert fleet.run(3).drafters("1.7b") == {"360m"}
    assert "135m" not in fleet.registry.reports


def test_a_target_that_leaves_frees_its_drafter_at_once():
    fleet = Fleet("1.7b", "135m").run()
    assert fleet["135m"].orders.assign.lend
    del fleet.replicas["1.7b"]
    fleet.registry.leave("1.7b", fleet.now)
    assert not fleet.run(REPORT_PERIOD_S)["135m"].orders.assign.lend


def test_a_new_router_rebuilds_leases_and_overrides_without_disturbing_anyone():
    fleet = Fleet("1.7b-a", "1.7b-b", "135m-a", profile("135m-b", node="there"), "135m-c")
    overrides = Overrides().changed("cordon", "135m-c", None)
    fleet.registry.overrides = overrides.changed("policy", "1.7b", Policy.ORDINARY)
    old = fleet.run().registry
    assert len(old.leases) == 2
    assert fleet["1.7b-a"].orders.assign.policy is Policy.ORDINARY

    fleet.registry = Registry()
    assert fleet.stays_undisturbed(10)
    assert (fleet.registry.leases, fleet.registry.overrides) == (old.leases, old.overrides)


def test_a_replica_with_stale_overrides_is_brought_up_to_date():
    fleet = Fleet("1.7b", "135m")
    fleet["1.7b"].orders = Orders(Assign(Policy.OFF), Overrides(revision=2, paused=True))
    fleet["135m"].orders = Orders(Assign(Policy.HYBRID), Overrides(revision=1))
    assert fleet.run()["135m"].orders.overrides == Overrides(revision=2, paused=True)


def test_a_paused_model_is_told_to_decode_plainly():
    fleet = Fleet("1.7b", "135m").run()
    fleet.registry.overrides = fleet.registry.overrides.changed("pause", "1.7b", None)
    policies = [fleet.run()[name].orders.assign.policy for name in ("1.7b", "135m")]
    assert policies == [Policy.OFF, Policy.AUTO]


def test_drafters_follow_the_load_within_five_seconds_and_steady_load_changes_no_lease():
    fleet = Fleet("1.7b-a", "1.7b-b", "135m-a", "135m-b").run()
    for busy, idle in [("1.7b-a", "1.7b-b"), ("1.7b-b", "1.7b-a")] * 2:
        fleet[busy].requests, fleet[idle].requests = 4, 0
        assert fleet.run(5).drafters(busy) == {"135m-a", "135m-b"}
        fleet.run(5)
        assert not fleet.drafters(idle)
        assert fleet.stays_undisturbed(30)


@pytest.mark.parametrize(
    ("policy", "found", "drafter"),
    [
        (Policy.HYBRID, {"accepted_length": 1.1, "drafted_rows": 10}, "135m"),
        (Policy.HYBRID, {"accepted_length": 1.1, "drafted_rows": 1000}, "360m"),
        (Policy.AUTO, {"acceptance": 0.1, "judged_tokens": 10}, "135m"),
        (Policy.AUTO, {"acceptance": 0.1, "judged_tokens": 40}, "360m"),
        (Policy.AUTO, {"acceptance": 0.8, "judged_tokens": 900, "accepted_length": 1.1}, "135m"),
    ],
)
def test_poor_acceptance_counts_only_over_enough_drafts(policy, found, drafter):
    fleet = Fleet(profile("1.7b", borrowing=Borrowing(policy)), "360m", "135m").run()
    fleet["1.7b"].found["135m"] = found
    assert fleet.run().drafters("1.7b") == {drafter}


def test_a_drafter_that_trips_the_breaker_is_replaced_and_later_tried_again():
    fleet = Fleet("1.7b", "360m", "135m").run()
    fleet["1.7b"].found["135m"] = {"breaker": BreakerState.OPEN, "breaker_cause": "it was late"}
    assert fleet.run().drafters("1.7b") == {"360m"}
    assert latest(fleet, "unpaired") == ("135m no longer drafts for 1.7b", "it was late")
    fleet["1.7b"].found.clear()
    assert fleet.run(30).drafters("1.7b") == {"360m"}
    assert fleet.run(40).drafters("1.7b") == {"135m"}


@pytest.mark.parametrize(
    ("share", "node", "shares"), [(1, "here", True), (0.5, "here", False), (1, "there", False)]
)
def test_a_lease_says_whether_its_ends_share_cores(share, node, shares):
    fleet = Fleet(profile("1.7b", core_share=share), profile("135m", core_share=share, node=node))
    (lease,) = fleet.run()["1.7b"].orders.assign.borrow
    assert lease.shares_cores is shares


def test_the_status_has_the_public_fields_and_the_reasons():
    fleet = Fleet("1.7b", "135m", profile("360m", vocabulary="other")).run()
    status = json.loads(json.dumps(fleet_status(fleet.registry, fleet.now)))
    target, _, stranger = status["replicas"]
    (pairing,) = status["pairings"]
    identity = {"id": "1.7b", "model": "1.7b", "pid": 1, "node": "here"}
    load = {"running": 2, "waiting": 1, "kv_blocks_used": 7, "draft_sessions": 3}
    ends = {"target": "1.7b", "drafter": "135m", "transport": "ipc", "mode": "parallel"}
    figures = {"gamma": 16, "rollback_ratio": 0.5, "r_star": 0.4, "accepted_length": 3.0}
    assert target.items() >= (identity | load).items()
    assert pairing.items() >= (ends | figures).items()
    assert "ahead of load" in pairing["reason"]
    assert "another vocabulary" in stranger["unpaired_reason"]


def test_an_open_breaker_is_noted_once_with_its_cause_and_its_pairing_is_off():
    fleet = Fleet("1.7b", "135m").run()
    tripped = {"breaker": BreakerState.OPEN, "breaker_cause": "late", "off_reason": "it is open"}
    fleet["1.7b"].found["135m"] = tripped
    status = fleet_status(fleet.run().registry, fleet.now)
    (pairing,) = status["pairings"]
    assert (pairing["mode"], pairing["breaker_cause"]) == ("off", "late")
    assert [each["reason"] for each in status["decisions"] if each["kind"] == "tripped"] == ["late"]


def test_a_drafter_that_has_not_been_asked_yet_is_not_shown_with_its_targets_ratios():
    fleet = Fleet("1.7b", "135m")
    fleet["1.7b"].found["135m"] = {"idle_s": None}
    (pairing,) = fleet_status(fleet.run().registry, fleet.now)["pairings"]
    assert (pairing["rollback_ratio"], pairing["r_star"]) == (None, None)


def test_the_status_gives_away_no_lease_id_key_or_endpoint():
    registry = Fleet("1.7b", "135m").run().registry
    (lease,) = registry.leases.values()
    text = json.dumps(fleet_status(registry, 0))
    assert not [secret for secret in (lease.id, "key-of", "ipc://") if secret in text]


def latest(fleet, kind):
    decisions = fleet_status(fleet.registry, fleet.now)["decisions"]
    return next((each["subject"], each["reason"]) for each in decisions if each["kind"] == kind)


def test_the_journal_says_why_a_pairing_ended():
    fleet = Fleet("1.7b-a", "1.7b-b", "135m").run()
    fleet["1.7b-b"].requests = 4
    ended = "135m no longer drafts for 1.7b-a", "1.7b-b needs the drafter more"
    assert latest(fleet.run(5), "unpaired") == ended
    fleet["135m"].requests = 20
    assert latest(fleet.run(5), "unpaired")[1] == "the drafter is busy with its own users"
    del fleet.replicas["135m"]
    assert latest(fleet.run(5), "left") == ("135m has left", "it has stopped reporting")


def test_a_router_that_is_still_listening_demands_nothing_and_forgets_a_silent_pool():
    fleet = Fleet("1.7b").run(1)
    fleet.registry.announce([Pool(profile("135m"), 1)], fleet.now)
    assert fleet.registry.demands(fleet.now) is None
    assert fleet.run().registry.demands(fleet.now) == {"135m": Demand()}
    (replica,) = fleet_status(fleet.registry, fleet.now)["replicas"]
    assert "135m could draft, but is asleep" in replica["unpaired_reason"]
    assert fleet.run(20).registry.demands(fleet.now) == {}
