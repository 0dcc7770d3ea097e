"""Builds a chat's messages from a format that lists texts, calls and results side by side."""

from dataclasses import dataclass, field
from typing import Any

from spectre_ray.api.job import Json


@dataclass
class _Turn:
    role: str
    fields: Json = field(default_factory=dict)
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)

    def message(self) -> Json:
        message = {"role": self.role, **self.fields, "content": "\n".join(self.texts)}
        if reasoning := "\n".join(self.thoughts):
            message |= {"reasoning_content": reasoning, "reasoning": reasoning}
        return message | {"tool_calls": self.calls} if self.calls else message


class Transcript:
    """What one role says in a row is one message, as templates want roles to alternate."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []
        self._names: dict[str, str] = {}  # of the functions, by call id

    def messages(self) -> list[Json]:
        return [turn.message() for turn in self._turns]

    def say(self, role: str, text: str) -> None:
        self._turn("system" if role == "developer" else role).texts.append(text)

    def think(self, text: str) -> None:
        if text:
            self._turn("assistant").thoughts.append(text)

    def call(self, call_id: str, name: str, arguments: Any) -> None:
        self._names[call_id] = name
        function = {"name": name, "arguments": arguments}
        call = {"id": call_id, "type": "function", "function": function}
        self._turn("assistant").calls.append(call)

    def result(self, call_id: str, text: str) -> None:
        name = {"name": self._names[call_id]} if call_id in self._names else {}
        self._turns.append(_Turn("tool", name | {"tool_call_id": call_id}, [text]))

    def _turn(self, role: str) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]
