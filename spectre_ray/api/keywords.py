"""Finds what a JSON schema means to ask for and does not, since unknown keywords are ignored."""

from collections.abc import Iterable, Iterator
from typing import Any

from spectre_ray.api.errors import quote
from spectre_ray.api.job import Json
from spectre_ray.api.refusals import Spellings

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
_FORM = 'write it as {"type": "object", "properties": {NAME: SCHEMA}}'


def schema_fault(schemas: Iterable[Json]) -> str | None:
    """What the schemas have that would be ignored, and the way out. Annotations are let be."""
    checked: set[str] = set()
    for schema in schemas:
        for part in _parts(schema):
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


def _parts(schema: Any) -> Iterator[Json]:
    """It and the schemas within. A property's name and a constant's content are no keywords."""
    waiting = [schema]
    while waiting:
        if isinstance(part := waiting.pop(), list):
            waiting += part
        elif isinstance(part, dict) and part:
            yield part
            for key, value in part.items():
                if key in _IN_PLACE:
                    waiting.append(value)
                elif key in _BY_NAME and isinstance(value, dict):
                    waiting += value.values()


def _bare_property(part: Json) -> str | None:
    """Of an object that is written as {"city": "string"}."""
    if part.keys() & SHAPING or part.get("type", "object") != "object":
        return None
    names = (key for key, value in part.items() if value in _TYPES and not key.startswith("x-"))
    notes = _NOTES if part.keys() & _RULES else _VALUES
    return next((name for name in names if name not in _RULES and name not in notes), None)
