"""What every hand-written file's sections are made of, and how their faults are worded."""

import difflib
from collections.abc import Collection, Iterable
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from spectre_ray.api.errors import field_path

_MOST_FAULTS = 20


class ConfigError(Exception):
    """The message names each key at fault, and the cause."""


def did_you_mean(word: Any, known: Collection[str]) -> str | None:
    close = difflib.get_close_matches(str(word).lower(), known, n=1)
    return f"did you mean {close[0]!r}?" if close else None


def unknown_key(
    section: Iterable[Any], known: Collection[str], in_fleet: bool = False
) -> str | None:
    """In a fleet's config, the key may be right and in the wrong section."""
    for key in section:
        if key not in known:
            hint = (in_fleet and _where_it_belongs(key)) or did_you_mean(key, known)
            return f"unknown key {key!r}; {hint or 'use ' + ', '.join(known)}"
    return None


def _where_it_belongs(key: Any) -> str | None:
    sections = [Section]
    for each in sections:
        sections += each.__subclasses__()
    places = {each.place: 0 for each in sections if each.place and key in each.model_fields}
    return f"it belongs under {' or '.join(places)}" if places else None


def _word(value: Any) -> Any:
    """YAML reads a bare `off` or `on` as a boolean."""
    if isinstance(value, bool):
        return "on" if value else "off"
    return value.strip().lower() if isinstance(value, str) else value


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("use a number")
    return value


def _digits(value: Any) -> Any:
    """Pydantic reads quoted numbers everywhere but in a `Literal`."""
    return int(value) if isinstance(value, str) and value.isdecimal() else value


Whole = Annotated[int, BeforeValidator(_not_boolean)]
Number = Annotated[float, BeforeValidator(_not_boolean)]
Chance = Annotated[Number, Field(ge=0, le=1)]
Word = BeforeValidator(_word)
Version = Annotated[Literal[1], BeforeValidator(_digits)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)
    place: ClassVar[str] = ""  # in a fleet's config, if it is a part of one

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, section: Any) -> Any:
        if not isinstance(section, dict):
            return section
        if fault := unknown_key(section, cls.model_fields, in_fleet=bool(cls.place)):
            raise ValueError(fault)
        return {key: value for key, value in section.items() if value is not None}

    @classmethod
    def parse(cls, args: Any) -> Self:
        try:
            return cls.model_validate(args)
        except ValidationError as error:
            raise ConfigError(explain(error, "args")) from None


def explain(error: ValidationError, root: str) -> str:
    lines = []
    for fault in error.errors(include_url=False)[:_MOST_FAULTS]:
        steps = [step for step in fault["loc"] if step not in ("<count>", "<range>")]
        key = field_path(steps) or root
        cause = fault["msg"].removeprefix("Value error, ").replace("Input should be", "it must be")
        if "<count>" in fault["loc"]:
            cause += "; for a range, write {min: 1, max: 2}"
        if fault["type"] == "missing":
            lines.append(f"{key} is missing")
        elif isinstance(fault["input"], dict | list):
            lines.append(f"{key}: {cause}")
        else:
            lines.append(f"{key} is {fault['input']!r:.200}; {cause}")
    if (more := error.error_count() - _MOST_FAULTS) > 0:
        lines.append(f"and {more} more")
    return "\n".join(lines)
