import json

import msgspec

from spectre_ray.router.view import fleet_status
from spectre_ray.tools.status import FleetStatus
from tests.router.test_outside import Guest
from tests.router.test_registry import Fleet


def test_the_tools_read_the_status_that_the_router_writes():
    fleet = Fleet("1.7b", "135m").run()
    body = json.dumps(fleet_status(fleet.registry, fleet.now) | {"models": []})  # the gateway's
    status = msgspec.json.decode(body, type=FleetStatus)

    assert [(pair.target, pair.drafter) for pair in status.pairings] == [("1.7b", "135m")]
    held = {(r.running, r.waiting, r.kv_blocks_used, r.draft_sessions) for r in status.replicas}
    assert held == {(2, 1, 7, 3)}
    assert "135m drafts for 1.7b" in [each.subject for each in status.decisions]


def test_they_read_it_with_an_outside_target_too():
    guest = Guest(fleet := Fleet("135m")).run()
    body = json.dumps(fleet_status(fleet.registry, fleet.now) | {"models": []})
    status = msgspec.json.decode(body, type=FleetStatus)

    assert {replica.id: replica.pid for replica in status.replicas} == {"135m": 1, guest.id: None}
