"""What the request bodies are made of, with the limit on each part."""

from itertools import chain
from typing import Annotated, Any, ClassVar

from msgspec import json
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from spectre_ray.api.errors import ApiError

MAX_BODY_BYTES = 4 << 20
MAX_SCHEMA_BYTES = 128 << 10
MAX_SCHEMA_DEPTH = 64
MAX_CHOICES = 512  # prompts times `n`
MAX_LOGPROBS = 2_000_000  # in one response, alternatives included


class Body(BaseModel):
    """A null means the same as leaving the field out, and unknown fields are ignored."""

    model_config = ConfigDict(allow_inf_nan=False)

    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}
    """Known fields that we cannot honour, each with the values that ask for nothing."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls_and_refuse(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        fields = {name: value for name, value in fields.items() if value is not None}
        for name, harmless in cls.unsupported.items():
            if name in fields and not any(_same(fields[name], value) for value in harmless):
                raise ApiError(400, f"{name} is not supported here", name, "unsupported_parameter")
        return fields


def _same(a: Any, b: Any) -> bool:
    return bool(a == b) and isinstance(a, bool) == isinstance(b, bool)


def bounded(value: dict[str, Any]) -> dict[str, Any]:
    """For JSON of the client's own shape, which templates and the grammar compiler recurse into."""
    level: list[Any] = [value]
    for _ in range(MAX_SCHEMA_DEPTH):
        branches = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for child in chain(*branches) if isinstance(child, dict | list)]
        if not level:
            break
    else:
        raise ValueError(f"it is nested over {MAX_SCHEMA_DEPTH} deep")
    if len(json.encode(value)) > MAX_SCHEMA_BYTES:
        raise ValueError(f"it is over {MAX_SCHEMA_BYTES} bytes")
    return value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Document = Annotated[dict[str, Any], AfterValidator(bounded)]
TokenId = Annotated[int, Field(ge=0, lt=2**31, strict=True)]
TokenIds = Annotated[list[TokenId], Field(fail_fast=True)]
Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=1024)]],
    Field(max_length=64, fail_fast=True),
    BeforeValidator(_listed),
]
