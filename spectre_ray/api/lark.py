"""Builds a grammar in llguidance's Lark."""

import json
from collections.abc import Callable, Iterable

from spectre_ray.api.errors import ApiError
from spectre_ray.api.job import Json

MAX_CHARACTERS = 16 << 20

# Free whitespace would let a model go on for ever without breaking the grammar.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Lark:
    """Its methods return expressions. `token_id` finds the markers that are one token."""

    def __init__(self, token_id: Callable[[str], int | None]) -> None:
        self.token_id = token_id
        self._names: dict[tuple[str, str], str] = {}
        self._characters = 0

    def rule(self, body: str, options: str = "") -> str:
        self._characters += len(body)
        if self._characters > MAX_CHARACTERS:
            raise ApiError(400, f"the schemas make a grammar of over {MAX_CHARACTERS} characters")
        return self._names.setdefault((options, body), f"rule_{len(self._names)}")

    def any_of(self, expressions: Iterable[str]) -> str:
        return self.rule(" | ".join(expressions))

    def text(self, text: str) -> str:
        token = self.token_id(text)
        return literal(text) if token is None else f"<[{token}]>"

    def up_to(self, marker: str, mentioning: Iterable[str] = ()) -> str:
        """Free text, and then the marker. No other marker is free text, unless it is mentioned."""
        if self.token_id(marker) is None:
            return self.rule(f"ANYTHING {literal(marker)}", "[lazy]")
        tokens = " | ".join(self.text(each) for each in mentioning if self.token_id(each))
        return self.rule(
            "ANYTHING " + f"(({tokens}) ANYTHING)* " * bool(tokens) + self.text(marker)
        )

    def json(self, schema: Json) -> str:
        return self.rule(json_expression(schema))

    def source(self, start: str) -> str:
        rules = (f"{name}{options}: {body}" for (options, body), name in self._names.items())
        return "\n".join([f"start: {start}", "ANYTHING: /(?s:.*)/", *rules])


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def json_expression(schema: Json) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": _LAYOUT})
