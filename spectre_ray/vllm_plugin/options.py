"""The plugin's settings: `speculator_options`, and the API key in the environment."""

import os
from typing import Any, Literal
from urllib.parse import urlsplit

from msgspec import Struct, ValidationError, convert

from spectre_ray.router.outside import ROUTE, Name

KEY_VARIABLE = "SPECTRE_API_KEY"
_EXAMPLE = '"speculator_options": {"fleet": "http://HOST:8000"}'


class Options(Struct, frozen=True, forbid_unknown_fields=True):
    """docs/vllm.md describes each."""

    fleet: str
    name: Name | None = None
    drafters: frozenset[Name] | None = None
    policy: Literal["hybrid", "ordinary", "parallel"] = "hybrid"
    one_tenant: bool = False
    gpu: Name | None = None

    @classmethod
    def parse(cls, options: Any) -> "Options":
        try:
            parsed = convert(options or {}, cls)
        except ValidationError as error:
            known = ", ".join(cls.__struct_fields__)
            raise ValueError(
                f"speculator_options: {error}; it takes {known}, as in {_EXAMPLE}"
            ) from None
        url = urlsplit(parsed.fleet.strip())
        if url.username is not None or url.query:  # so the message must not quote it
            raise ValueError(f"speculator_options.fleet is logged; put the key in {KEY_VARIABLE}")
        if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
            raise ValueError(f"speculator_options.fleet is {parsed.fleet!r}; use {_EXAMPLE}")
        return parsed

    @property
    def url(self) -> str:
        return self.fleet.strip().rstrip("/").removesuffix("/v1").removesuffix("/fleet") + ROUTE

    def name_for(self, served_name: str) -> str:
        try:
            return convert(self.name or served_name, Name)
        except ValidationError:
            raise ValueError(
                f"the served model name {served_name!r} is over 64 characters; "
                "give the fleet a shorter one in speculator_options.name"
            ) from None


def read_key() -> str | None:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise ValueError(f"{KEY_VARIABLE} must hold one key, of ASCII characters")
    return key or None
