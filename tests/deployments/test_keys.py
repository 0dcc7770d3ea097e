import pytest

from spectre_ray.deployments.config import ConfigError, FleetConfig
from spectre_ray.deployments.keys import exposure_warning, read_keys


def config(**args):
    return FleetConfig.parse({"models": [{"name": "m", "source": "s"}]} | args)


def test_keys_are_read_from_the_named_variable(monkeypatch):
    monkeypatch.setenv("USERS", "one, two\n")
    assert list(read_keys(config(api_keys_env="USERS")).users) == ["one", "two"]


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


def test_listening_beyond_loopback_without_keys_gets_a_warning():
    hosts = ["127.0.0.1", "::1", "localhost", "0.0.0.0", "fleet.example", None]
    assert [host for host in hosts if exposure_warning(config(), host)] == hosts[3:]
    assert exposure_warning(config(api_keys_env="USERS"), "0.0.0.0") is None
