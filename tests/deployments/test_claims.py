"""One application holds each name, over a stand-in for Serve's status and Ray's store."""

import asyncio
from types import SimpleNamespace

import pytest
from ray import serve

from spectre_ray.api.backend import ReplicaLostError
from spectre_ray.config.validation import ConfigError
from spectre_ray.deployments import claims, directory
from spectre_ray.deployments.claims import claim
from spectre_ray.deployments.directory import Card, Directory
from spectre_ray.deployments.names import deployment_name
from spectre_ray.deployments.serve_state import ApplicationState, DeploymentState
from spectre_ray.router.reports import Profile


@pytest.fixture
def deploy(monkeypatch):
    applications, store, last = {}, {}, {}

    def put(key, value, overwrite, namespace):
        store[key] = value.encode() if overwrite else store.get(key, value.encode())

    ray_store = SimpleNamespace(
        _internal_kv_put=put, _internal_kv_get=lambda key, namespace: store.get(key)
    )
    monkeypatch.setattr(claims, "internal_kv", ray_store)
    for module in (claims, directory):
        monkeypatch.setattr(module, "read_applications", lambda: applications)
    monkeypatch.setattr(directory, "read_unlisted", lambda application, _: last.get(application))
    monkeypatch.setattr(serve, "get_deployment_handle", lambda _, application: application)

    def deploy(name, *models, status="RUNNING"):
        joins = None if name.startswith("fleet") else "fleet"
        card = Card(Profile("m", "m", "", 0, "", 1, 1), capacity=1, gpus=0)
        config = {"request_router_config": {"request_router_kwargs": card.as_router_kwargs()}}
        state = DeploymentState("HEALTHY", deployment_config=config)
        last[name] = state
        deployments = {deployment_name(model, joins): state for model in models}
        applications[name] = ApplicationState(status, deployments=deployments)

    deploy("fleet", "own")
    return deploy


def gets_prompts(model, known=None):
    known = known or Directory("fleet", ["own"])
    asyncio.run(known.refresh())
    return known.handle(model)


def test_a_model_in_an_application_of_its_own_is_the_fleets_and_serves_while_it_is_rebuilt(deploy):
    deploy("fleet:m", "m")
    deploy("extra", "m")
    known = Directory("fleet", [], fresh_s=0)
    with pytest.raises(ConfigError, match="and so has 'fleet'"):
        claim("fleet", "extra", ["m"])
    assert gets_prompts("m", known) == "fleet:m"

    deploy("extra")
    deploy("fleet:m", status="DEPLOYING")
    assert gets_prompts("m", known) == gets_prompts("m", Directory("fleet", ["m"])) == "fleet:m"
    deploy("fleet:m", "m", status="DELETING")
    with pytest.raises(ReplicaLostError):
        gets_prompts("m", known)


def test_a_joiner_cannot_take_the_name_of_one_of_the_fleets_own_models(deploy):
    deploy("extra", "new", "own")
    with pytest.raises(ConfigError, match="'extra' has a model named 'own', and so has 'fleet'"):
        claim("fleet", "extra", ["new", "own"])
    assert gets_prompts("own") == "fleet"

    deploy("fleet", status="DEPLOYING")
    with pytest.raises(ReplicaLostError):
        gets_prompts("own")


@pytest.mark.parametrize(("first", "second"), ["ab", "ba"])
def test_the_first_joiner_keeps_its_name_and_its_prompts(deploy, first, second):
    deploy(first, "m")
    claim("fleet", first, ["m"])
    deploy(second, "m")

    with pytest.raises(ConfigError, match=f"and so has '{first}'"):
        claim("fleet", second, ["m"])
    claim("fleet", first, ["m"])  # as its replica does when it is replaced
    assert gets_prompts("m") == first

    deploy(first, status="DEPLOYING")
    with pytest.raises(ConfigError, match=f"and so has '{first}'"):
        claim("fleet", second, ["m"])


@pytest.mark.parametrize(("models", "status"), [(["m"], "DELETING"), (["other"], "RUNNING")])
def test_a_name_is_free_once_its_holder_drops_it(deploy, models, status):
    deploy("a", "m")
    claim("fleet", "a", ["m"])
    deploy("a", *models, status=status)
    deploy("b", "m")
    claim("fleet", "b", ["m"])

    deploy("a", "m")
    with pytest.raises(ConfigError, match="and so has 'b'"):
        claim("fleet", "a", ["m"])


def test_a_joiner_fails_when_the_fleet_takes_its_name_later(deploy, monkeypatch):
    monkeypatch.setattr(claims, "_CLAIM_PERIOD_S", 0)
    monkeypatch.setattr(serve, "get_replica_context", lambda: SimpleNamespace(app_name="extra"))
    deploy("extra", "m")

    async def scenario():
        ingress = claims.Member.__new__(claims.Member)
        await ingress.__init__("fleet", ["m"])
        await ingress.check_health()
        deploy("fleet", "own", "m")
        await asyncio.wait([ingress._claiming], timeout=10)
        with pytest.raises(ConfigError, match="and so has 'fleet'"):
            await ingress.check_health()

    asyncio.run(scenario())
