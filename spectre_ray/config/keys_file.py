"""The file of named keys. docs/teams.md describes it.

A secret may be anywhere in a mistyped file, so no message quotes the file.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from spectre_ray.api.access import DRAFT_SESSIONS, SERVERS, Caller, digest
from spectre_ray.config.schema import Name
from spectre_ray.config.validation import ConfigError, Version, Word, did_you_mean
from spectre_ray.config.yaml_file import FileError, read_yaml
from spectre_ray.engine.request import WEIGHTS, Tenant
from spectre_ray.engine.slots import MAX_REQUESTS

_MOST_FAULTS = 5


def _matching(pattern: str, way_out: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text := text.strip()):
            raise ValueError(way_out)
        return text

    return AfterValidator(check)


_OneOrMore = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
_KeyName = Annotated[str, _matching(r"(?a)[\w.@/-]{1,64}", "use up to 64 of A-Z a-z 0-9 _ . @ / -")]
_Secret = Annotated[
    str,
    _matching(r"[!-+\--~]{16,256}", "use 16 to 256 ASCII characters, with no space or comma"),
]


class _Mapping(BaseModel):
    """Unlike in a fleet's config, a null is an error: an emptied `models` must not allow all."""

    model_config = ConfigDict(frozen=True, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _has_known_fields(cls, fields: Any) -> Any:
        known = ", ".join(cls.model_fields)
        if not isinstance(fields, dict):
            raise ValueError(f"use a mapping of {known}")
        for name in fields.keys() - cls.model_fields.keys():
            hint = did_you_mean(name, cls.model_fields) or f"use {known}"
            raise ValueError(f"it has an unknown field; {hint}")
        return fields


class NamedKey(_Mapping):
    name: _KeyName
    secrets: Annotated[list[_Secret], _OneOrMore, Field(min_length=1, max_length=8, repr=False)]
    models: Annotated[list[Name], _OneOrMore, Field(max_length=2000)] = []  # all, unless it is set
    priority: Annotated[Literal["low", "normal", "high"], Word] = "normal"
    admin: bool = False
    borrow_for: Annotated[list[Name], _OneOrMore, Field(min_length=1, max_length=64)] = []
    max_draft_sessions: int = Field(DRAFT_SESSIONS, ge=1, le=MAX_REQUESTS, strict=True)
    max_servers: int = Field(SERVERS, ge=1, le=256, strict=True)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.admin and "models" in self.model_fields_set:
            raise ValueError("an admin can change every model; leave out models or admin")
        return self

    def caller(self) -> Caller:
        return Caller(
            Tenant(self.name, WEIGHTS[self.priority]),
            # By name, so that a new secret keeps the caches. No secret has a space.
            cache_salt=digest(f"key {self.name}"),
            models=frozenset(self.models) if "models" in self.model_fields_set else None,
            is_admin=self.admin,
            borrows_for=frozenset(self.borrow_for) or None,
            max_draft_sessions=self.max_draft_sessions,
            max_servers=self.max_servers,
        )


class KeysFile(_Mapping):
    keys: list[NamedKey] = Field(min_length=1, max_length=1000)
    version: Version

    @model_validator(mode="before")
    @classmethod
    def _is_whole(cls, fields: Any) -> Any:
        """Most beginnings of a YAML file are valid, with a secret cut short or a limit missing."""
        if isinstance(fields, dict) and list(fields)[-1:] != ["version"]:
            raise ValueError("its last line must be `version: 1`, to show that it is not cut short")
        return fields

    @model_validator(mode="after")
    def _has_distinct_keys(self) -> Self:
        owners: dict[tuple[str, str], int] = {}
        for index, key in enumerate(self.keys):
            for claim in (("the name", key.name), *(("a secret", each) for each in key.secrets)):
                if (owner := owners.setdefault(claim, index)) != index:
                    raise ValueError(f"keys[{index}] has {claim[0]} of keys[{owner}]; change one")
        return self


def read_keys_file(path: str) -> dict[bytes, Caller]:
    """Each secret's digest, with whose it is."""
    try:
        keys = KeysFile.model_validate(read_yaml(Path(path))).keys
    except ConfigError as error:
        raise ConfigError(f"keys_file: {_unquoted(error)}") from None
    except ValidationError as error:
        faults = map(_explain, error.errors()[:_MOST_FAULTS])
        raise ConfigError("\n".join(faults)) from None
    return {digest(secret): key.caller() for key in keys for secret in key.secrets}


def _unquoted(error: ConfigError) -> str:
    if isinstance(error, FileError):
        return str(error)
    lines = re.findall(r"(?:^|, |at )line (\d+)", str(error))
    where = f"; see line {lines[-1]}" if lines else ""
    return f"the file must be valid YAML of up to 1 MiB, with no field repeated{where}"


def _explain(fault: Mapping[str, Any]) -> str:
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in fault["loc"])
    cause = fault["msg"].removeprefix("Value error, ").replace("Input should be", "it must be")
    if fault["type"] == "missing":
        cause = "it is missing"
    elif fault["input"] is None and path:
        cause = "it is empty; give it a value, or leave it out"
    elif fault["type"] == "string_type":
        cause = "it must be text; put quotes around it"
    return ": ".join(filter(None, ("keys_file", path[1:], cause)))
