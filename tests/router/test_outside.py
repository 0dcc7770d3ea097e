"""A target outside the fleet is placed like any other, and believed only about itself."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import to_builtins
from msgspec.structs import replace

from spectre_ray.channel.messages import PROTOCOL_VERSION
from spectre_ray.controller.policy import Policy
from spectre_ray.router.custom import admitted
from spectre_ray.router.outside import (
    Description,
    OutsideReport,
    as_report,
    read_report,
)
from spectre_ray.router.reports import REPORT_PERIOD_S, REPORT_TTL_S, Grant
from spectre_ray.router.scaling import Pool
from spectre_ray.router.snapshot import Pair
from spectre_ray.router.view import fleet_status
from spectre_ray.speculation.ledger import Account
from tests.router.profiles import WEIGHT_BYTES, profile
from tests.router.test_registry import Fleet, Replica

ABOUT = Description(
    "guest",
    "smollm2",
    True,
    1,
    WEIGHT_BYTES["1.7b"],
    8192,
    0,
    None,
    5,
    Policy.HYBRID,
    None,
    PROTOCOL_VERSION,
)
GRANT = Grant("team", None, 64, 8)


class Guest:
    """Reports in JSON, which `forge` may change."""

    def __init__(self, fleet, requests=0, grant=GRANT, public_key="k" * 40, **about):
        self.fleet, self.grant, self.public_key = fleet, grant, public_key
        self.about, self.forge = replace(ABOUT, **about), lambda body: None
        self.state = Replica(profile("1.7b"), requests)

    def body(self):
        own = self.state.report(self.fleet.now)
        status = replace(own.status, accounts={"135m": Account(self.fleet.now, 1)})
        body = json.loads(json.dumps(to_builtins(OutsideReport(1, self.about, own.load, status))))
        body["status"]["address"]["public_key"] = self.public_key
        return body

    def report(self):
        self.forge(body := self.body())
        report = as_report(read_report(body), self.grant, WEIGHT_BYTES)
        self.id = report.profile.id
        if assign := self.fleet.registry.report_outside(report, self.fleet.now):
            self.state.orders = replace(self.state.orders, assign=assign)

    def run(self, seconds=5):
        for _ in range(round(seconds / REPORT_PERIOD_S)):
            self.fleet.run(REPORT_PERIOD_S)
            self.report()
        return self

    @property
    def leases(self):
        return self.state.orders.assign.borrow


def test_a_fleet_of_tails_alone_lends_over_tcp_within_the_keys_limit():
    guest = Guest(Fleet("135m")).run()
    (lease,) = guest.leases
    assert (lease.endpoint, lease.target_key) == ("tcp://135m", guest.public_key)
    assert (lease.is_outside, lease.max_sessions) == (True, 64)
    status = fleet_status(guest.fleet.registry, guest.fleet.now)
    assert [(each["target"], each["drafter"]) for each in status["pairings"]] == [
        (guest.id, "135m")
    ]
    assert [each["device"] for each in status["replicas"]] == ["cpu", "outside"]
    assert status["savings"]["hour"]["lines"][0]["model"] == "guest"


def test_a_new_limit_for_its_key_applies_at_once():
    guest = Guest(Fleet("135m"), requests=4).run()
    guest.grant = replace(GRANT, max_sessions=3)
    assert [lease.max_sessions for lease in guest.run().leases] == [3]


def test_its_drafter_is_taken_back_for_its_own_users_and_when_it_falls_silent():
    guest = Guest(fleet := Fleet("135m"), requests=4).run()
    fleet["135m"].requests = 100
    assert not guest.run().leases
    fleet["135m"].requests = 0
    assert guest.run().leases
    assert not fleet.run(REPORT_TTL_S + 1)["135m"].orders.assign.lend
    assert any("key is being refused" in each.reason for each in fleet.registry.journal.decisions)


def test_it_keeps_its_lease_through_a_restart_of_the_router():
    guest = Guest(fleet := Fleet("135m"), requests=4).run()
    before, fleet.registry = guest.leases, type(fleet.registry)()
    assert guest.run().leases == before


def test_a_busy_one_wakes_a_drafter():
    guest = Guest(fleet := Fleet(profile("360m", vocabulary="other"))).run()
    for guest.state.requests, least in ((0, 0), (8, 1)):
        guest.run()
        fleet.registry.announce([Pool(profile("135m"), most=2)], fleet.now)
        assert fleet.registry.demands(fleet.now)["135m"].least == least


def test_no_load_that_it_claims_gets_it_a_second_drafter():
    guest = Guest(fleet := Fleet("135m-a", "135m-b", "135m-c"), requests=1e9).run()
    assert len(guest.leases) == 1
    snapshot = fleet.registry.snapshot(fleet.now)
    assert snapshot.loads[guest.id].requests == GRANT.max_sessions
    chosen = [Pair(guest.id, "135m-a"), Pair(guest.id, "135m-b")]
    assert list(admitted(snapshot, chosen, (), "mine:place").pairings) == chosen[:1]


def test_the_fleets_own_busy_target_comes_before_any_number_of_outsiders():
    fleet = Fleet("1.7b", "135m")
    asked = {"drafters": frozenset({"135m", "1.7b"})}
    guests = [Guest(fleet, 64, public_key=f"{number:40}", **asked) for number in range(6)]
    for fleet["1.7b"].requests, shares in ((0, 4), (1, 3)):
        for _ in range(12):
            fleet.run(REPORT_PERIOD_S)
            for guest in guests:
                guest.report()
        assert sum(lease.drafter == "135m" for guest in guests for lease in guest.leases) == shares
    assert fleet.drafters("1.7b") == {"135m"}


def test_it_borrows_only_the_models_of_its_key_and_those_that_admit_it():
    fleet = Fleet("135m", "360m")
    (lease,) = Guest(fleet, 4, replace(GRANT, drafters=frozenset({"360m"}))).run().leases
    assert lease.drafter == "360m"
    assert not Guest(Fleet(profile("135m", targets=frozenset({"1.7b"}))), 4).run().leases


def test_it_never_drafts_however_small_it_says_it_is():
    fleet = Fleet("1.7b")
    fleet["1.7b"].requests = 4
    Guest(fleet, weight_bytes=1).run()
    assert not fleet.registry.leases


def test_it_cannot_speak_for_anothers_lease():
    guest = Guest(fleet := Fleet("1.7b", "135m-a", "135m-b")).run()
    theirs = to_builtins(fleet["1.7b"].report(fleet.now).status.borrowed[0]) | {"breaker": "open"}
    guest.forge = lambda body: body["status"].update(borrowed=[theirs], lent=[theirs["lease"]])
    status = fleet.registry.reports[guest.run().id].status
    assert (status.borrowed, status.lent) == ([], [])
    assert not fleet.registry.snapshot(fleet.now).failing


def test_another_key_can_take_neither_its_name_nor_its_id():
    guest = Guest(fleet := Fleet("135m")).run()
    with pytest.raises(ValueError, match="'guest' is taken"):
        Guest(fleet, grant=replace(GRANT, key="other"), public_key=guest.public_key).report()


def test_a_key_has_a_limited_number_of_targets():
    fleet = Fleet("135m")
    for number in range(GRANT.max_targets):
        Guest(fleet, public_key=f"{number:40}").report()
    with pytest.raises(ValueError, match="max_servers of 8"):
        Guest(fleet).report()


def figures(value, path=()):
    if isinstance(value, dict | list):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from figures(each, (*path, key))
    elif path[0] in ("load", "status") and type(value) in (int, float):
        yield path


@given(st.data())
def test_no_figure_of_its_own_breaks_the_status_or_scaling(data):
    guest = Guest(fleet := Fleet("135m"), requests=4).run(4)
    guest.state.found = {"135m": {"drafted_rows": 500, "acceptance": 0.5, "judged_tokens": 500}}
    extremes = st.sampled_from([0, -1, 5e-324, 10**400, -(10**400), 1])
    changes = {path: data.draw(extremes) for path in figures(guest.body())}

    def forge(body):
        for (*steps, last), figure in changes.items():
            place = body
            for step in steps:
                place = place[step]
            place[last] = figure

    guest.forge = forge
    guest.report()
    fleet.registry.announce([Pool(profile("360m"), most=2)], fleet.now)
    fleet.registry.decide(fleet.now)
    assert fleet.registry.demands(fleet.now).keys() == {"360m"}
    assert guest.id in json.dumps(fleet_status(fleet.registry, fleet.now), allow_nan=False)


@pytest.mark.parametrize(
    ("forge", "cause"),
    [
        (lambda body: body.update(version=2), "version"),
        (lambda body: body["description"].update(name="a\nb"), "printable"),
        (lambda body: body["description"].update(name="a" * 65), "name"),
        (lambda body: body["description"].update(weight_bytes=0), "weight_bytes"),
        (lambda body: body["status"]["address"].update(public_key="short"), "public key"),
        (lambda body: body.pop("load"), "load"),
    ],
)
def test_a_bad_report_is_refused_with_its_cause(forge, cause):
    forge(body := Guest(Fleet("135m")).body())
    with pytest.raises(ValueError, match=cause):
        read_report(body)
