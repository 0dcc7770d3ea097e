"""A fleet without keys goes by where a request comes from."""

import pytest

from spectre_ray.api.access import Keys
from tests.api.test_routes import COMPLETION, Script, serve

FOREIGN = {"Host": "other.example:8000"}
READS = ["/v1/models", "/fleet", "/fleet/page/main.js", "/fleet/status", "/health", "/health/live"]


def statuses(client, headers):
    responses = [client.get(path, headers=headers) for path in READS]
    responses.append(client.post("/v1/completions", json=COMPLETION, headers=headers))
    responses.append(client.post("/fleet/pause", json={}, headers=headers))
    return {response.status_code for response in responses}


@pytest.mark.parametrize("keys", [Keys(), Keys(admins=["a"])], ids=["no keys", "admins only"])
@pytest.mark.parametrize(
    "host",
    [
        "other.example:8000",
        "localhost.other.example",
        "127.0.0.1.other.example",
        "other.example@localhost",
        "localhost:80@other.example",
        "0.0.0.0:8000",
        "[::]:8000",
        "[",
        "",
    ],
)
def test_a_keyless_fleet_refuses_other_names_on_every_route(keys, host):
    assert statuses(serve(keys=keys), {"Host": host}) == {421}


def test_the_refusal_names_the_host_and_the_ways_out():
    message = serve().get("/v1/models", headers=FOREIGN).json()["error"]["message"]
    for part in ("other.example:8000", "localhost", "api_keys_env", "open_without_keys"):
        assert part in message


@pytest.mark.parametrize("host", ["localhost", "LocalHost:9000", "127.0.0.2:80", "[::1]:8000"])
def test_a_keyless_fleet_answers_loopback_names(host):
    assert statuses(serve(), {"Host": host}) == {200}


@pytest.mark.parametrize(
    ("keys", "key"),
    [(Keys(["u"], ["a"]), "a"), (Keys(admins=["a"]), "a"), (Keys(open_without_keys=True), "")],
)
def test_any_name_will_do_with_a_key_or_in_a_fleet_that_is_declared_open(keys, key):
    assert statuses(serve(keys=keys), FOREIGN | {"Authorization": f"Bearer {key}"}) == {200}


def test_a_probe_reaches_a_fleet_with_keys_by_its_pods_address():
    response = serve(keys=Keys(["u"])).get("/health/live", headers={"Host": "10.1.2.3:8000"})
    assert response.status_code == 200


@pytest.mark.parametrize("keys", [Keys(), Keys(open_without_keys=True)], ids=["closed", "open"])
@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://other.example", "Sec-Fetch-Site": "cross-site"}, 403),
        ({"Origin": "http://127.0.0.1:3000", "Sec-Fetch-Site": "same-site"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://127.0.0.1:8000"}, 200),
        ({"Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Origin": "https://app.example", "Sec-Fetch-Site": "cross-site"}, 200),
    ],
)
def test_only_its_own_page_and_listed_origins_post_to_a_keyless_fleet(keys, headers, status):
    client = serve(script := Script(), keys, cors=["https://app.example"])
    assert client.post("/fleet/pause", json={}, headers=headers).status_code == status
    assert client.post("/v1/completions", json=COMPLETION, headers=headers).status_code == status
    assert bool(script.jobs) == (status == 200)
