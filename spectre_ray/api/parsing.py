"""Splits an answer, as it streams, into reasoning, content and tool calls."""

import json
import secrets
from dataclasses import dataclass, field

from spectre_ray.api.job import Dialect, Json, Tools

_THINK, _THOUGHT = "<think>", "</think>"
_CALL, _CALLED = "<tool_call>", "</tool_call>"
_PYTHON_TAG = "<|python_tag|>"


@dataclass
class Delta:
    reasoning: str = ""
    content: str = ""
    calls: list[Json] = field(default_factory=list)


class AnswerParser:
    """The result does not depend on how the text is cut. What only looks like a call is content."""

    def __init__(self, dialect: Dialect, tools: Tools | None) -> None:
        self.calls = 0
        self._tools = tools
        self._format = dialect.tool_format if tools else None
        self._state = self._thinking if dialect.is_thinking else self._opening
        self._text = ""
        self._final = False
        self._delta = Delta()

    def feed(self, text: str, final: bool) -> Delta:
        self._text += text
        self._final, self._delta = final, Delta()
        while self._state():
            pass
        return self._delta

    # Each state takes what it can from the text, and says whether it has moved on to another.

    def _opening(self) -> bool:
        text = self._text.lstrip()
        if text.startswith(_THINK):
            self._text, self._state = text.removeprefix(_THINK), self._thinking
        elif self._final or not _THINK.startswith(text):
            self._state = self._answering
        else:
            return False
        return True

    def _thinking(self) -> bool:
        thought, is_over = self._take_until(_THOUGHT)
        self._delta.reasoning += thought
        if is_over:
            self._state = self._between
        return is_over

    def _between(self) -> bool:
        self._text = self._text.lstrip()
        if self._text:
            self._state = self._answering
        return bool(self._text)

    def _answering(self) -> bool:
        if self._format == "hermes":
            content, is_call = self._take_until(_CALL)
            self._delta.content += content
            if is_call:
                self._state = self._in_hermes_call
            return is_call
        text = self._text.lstrip()
        if self._format == "llama3" and (
            text.startswith(("{", _PYTHON_TAG)) or _PYTHON_TAG.startswith(text)
        ):
            if not self._final:
                return False
            if self._add_calls(text.removeprefix(_PYTHON_TAG)):
                self._text = ""
        self._state = self._talking
        return True

    def _in_hermes_call(self) -> bool:
        start = len(self._text) - len(self._text.lstrip())
        if _CALLED in self._text and (parsed := _parse_at(self._text, start)):
            rest = self._text[parsed[1] :].lstrip()  # the marker may also be inside a string
            if rest.startswith(_CALLED) and self._add_calls(self._text[: parsed[1]]):
                self._text, self._state = rest.removeprefix(_CALLED), self._between
                return True
        if self._final:
            self._text, self._state = _CALL + self._text, self._talking
        return self._final

    def _talking(self) -> bool:
        self._delta.content += self._text
        self._text = ""
        return False

    def _take_until(self, marker: str) -> tuple[str, bool]:
        """Takes the text up to and including the marker, or else all that cannot be its start."""
        before, found, self._text = self._text.partition(marker)
        if not found and not self._final:
            held = next(n for n in range(len(marker) - 1, -1, -1) if before.endswith(marker[:n]))
            before, self._text = before[: len(before) - held], before[len(before) - held :]
        return before, bool(found)

    def _add_calls(self, text: str) -> bool:
        """Adds the calls that `text` lists, if it is nothing else."""
        assert self._tools is not None
        functions, text = [], text.strip()
        while text:
            if not (parsed := _parse_at(text, 0)):
                return False
            call, text = parsed[0], text[parsed[1] :].lstrip("; \n")
            name, arguments = call.get("name"), call.get("arguments", call.get("parameters", {}))
            if not (
                isinstance(name, str)
                and name in self._tools.schemas
                and isinstance(arguments, dict)
            ):
                return False
            try:
                spelt = json.dumps(arguments, allow_nan=False)
            except (ValueError, RecursionError):  # Python reads NaN and 1e999, which no client can
                return False
            functions.append({"name": name, "arguments": spelt})
        for function in functions:
            if self._tools.parallel or not self.calls:
                call_id = "call_" + secrets.token_hex(12)
                self._delta.calls.append({"id": call_id, "type": "function", "function": function})
                self.calls += 1
        return bool(functions)


def _parse_at(text: str, start: int) -> tuple[Json, int] | None:
    try:
        value, end = json.JSONDecoder().raw_decode(text, start)
    except (ValueError, RecursionError):
        return None
    return (value, end) if isinstance(value, dict) else None
