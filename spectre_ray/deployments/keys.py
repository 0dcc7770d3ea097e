"""Reads a fleet's API keys from the environment, so that they are never in its config."""

import contextlib
import ipaddress
import os

from spectre_ray.api.access import Keys
from spectre_ray.deployments.config import ConfigError, FleetConfig


def read_keys(config: FleetConfig) -> Keys:
    users = _read(config.api_keys_env, "api_keys_env")
    admins = _read(config.admin_keys_env, "admin_keys_env")
    if set(users) & set(admins):
        raise ConfigError("api_keys_env and admin_keys_env share a key; give admins their own")
    return Keys(users, admins)


def _read(variable: str | None, key: str) -> list[str]:
    """No message quotes `variable`, in case someone has put the key itself there."""
    if variable is None:
        return []
    keys = os.environ.get(variable, "").replace(",", " ").split()
    if not keys:
        raise ConfigError(f"{key} must name a variable that holds keys, and that one is not set")
    if not all(each.isascii() for each in keys):
        raise ConfigError(f"{key} must name a variable that holds ASCII keys, separated by commas")
    return keys


def exposure_warning(config: FleetConfig, host: str | None) -> str | None:
    with contextlib.suppress(ValueError):
        if (
            config.api_keys_env
            or host == "localhost"
            or ipaddress.ip_address(host or "").is_loopback
        ):
            return None
    return f"listening on {host} with no api_keys_env: anyone who can reach it can use the fleet"
