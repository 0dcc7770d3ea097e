from types import SimpleNamespace

import pytest

from spectre_ray import build_fleet
from spectre_ray.api.access import digest
from spectre_ray.config.keys import read_keys
from spectre_ray.config.schema import FleetConfig
from spectre_ray.config.validation import ConfigError
from spectre_ray.deployments.gateway import Gateway


def config(**args):
    return FleetConfig.parse({"models": [{"name": "m", "source": "s"}]} | args)


def test_keys_are_read_from_the_named_variable(monkeypatch):
    monkeypatch.setenv("USERS", "one, two\n")
    keys = read_keys(config(api_keys_env="USERS"))
    names = {each: caller.tenant.name for each, caller in keys.unnamed.items()}
    assert names == {digest("one"): "users[0]", digest("two"): "users[1]"}


@pytest.mark.parametrize("value", [None, "", " , "])
def test_a_variable_with_no_key_is_an_error_rather_than_an_open_fleet(monkeypatch, value):
    if value is not None:
        monkeypatch.setenv("USERS", value)
    with pytest.raises(ConfigError, match="api_keys_env"):
        read_keys(config(api_keys_env="USERS"))


def test_a_users_key_cannot_also_be_an_admins(monkeypatch):
    monkeypatch.setenv("USERS", "one")
    with pytest.raises(ConfigError, match="share a key"):
        read_keys(config(api_keys_env="USERS", admin_keys_env="USERS"))


def test_a_fleet_that_is_declared_open_tells_its_guard():
    assert read_keys(config(open_without_keys=True)).open_without_keys
    assert not read_keys(config()).open_without_keys


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"api_keys_env": "USERS", "open_without_keys": True}, "keep one"),
        ({"join": "fleet", "open_without_keys": True}, "the application that is joined"),
        ({"cors_origins": ["*"]}, "any web page"),
    ],
)
def test_a_config_that_is_unclear_about_who_gets_in_is_refused(args, message):
    with pytest.raises(ConfigError, match=message):
        config(**args)


def test_an_origin_is_spelt_as_a_browser_sends_it():
    assert config(cors_origins=["https://app.example/"]).cors_origins == ["https://app.example"]


@pytest.fixture
def serve_on_every_interface(monkeypatch):
    client = SimpleNamespace(http_config=SimpleNamespace(host="0.0.0.0"))
    monkeypatch.setattr(
        "spectre_ray.deployments.gateway.ray", SimpleNamespace(is_initialized=lambda: True)
    )
    monkeypatch.setattr("spectre_ray.deployments.gateway._get_global_client", lambda **_: client)


@pytest.mark.usefixtures("serve_on_every_interface")
def test_stock_serve_cannot_build_a_keyless_fleet_beyond_loopback():
    with pytest.raises(ConfigError, match=r"127\.0\.0\.1.*api_keys_env.*open_without_keys"):
        build_fleet({"models": [{"name": "m", "source": "s"}]})


@pytest.mark.usefixtures("serve_on_every_interface")
def test_nor_start_one_that_was_built_before_serve_was():
    gateway = SimpleNamespace(_config=config())
    with pytest.raises(ConfigError, match="open_without_keys"):
        Gateway.__serve_build_asgi_app__(gateway)


def test_the_hubs_settings_reach_a_replica_and_its_secrets_stay_off_the_dashboard(
    monkeypatch, tiny
):
    for name in ("HF_TOKEN", "HF_HUB_TOKEN", "HF_API_KEY", "HF_S3_SECRET"):
        monkeypatch.setenv(name, "secret")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    gateway = build_fleet({"models": [{"name": "m", "source": str(tiny)}]})
    model = gateway._bound_deployment.init_args[-1]._bound_deployment
    variables = model.ray_actor_options["runtime_env"]["env_vars"]
    assert variables["HF_HUB_OFFLINE"] == "1"
    assert "secret" not in variables.values()
