"""Walks a client's JSON schema, and finds what it means to ask for and does not."""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any, TypeVar
from urllib.parse import unquote

from spectre_ray.api.errors import quote
from spectre_ray.api.job import Json
from spectre_ray.api.refusals import Spellings

T = TypeVar("T")

SHAPING = {"properties", "items", "$ref", "anyOf", "oneOf", "allOf", "enum", "const"}
_BY_NAME = {"properties", "patternProperties", "$defs", "definitions", "dependentSchemas"}
_LOGIC = {"not", "if", "then", "else"}  # so short that ordinary words, such as note, are near
_IN_PLACE = {
    *_LOGIC,
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("anyOf", "oneOf", "allOf", "additionalProperties", "propertyNames", "unevaluatedProperties"),
}
_RULES = {
    *SHAPING,
    *_BY_NAME,
    *_IN_PLACE,
    *("type", "required", "dependencies", "dependentRequired", "minProperties", "maxProperties"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "pattern", "format"),
    *("minItems", "maxItems", "uniqueItems", "minContains", "maxContains"),
}
_VALUES = {"default", "example", "examples"}
_NOTES = {*_VALUES, "title", "description", "deprecated", "readOnly", "writeOnly"}
_NOTES |= {"$schema", "$id", "$comment", "$anchor"}
_TYPES = (
    "string",
    "integer",
    "number",
    "boolean",
    "array",
    "object",
    "str",
    "int",
    "float",
    "bool",
)
_SPELLINGS = Spellings(_RULES - _LOGIC)
_MOST_SPELLINGS = 128  # checked in a request, as each takes 0.1 ms
_LONGEST_STEP = 64
_INDEX = re.compile(r"[0-9]{1,9}")
_FORM = 'write it as {"type": "object", "properties": {NAME: SCHEMA}}'


def schema_fault(schemas: Iterable[Json]) -> str | None:
    """What the schemas have that would be ignored, and the way out. Annotations are let be."""
    checked: set[str] = set()
    for schema in schemas:
        for _, part in subschemas(schema):
            for key in filter(_is_unknown, part):
                if key not in checked and len(checked) < _MOST_SPELLINGS:
                    checked.add(key)
                    if meant := _SPELLINGS.nearest(key):
                        return f"{quote(key)}, which is no JSON Schema keyword; use {meant}"
            if name := _bare_property(part):
                return f"a type under {quote(name)}, where it has no effect; {_FORM}"
        if not schema.keys() & SHAPING:
            unknown = list(filter(_is_unknown, schema))
            for key in unknown:
                if isinstance(schema[key], dict) and schema[key]:
                    return f"a schema under {quote(key)}, which is no JSON Schema keyword; {_FORM}"
            if unknown and not schema.keys() & _RULES:
                return f"{quote(unknown[0])} and no keyword that limits the answer; {_FORM}"
    return None


def _is_unknown(key: str) -> bool:
    return key not in _RULES and key not in _NOTES and not key.startswith("x-")


def subschemas(schema: Json, skipped: Collection[str] = ()) -> Iterator[tuple[str, Json]]:
    """It and the schemas within, each with its JSON pointer, but for those under `skipped`.

    A property's name and a constant's content are no keywords.
    """
    waiting: list[tuple[str, Any]] = [("#", schema)]
    while waiting:
        path, part = waiting.pop()
        if isinstance(part, list):
            waiting += ((f"{path}/{index}", each) for index, each in enumerate(part) if each)
        elif isinstance(part, dict) and part:
            yield path, part
            for key, value in part.items():
                if key in skipped:
                    continue
                if key in _IN_PLACE:
                    waiting.append((f"{path}/{key}", value))
                elif key in _BY_NAME and isinstance(value, dict):
                    waiting += ((f"{path}/{key}/{_step(k)}", v) for k, v in value.items())


def _step(name: str) -> str:
    """Cut short, or a long name would be copied for every schema below it."""
    return name[:_LONGEST_STEP].replace("~", "~0").replace("/", "~1")


def referent(schema: Any, root: Json) -> Json:
    """What its `$ref` points to, or an empty schema."""
    reference = schema.get("$ref") if isinstance(schema, dict) else None
    if not isinstance(reference, str) or not reference.startswith("#"):
        return {}
    part: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(part, dict):
            part = part.get(step.replace("~1", "/").replace("~0", "~"))
        elif isinstance(part, list) and _INDEX.fullmatch(step) and int(step) < len(part):
            part = part[int(step)]
        else:
            return {}
    return part if isinstance(part, dict) else {}


def member(schema: Json, keyword: str, kind: type[T]) -> T:
    """Empty if it is missing or of another kind: nothing has validated a client's schema."""
    value = schema.get(keyword)
    return value if isinstance(value, kind) else kind()


def listed_values(schema: Json) -> list[Any]:
    """Those of its `const` or `enum`."""
    return [schema["const"]] if "const" in schema else member(schema, "enum", list)


def _bare_property(part: Json) -> str | None:
    """Of an object that is written as {"city": "string"}."""
    if part.keys() & SHAPING or part.get("type", "object") != "object":
        return None
    names = (key for key, value in part.items() if value in _TYPES and not key.startswith("x-"))
    notes = _NOTES if part.keys() & _RULES else _VALUES
    return next((name for name in names if name not in _RULES and name not in notes), None)
