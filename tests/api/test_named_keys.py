"""What a named key may see and use."""

import pytest

from spectre_ray.api.access import Caller, Keys, digest
from spectre_ray.api.backend import Listing
from spectre_ray.api.job import AdapterSource
from spectre_ray.engine.request import Tenant
from tests.api.test_routes import CHAT, COMPLETION, Script, serve
from tests.support.templates import NO_TOOLS

NAMES = {
    "base": Listing("base", True),
    "alias": Listing("base", True),
    "tuned": Listing("base", True, AdapterSource("tuned", "/tuned")),
    "other": Listing("other", True),
}
BODIES = {
    "/v1/chat/completions": CHAT,
    "/v1/completions": COMPLETION,
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": CHAT | {"max_tokens": 3},
    "/v1/messages/count_tokens": CHAT,
    "/tokenize": COMPLETION,
    "/detokenize": {"tokens": [1]},
}


class Fleet(Script):
    async def models(self, unless_known=None):
        return NAMES

    async def query(self, model, question, *arguments):
        return {"count": 1}


def client_of(caller, fleet=None):
    keys = Keys(has_file=True)
    keys.named = {digest("secret"): caller}
    client = serve(fleet or Fleet(), keys)
    client.headers["x-api-key"] = "secret"
    return client


@pytest.mark.parametrize(
    ("models", "usable"),
    [
        (None, list(NAMES)),
        ({"base"}, ["base", "alias"]),
        ({"alias"}, ["alias"]),
        ({"tuned", "other", "gone"}, ["tuned", "other"]),
        (set(), []),
    ],
)
def test_to_a_limited_key_no_other_name_exists_on_any_route(models, usable):
    client = client_of(Caller(models=models))
    assert [card["id"] for card in client.get("/v1/models").json()["data"]] == usable
    for name in [*NAMES, "missing"]:
        responses = [client.get(f"/v1/models/{name}")]
        responses += [client.post(to, json=body | {"model": name}) for to, body in BODIES.items()]
        assert {each.status_code for each in responses} == {200 if name in usable else 404}
        if name not in usable:
            served = f"; this fleet serves {', '.join(usable)}" if usable else ""
            messages = {each.json()["error"]["message"] for each in responses}
            assert messages == {f"there is no model {name!r}{served}"}


@pytest.mark.parametrize(
    ("caller", "statuses"),
    [
        (Caller(models={"base"}), [403, 403]),
        (Caller(), [200, 403]),
        (Caller(is_admin=True), [200, 200]),
    ],
)
def test_who_may_read_and_change_the_fleet(caller, statuses):
    client = client_of(caller)
    responses = client.get("/fleet/status"), client.post("/fleet/pause", json={})
    assert [each.status_code for each in responses] == statuses


def test_a_stranger_gets_no_list_of_names_from_a_health_check():
    client = serve(Fleet(), Keys(has_file=True))
    assert client.get("/health/base").status_code == 200
    assert client.get("/health/x").json()["error"]["message"] == "there is no model 'x'"
    assert client.get("/v1/models").status_code == 401


def test_a_job_has_its_keys_share_and_its_requests_priority():
    client = client_of(Caller(Tenant("search", 16)), fleet := Fleet())
    for route in ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"):
        client.post(route, json=BODIES[route] | {"model": "base", "priority": -3})
    assert [(job.tenant, job.priority) for job in fleet.jobs] == [(Tenant("search", 16), -3)] * 4


@pytest.mark.parametrize("priority", ["high", 0.5, 2**63])
def test_a_priority_that_is_no_integer_is_refused_by_name(priority):
    response = serve().post("/v1/completions", json=COMPLETION | {"priority": priority})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "priority")


@pytest.mark.parametrize("route", list(BODIES)[:4])
def test_an_engine_gets_one_cache_salt_for_each_key_and_salt_of_its_own(model_with, route):
    model, salts = model_with(NO_TOOLS, keys=Keys(["one", "two"], ["admin"])), []
    recite = model.run
    model.run = lambda request: salts.append(request.cache_salt) or recite(request)
    for key, salt in [("one", ""), ("one", ""), ("two", ""), ("admin", ""), ("one", "a")]:
        body = BODIES[route] | {"model": "m", "cache_salt": salt}
        model.http.post(route, json=body, headers={"x-api-key": key}).raise_for_status()

    assert salts[0] == salts[1]
    assert len(set(salts)) == 4
