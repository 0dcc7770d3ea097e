"""Reads the values of a config.json, naming the key of one that is unfit."""

import re
from typing import Any, TypeAlias

Config: TypeAlias = dict[str, Any]


class ModelError(Exception):
    """A model that cannot be served. The message names the cause."""


class ChatTemplateError(ModelError):
    """The fault is in its chat template, which may be a file of the user's."""


def first_line(error: BaseException) -> str:
    """Of another library's error, to quote as a cause."""
    text = re.sub(r":\n\s*", ": ", str(error).strip())  # a line that only introduces the next
    return text.partition("\n")[0][:300] or type(error).__name__


def size(config: Config, key: str, default: int | None = None) -> int:
    value = default if config.get(key) is None else config[key]
    if type(value) is not int or value < 1:
        raise ModelError(f"config.json has {key} {value!r}; it must be a positive integer")
    return value


def number(config: Config, key: str, default: float | None = None) -> float:
    value = default if config.get(key) is None else config[key]
    if not isinstance(value, int | float) or isinstance(value, bool) or not value > 0:
        raise ModelError(f"config.json has {key} {value!r}; it must be a positive number")
    return float(value)


def section(config: Config, *keys: str) -> Config:
    """Under the first of `keys` that has one."""
    for key in keys:
        if value := config.get(key):
            if not isinstance(value, dict):
                raise ModelError(f"config.json has {key} {value!r}; it must be an object")
            return value
    return {}
