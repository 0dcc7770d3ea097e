"""One parameter of a tool, for the formats that write its value as bare text and not as JSON."""

import json
from typing import Any

from msgspec import DecodeError
from msgspec import json as strict_json

from spectre_ray.api.job import Json
from spectre_ray.api.json_schema import listed_values, member, referent

_TEXT_TYPES = {"string", "null"}
_TEXT_RULES = {"pattern", "format", "minLength", "maxLength", "allOf"}
_CHOICES = {"enum", "const", "$ref", "anyOf", "oneOf"}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Jinja prints them
_MOST_BRANCHES = 256


class Parameter:
    """Only its schema can tell the string 12 from the number."""

    def __init__(self, name: str, root: Json, is_bound: bool) -> None:
        """`is_bound` says that a grammar holds its tool's calls to `root`."""
        self._root = root
        self._schema = _property(name, root)
        branches = _branches(self._schema, root)
        values = [value for each in branches for value in listed_values(each)]
        types = {kind for each in branches for kind in _types(each)} | set(map(_type_of, values))
        self._is_text = "string" in types and types <= _TEXT_TYPES
        self.is_nullable = "null" in types
        # A grammar can hold a string to these rules only as JSON, so then it is quoted.
        is_quoted = is_bound and any(each.keys() & _TEXT_RULES for each in branches)
        self.is_bare = self._is_text and not is_quoted
        is_free = any("string" in _types(each) and not each.keys() & _CHOICES for each in branches)
        self.words = [] if is_free else [value for value in values if isinstance(value, str)]

    def as_json(self, text: str) -> str:
        word = _PYTHON_WORDS.get(text.strip(), text.strip())
        if self.is_nullable and word == "null" and text not in self.words:
            return word
        try:
            value = text if self.is_bare else strict_json.decode(word)
        except (DecodeError, RecursionError):
            value = text
        is_misread = self._is_text and not isinstance(value, str)
        return json.dumps(text if is_misread else value, ensure_ascii=False)

    def standalone_schema(self) -> Json:
        """With the tool's whole schema inside it, if it refers to any part of that."""
        if '"$ref"' not in json.dumps(self._schema):
            return self._schema
        both = json.dumps({"$defs": {"tool": self._root}, "allOf": [self._schema]})
        return dict(json.loads(both.replace('"$ref": "#', '"$ref": "#/$defs/tool')))


def _property(name: str, root: Json) -> Json:
    """A recursive model is a `$ref` at the top, and a map has no properties."""
    if name in (properties := member(root, "properties", dict)):
        return member(properties, name, dict)
    found = (member(member(each, "properties", dict), name, dict) for each in _branches(root, root))
    return next(filter(None, found), member(root, "additionalProperties", dict))


def _branches(schema: Json, root: Json) -> list[Json]:
    """It, and the schemas that it is a choice or a combination of."""
    branches, seen = [schema], {id(schema)}
    for branch in branches:
        inner = [each for key in ("anyOf", "oneOf", "allOf") for each in member(branch, key, list)]
        for each in (referent(branch, root), *inner):
            if each and isinstance(each, dict) and id(each) not in seen:
                seen.add(id(each))
                branches.append(each)
        del branches[_MOST_BRANCHES:]
    return branches


def _types(schema: Json) -> list[str]:
    kinds = member(schema, "type", list) or [schema.get("type")]
    return [kind for kind in kinds if isinstance(kind, str)]


def _type_of(value: Any) -> str:
    return "string" if isinstance(value, str) else "null" if value is None else "other"
