"""What the request bodies are made of, with the limit on each part."""

from collections.abc import Mapping
from functools import cache
from itertools import chain
from typing import Annotated, Any, ClassVar, Final, Self

from msgspec import json
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import PydanticCustomError

from spectre_ray.api.errors import quote
from spectre_ray.api.json_schema import SHAPING
from spectre_ray.api.refusals import Refusal, Refusals, Spellings, renamed

MAX_BODY_BYTES = 4 << 20
MAX_SCHEMA_BYTES = 128 << 10
MAX_SCHEMA_DEPTH = 64
MAX_GRAMMAR_CHARACTERS = 32 << 10
MAX_CHOICES = 512  # prompts times `n`
MAX_LOGPROBS = 2_000_000  # in one response, alternatives included
MAX_PREDICTED_CHARACTERS = 4 << 20  # over all the choices
MAX_BIASES = 4096
MAX_FIELDS = 128  # of an object whose spelling is checked, which takes 0.1 ms for each

REFUSED: Final = "unsupported_parameter"
_CONTAINERS = (dict, list)


class Body(BaseModel):
    """A null means the same as leaving the field out. An unknown field is ignored, unless it is
    known to ask for something."""

    model_config = ConfigDict(allow_inf_nan=False)

    refused: ClassVar[Refusals] = {}
    checks_spelling: ClassVar[bool] = False  # too slow for what a request has thousands of

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls_and_refuse(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        fields = {name: value for name, value in fields.items() if value is not None}
        if cls.checks_spelling:
            few_fields(fields)
        elif cls.refused.keys().isdisjoint(fields.keys()):
            return fields
        for name, value in fields.items():
            refusal = cls.refused.get(name) or (cls.checks_spelling and cls._misspelling(name))
            if refusal and refusal.applies(value, fields):
                raise _refused(name, refusal.way_out)
        return fields

    @classmethod
    def _misspelling(cls, name: str) -> Refusal | None:
        ours, spellings = cls._names()
        if name in ours or (meant := spellings.nearest(name)) is None:
            return None
        return cls.refused.get(meant) or renamed(meant, meant)[meant]

    @classmethod
    @cache
    def _names(cls) -> tuple[set[str], Spellings]:
        """Its own, and those that can be misspelt. A required field is missed if it is misspelt."""
        ours = {field.alias or key: field for key, field in cls.model_fields.items()}
        optional = [key for key, field in ours.items() if not field.is_required()]
        return set(ours), Spellings([*cls.refused, *optional])


class Typed(Body):
    """An object whose `type` says which fields it needs. A type that we lack is refused by name."""

    types: ClassVar[Mapping[str, tuple[str, ...]]]

    type: str = Field(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _is_served(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        kind = fields.get("type")
        if isinstance(kind, str) and kind not in cls.types:
            raise _refused("type", f"it is {quote(kind)}, so use {' or '.join(cls.types)}")
        return fields

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        for name in self.types[self.type]:
            if name not in self.model_fields_set:
                raise ValueError(f"the type {self.type} needs {name.rstrip('_')}")
        return self


def _refused(field: str, way_out: str) -> PydanticCustomError:
    """Pydantic adds where the object is in the body."""
    context = {"field": field, "way_out": way_out}
    return PydanticCustomError(REFUSED, "{field} is not supported here; {way_out}", context)


def schema_only_in(place: str, fields: Any, way_out: str) -> Any:
    """Refuses an object that has nothing in `place`, and what looks like a schema elsewhere."""
    if isinstance(fields, dict) and not fields.get(place):
        for name, value in fields.items():
            if isinstance(value, dict) and ("type" in value or value.keys() & SHAPING):
                raise _refused(name, way_out)
    return fields


def shallow(value: dict[str, Any]) -> dict[str, Any]:
    """For JSON of the client's own shape, which templates and the grammar compiler recurse into."""
    level: list[Any] = [value]
    for _ in range(MAX_SCHEMA_DEPTH):
        branches = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for child in chain.from_iterable(branches) if type(child) in _CONTAINERS]
        if not level:
            break
    else:
        raise ValueError(f"it is nested over {MAX_SCHEMA_DEPTH} deep")
    return value


def bounded(value: dict[str, Any]) -> dict[str, Any]:
    if len(json.encode(shallow(value))) > MAX_SCHEMA_BYTES:
        raise ValueError(f"it is over {MAX_SCHEMA_BYTES} bytes")
    return value


def few_fields(fields: Any) -> Any:
    if isinstance(fields, dict) and len(fields) > MAX_FIELDS:
        raise ValueError(f"it has over {MAX_FIELDS} fields")
    return fields


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Document = Annotated[dict[str, Any], AfterValidator(bounded)]
TokenId = Annotated[int, Field(ge=0, lt=2**31, strict=True)]
GrammarText = Annotated[str, Field(max_length=MAX_GRAMMAR_CHARACTERS)]
TokenLimit = Annotated[int, Field(ge=1, lt=2**31)]
TokenIds = Annotated[list[TokenId], Field(fail_fast=True)]
Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=1024)]],
    Field(max_length=64, fail_fast=True),
    BeforeValidator(_listed),
]
