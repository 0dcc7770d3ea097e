"""Takes out of a JSON schema the keywords that llguidance cannot enforce, and names them."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Any

from spectre_ray.api.job import Json
from spectre_ray.api.json_schema import listed_values, member, referent, subschemas
from spectre_ray.api.lark import json_expression

_NEVER = {
    *("not", "if", "then", "else", "$dynamicRef", "$recursiveRef"),
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
    *("propertyNames", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
}
_SAYS_NOTHING: dict[str, tuple[Any, ...]] = {
    "uniqueItems": (False,),
    "propertyNames": (True, {}, {"type": "string"}),  # as zod writes every record
    "unevaluatedItems": (True,),
    "unevaluatedProperties": (True,),
}
_TYPE_OF = {"pattern": "string", "format": "string", "multipleOf": "number"}
_MOST_BRANCHES, _MOST_TAGS, _MOST_VALUES = 64, 8, 32  # that are compared, of a `oneOf`


def trials(schema: Json) -> Iterator[str]:
    """A small grammar for each keyword whose value decides whether it can be enforced."""
    for _, part in subschemas(schema, _NEVER):
        yield from filter(None, (_trial(keyword, part, schema) for keyword in part))


def relax(schema: Json, compiles: Callable[[str], bool]) -> tuple[Json, list[tuple[str, str]]]:
    """A schema that allows all that this one does, and the keyword and path of each loss."""
    relaxed, losses = deepcopy(schema), []
    parts = zip(subschemas(schema, _NEVER), list(subschemas(relaxed, _NEVER)), strict=True)
    for (path, part), (_, copy) in parts:
        for keyword, value in part.items():
            trial = _trial(keyword, part, schema)
            is_lost = keyword in _NEVER or (trial is not None and not compiles(trial))
            if is_lost and value not in _SAYS_NOTHING.get(keyword, ()):
                losses.append((keyword, path))
            if keyword == "oneOf":  # the same as anyOf, if no value fits two branches
                copy["allOf"] = [*member(copy, "allOf", list), {"anyOf": copy.pop("oneOf")}]
            elif is_lost:
                del copy[keyword]
        if "patternProperties" in part and "patternProperties" not in copy:
            copy.pop("additionalProperties", None)  # or it would forbid the patterns' keys
    return relaxed, losses


def _trial(keyword: str, part: Json, root: Json) -> str | None:
    value = part[keyword]
    if keyword in _TYPE_OF:
        trial = {"type": _TYPE_OF[keyword], keyword: value}
    elif keyword == "patternProperties":
        trial = {keyword: dict.fromkeys(member(part, keyword, dict), True)}
    elif keyword in ("minProperties", "maxProperties"):
        names = dict.fromkeys(member(part, "properties", dict), True)
        trial = {keyword: value, "properties": names, "required": member(part, "required", list)}
    elif keyword == "oneOf":
        branches = member(part, keyword, list)
        is_few = len(branches) <= _MOST_BRANCHES
        trial = {keyword: [_outline(each, root) for each in branches] if is_few else [{}, {}]}
    else:
        return None
    return "start: " + json_expression(trial)


def _outline(branch: Any, root: Json) -> Json:
    """What tells a branch from the others: its type, or the tags of a discriminated union.

    llguidance proves branches disjoint, but follows no `$ref` to do so, and pydantic writes those.
    """
    branch = referent(branch, root) or (branch if isinstance(branch, dict) else {})
    properties, tags = member(branch, "properties", dict), dict[str, Json]()
    for name in member(branch, "required", list)[: 8 * _MOST_TAGS]:
        tag = member(properties, name, dict) if isinstance(name, str) else {}
        if len(tags) < _MOST_TAGS and (values := _values(referent(tag, root) or tag)):
            tags[name] = values
    kind = {"type": branch["type"]} if "type" in branch else {}
    return kind | _values(branch) | ({"properties": tags, "required": [*tags]} if tags else {})


def _values(schema: Json) -> Json:
    values = listed_values(schema)
    return {"enum": values} if 0 < len(values) <= _MOST_VALUES else {}
