"""Fits a chat to what its template can write, so that no tool, call or result is dropped."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby

from spectre_ray.api.errors import ApiError
from spectre_ray.api.job import Json, ToolFormatName, Tools
from spectre_ray.api.tool_formats import TOOL_FORMATS, Own

FALLBACK: ToolFormatName = "hermes"
"""What a grammar makes a model write if it has no format of its own."""

_DESCRIPTION = "The description of a probe, which is long enough to part its name from its schema"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}}
_TOOL = {"name": "probe", "description": _DESCRIPTION, "parameters": _PARAMETERS}
_CALL = {"name": "probe", "arguments": {"key": "probe-argument"}}
_SYSTEM, _USER = {"role": "system", "content": "probe-system"}, {"role": "user", "content": "a"}
_CALLING = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "123456789", "type": "function", "function": _CALL}],
}
_RESULT = {"role": "tool", "name": "probe", "tool_call_id": "123456789", "content": "probe-result"}


@dataclass(frozen=True)
class Capabilities:
    """What a template really writes."""

    tool_format: ToolFormatName | None
    lists_tools: bool
    writes_calls: bool
    writes_results: bool
    writes_later_systems: bool

    @classmethod
    def probe(
        cls, render: Callable[[list[Json], Json], str], tool_format: ToolFormatName | None
    ) -> "Capabilities":
        """`render` gives nothing for a chat that the template refuses."""
        tools = {"tools": [{"type": "function", "function": _TOOL}]}
        listing, history = render([_USER], tools), render([_USER, _CALLING, _RESULT], tools)
        written = (k for k, v in TOOL_FORMATS.items() if re.search(v.signature, history + listing))
        tool_format = tool_format or next(written, None)
        writes_calls = "probe-argument" in history
        later = render([_SYSTEM | {"content": "a"}, _SYSTEM, _USER], {})
        return cls(
            tool_format,
            lists_tools=_DESCRIPTION in listing,
            writes_calls=writes_calls,
            # A template that knows nothing of tools may print any role, but its model knows three.
            writes_results="probe-result" in history and bool(tool_format or writes_calls),
            writes_later_systems="probe-system" in later,
        )

    def fit(
        self, messages: list[Json], listed: list[Json], tools: Tools | None, own: Own
    ) -> list[Json]:
        """`listed` are the request's tools, and `tools` those that the answer may call."""
        if tools and not tools.required and not self.tool_format:
            message = (
                "this model has no tool support: its chat template writes calls in no format that "
                "we read. Set tool_choice to none, required or one function, or set "
                "tool_call_parser in the model's config"
            )
            raise ApiError(400, message, "tools")
        if not self.writes_later_systems:
            messages = _with_one_system(messages)
        if any("tool_calls" in each or each["role"] == "tool" for each in messages):
            messages = [part for each in messages for part in self._with_calls(each, own)]
            if not self.writes_results:
                messages = _as_users(messages, "tool", "The function returned: ")
        if tools and not self.lists_tools:
            first, *rest = messages
            content = f"{self._introduce(listed, tools, own)}\n\n{first['content']}"
            messages = [first | {"content": content}, *rest]
        return messages

    def _with_calls(self, message: Json, own: Own) -> list[Json]:
        tool_format = TOOL_FORMATS[self.tool_format or FALLBACK]
        message = tool_format.with_valid_ids(message)
        if not (calls := message.get("tool_calls")):
            return [message]
        if tool_format.takes_objects_only:
            calls = list(map(_with_object_arguments, calls))
        if not self.writes_calls:
            functions = (call["function"] for call in calls)
            written = (tool_format.write(f["name"], f["arguments"], own) for f in functions)
            content = "\n".join(
                filter(None, [message["content"], tool_format.separator.join(written)])
            )
            return [{k: v for k, v in message.items() if k != "tool_calls"} | {"content": content}]
        if tool_format.takes_one_call:
            first, *rest = ({"tool_calls": [call]} for call in calls)
            return [message | first, *({"role": "assistant", "content": ""} | c for c in rest)]
        return [message | {"tool_calls": calls}]

    def _introduce(self, listed: list[Json], tools: Tools, own: Own) -> str:
        functions = [each["function"] for each in listed]
        lines = [json.dumps(f, ensure_ascii=False) for f in functions if f["name"] in tools.schemas]
        example = TOOL_FORMATS[self.tool_format or FALLBACK].write("NAME", {"KEY": "VALUE"}, own)
        return "\n".join(["You can call these functions:", *lines, "A call looks like:", example])


def _with_one_system(messages: list[Json]) -> list[Json]:
    """Those at the start become one, and later ones a user's."""
    count = next((i for i, each in enumerate(messages) if each["role"] != "system"), len(messages))
    rest = _as_users(messages[count:], "system")
    content = "\n\n".join(each["content"] for each in messages[:count])
    return [messages[0] | {"content": content}, *rest] if count else rest


def _as_users(messages: list[Json], role: str, label: str = "") -> list[Json]:
    """Those of `role` join the user's beside them, as many templates want roles to alternate."""
    fitted: list[Json] = []
    for _, group in groupby(messages, lambda message: message["role"] in (role, "user")):
        run = list(group)
        if any(each["role"] == role for each in run):
            texts = (label * (each["role"] == role) + each["content"] for each in run)
            run = [{"role": "user", "content": "\n".join(texts)}]
        fitted += run
    return fitted


def _with_object_arguments(call: Json) -> Json:
    """A broken call comes back from its client, and must not end the conversation."""
    function = call["function"]
    if isinstance(function["arguments"], dict):
        return call
    return call | {"function": function | {"arguments": {"arguments": function["arguments"]}}}
