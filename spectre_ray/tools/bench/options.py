"""Parses and checks the values of the command's options."""

import math
import os
from collections.abc import Callable, Sequence
from typing import TypeVar

import typer

from spectre_ray.controller.policy import Policy
from spectre_ray.tools.bench.errors import BenchError
from spectre_ray.tools.bench.policy import ADMIN_KEY_ENV
from spectre_ray.tools.bench.result import Settings
from spectre_ray.tools.bench.run import Keys

MAX_TOKENS = 96

Number = TypeVar("Number", int, float)


def words(values: Sequence[str] | None) -> list[str]:
    """The values of a repeated, comma-separated option, each once."""
    return list(dict.fromkeys(word.strip() for value in values or [] for word in value.split(",")))


def numbers(
    option: str, values: Sequence[str] | None, parse: Callable[[str], Number], least: Number
) -> list[Number]:
    """The least value is also the default."""
    kind = "whole numbers" if parse is int else "numbers"
    parsed = []
    for word in words(values):
        try:
            number = parse(word)
        except ValueError:
            number = None
        if number is None or number < least:
            message = f"{word!r}; use {kind} from {least:g} up, separated by commas"
            raise typer.BadParameter(message, param_hint=option)
        parsed.append(number)
    return list(dict.fromkeys(parsed)) or [least]


def check(settings: Settings) -> None:
    usable = [policy.value for policy in Policy if policy is not Policy.OFF]
    for policy in settings.policies:
        if policy == Policy.OFF:
            raise BenchError(
                "--policy off would drop the model's leases; leave it out, "
                'as the plain arm always runs, with "speculation": false'
            )
        if policy not in usable:
            raise BenchError(f"--policy is {policy!r}; use any of {', '.join(usable)}")
    for temperature in settings.temperatures:
        if not math.isfinite(temperature):
            raise BenchError(f"--temperature is {temperature}; use a number from 0 up")
    if not 0 < settings.timeout_s < math.inf:
        raise BenchError(f"--timeout is {settings.timeout_s:g}; use a positive number of seconds")
    if settings.peer_model and not settings.peer_url:
        raise BenchError("--peer-model needs --peer-url")


def read_keys(api_key_env: str | None, switches_policy: bool) -> Keys:
    # No message repeats the option's value, in case it was the key itself.
    api = None if api_key_env is None else _key(api_key_env, "the key that --api-key-env names")
    if api_key_env is not None and not api:
        raise BenchError("--api-key-env names no variable that is set; give its name, not the key")
    return Keys(api, _key(ADMIN_KEY_ENV, ADMIN_KEY_ENV) if switches_policy else None)


def _key(variable: str, role: str) -> str | None:
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise BenchError(f"{role} must be printable ASCII")
    return key or None
