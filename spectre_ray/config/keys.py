"""Reads a fleet's API keys, and keeps a fleet that has none on loopback."""

import os
import re

from spectre_ray.api.access import Caller, Keys, is_loopback
from spectre_ray.config.keys_file import read_keys_file
from spectre_ray.config.schema import FleetConfig, GatewayConfig
from spectre_ray.config.validation import ConfigError

# Short words in capitals. A generated key has small letters, or one long run of characters.
_USUAL_NAME = re.compile(r"_?[A-Z0-9]{1,15}(_+[A-Z0-9]{1,15})*")


def read_keys(config: GatewayConfig) -> Keys:
    keys = keys_in_variables(config)
    if config.keys_file:
        keys.named = read_named_keys(config.keys_file, keys)
    return keys


def read_named_keys(path: str, beside: Keys) -> dict[bytes, Caller]:
    """A secret that a variable held too would outlive its removal from the file."""
    named = read_keys_file(path)
    for shared in named.keys() & beside.unnamed.keys():
        name, other = named[shared].tenant.name, beside.unnamed[shared].tenant.name
        raise ConfigError(f"keys_file: {name} has the secret of {other}, in a variable; keep one")
    return named


def keys_in_variables(config: GatewayConfig) -> Keys:
    users = _read(config.api_keys_env, "api_keys_env")
    admins = _read(config.admin_keys_env, "admin_keys_env")
    if set(users) & set(admins):
        raise ConfigError("api_keys_env and admin_keys_env share a key; give admins their own")
    return Keys(users, admins, config.open_without_keys, has_file=bool(config.keys_file))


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


def refuse_pasted_keys(config: FleetConfig) -> None:
    """A cluster's variables may not be set where its file is checked, so this goes by looks too."""
    for key in ("api_keys_env", "admin_keys_env"):
        variable = getattr(config, key)
        if variable and variable not in os.environ and not _USUAL_NAME.fullmatch(variable):
            raise ConfigError(
                f"{key} names no variable that is set, and looks like a key itself; put the "
                "keys in a variable such as SPECTRE_API_KEYS, and its name here"
            )


def refuse_exposure(config: GatewayConfig, host: str | None) -> None:
    """`host` is where Serve listens, if it does. Admins' keys alone leave the models open."""
    if isinstance(config, FleetConfig) and config.join:
        return
    if config.requires_keys or config.open_without_keys:
        return
    if host is not None and not is_loopback(host):
        raise ConfigError(
            f"the fleet has no API keys, and Serve would take its requests on {host!r} "
            "(0.0.0.0 unless http_options names a host), so anyone who can reach it could use it; "
            "set `http_options: {host: 127.0.0.1}`, or set keys_file or api_keys_env under args, "
            "or, if that is what you want, `open_without_keys: true` under args"
        )
