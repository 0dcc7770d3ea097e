"""The ways in which models write tool calls: how to know each, read it, write it and enforce it.

transformers' response parser wants a description that these checkpoints do not ship, and gives a
call's arguments only once they are complete.
"""

import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from spectre_ray.api.cursor import Cursor, Reading, UnreadableError, copy_json, escaped, read_string
from spectre_ray.api.job import Json, ToolFormatName
from spectre_ray.api.json_schema import member
from spectre_ray.api.lark import Lark, literal
from spectre_ray.api.tool_parameters import Parameter

Own = Callable[[str], str]
"""Marks text as the template's own, so that it alone can spell a marker."""

_NAME = re.compile(r"[\w.:-]*")
_KEY = re.compile(r"[^<>\n]*")
_SPARE_BRACES = re.compile(r"[\s}]*")


class Calls(Protocol):
    """Takes the calls that a format reads."""

    def schema(self, name: str) -> Json:
        """Raises `UnreadableError` unless the answer may call it."""

    def is_bound(self, name: str) -> bool:
        """Whether a grammar holds its calls to their schema."""

    def begin(self, name: str) -> None: ...

    def write(self, arguments: str) -> None: ...

    def end(self) -> None: ...


class ToolFormat(ABC):
    signature: str  # a pattern for what a template in this format writes
    opener = "<tool_call>"
    markers: tuple[str, ...] = ("<tool_call>", "</tool_call>")  # which the text must not hide
    separator = "\n"
    leads: tuple[str, ...] = ()  # if it has these, calls come only at the start of an answer
    restarts: tuple[str, ...] = ()  # where else a call can begin, after an unreadable one
    takes_objects_only = False  # as arguments in a chat's history
    takes_one_call = False  # in each message of a history

    @abstractmethod
    def read(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        """One call, or those that share an opener."""

    @abstractmethod
    def write(self, name: str, arguments: Any, own: Own = str) -> str: ...

    @abstractmethod
    def _after_opener(self, lark: Lark, schemas: dict[str, Json]) -> str:
        """The grammar of one call."""

    def answers(
        self, lark: Lark, schemas: dict[str, Json], parallel: bool, may_talk: bool
    ) -> list[str]:
        """The grammar's alternatives for an answer."""
        # A model that wants a new paragraph, to make up the results, would otherwise take the
        # nearest thing that is allowed: a new line, and so the same calls again.
        calls = self._calls(lark, schemas, parallel) + r' "\n\n"?'
        if may_talk:
            return ["ANYTHING", f"{lark.up_to(self.opener)} {calls}"]
        return [f"{lark.text(self.opener)} {calls}"]

    def _calls(self, lark: Lark, schemas: dict[str, Json], parallel: bool) -> str:
        """The grammar of all that follows the first opener."""
        call = self._after_opener(lark, schemas)
        return call + rf' ("\n"? {lark.text(self.opener)} {call})*' * parallel

    def with_valid_ids(self, message: Json) -> Json:
        """A message of a history, with call ids that this format's templates take."""
        return message

    def unenforced(self, schema: Json) -> list[str]:
        """The keywords at the top of a tool's schema that this format's grammar leaves out."""
        return []


class Hermes(ToolFormat):
    signature = r"<tool_call>\s*\{"

    def read(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        yield from cursor.expect(self.opener)
        yield from _read_json_call(cursor, calls)
        yield from cursor.span(_SPARE_BRACES)
        yield from cursor.close("</tool_call>")

    def write(self, name: str, arguments: Any, own: Own = str) -> str:
        call = _dump({"name": name, "arguments": arguments})
        return own("<tool_call>\n") + call + own("\n</tool_call>")

    def _after_opener(self, lark: Lark, schemas: dict[str, Json]) -> str:
        call = _json_call(lark, schemas, "arguments")
        return lark.rule(rf'"\n" {call} "\n" {lark.text("</tool_call>")}')


class Llama3(ToolFormat):
    signature = r'"name".{0,40}"parameters"'
    opener, markers, separator = "<|python_tag|>", (), "; "
    leads, restarts = ("{", opener), ('; {"name"',)
    takes_one_call = True

    def read(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        yield from cursor.skip(self.opener)
        yield from cursor.skip(";")
        while True:
            yield from _read_json_call(cursor, calls)
            yield from cursor.accept(";")
            yield from cursor.space()
            if not (yield from cursor.sees("{")):
                return

    def write(self, name: str, arguments: Any, own: Own = str) -> str:
        return _dump({"name": name, "parameters": arguments})

    def _after_opener(self, lark: Lark, schemas: dict[str, Json]) -> str:
        return _json_call(lark, schemas, "parameters")

    def answers(
        self, lark: Lark, schemas: dict[str, Json], parallel: bool, may_talk: bool
    ) -> list[str]:
        call = self._after_opener(lark, schemas)
        tag = "" if lark.token_id(self.opener) is None else f"{lark.text(self.opener)}? "
        return [tag + call + f' ("; " {call})*' * parallel] + [r"/[^{\s](?s:.*)/"] * may_talk


class Mistral(ToolFormat):
    """Older models write one JSON list, and newer ones `[TOOL_CALLS]name[ARGS]{}` for each call."""

    signature = r"\[TOOL_CALLS\]"
    opener, markers, separator = "[TOOL_CALLS]", ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"), ""
    restarts = (', {"name"',)

    def read(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        yield from cursor.skip(self.opener)
        if (yield from cursor.accept("[")) or (yield from cursor.skip(",")):
            yield from _read_json_call(cursor, calls)
            while (yield from cursor.accept(",")):
                yield from _read_json_call(cursor, calls)
            yield from cursor.skip("]")
            return
        calls.schema(name := (yield from cursor.span(_NAME)))
        if (yield from cursor.skip("[CALL_ID]")):
            yield from cursor.span(_NAME)
        yield from cursor.skip("[ARGS]")
        yield from _read_arguments(cursor, calls, name)

    def write(self, name: str, arguments: Any, own: Own = str) -> str:
        return own(self.opener) + name + own("[ARGS]") + _dump(arguments)

    def with_valid_ids(self, message: Json) -> Json:
        """Nine letters and digits."""

        def short(id_: str) -> str:
            is_short = len(id_) == 9 and id_.isalnum()
            return id_ if is_short else hashlib.sha256(id_.encode()).hexdigest()[:9]

        if message["role"] == "tool":
            return message | {"tool_call_id": short(message.get("tool_call_id", ""))}
        calls = [call | {"id": short(call["id"])} for call in message.get("tool_calls", [])]
        return message | {"tool_calls": calls} if calls else message

    def _after_opener(self, lark: Lark, schemas: dict[str, Json]) -> str:
        call_id = f"({lark.text('[CALL_ID]')} /[A-Za-z0-9]{{9}}/)?"
        return lark.any_of(
            f"{literal(name)} {call_id} {lark.text('[ARGS]')} {lark.json(schema)}"
            for name, schema in schemas.items()
        )

    def _calls(self, lark: Lark, schemas: dict[str, Json], parallel: bool) -> str:
        call = _json_call(lark, schemas, "arguments")
        more = f'(", " {call})*' * parallel
        return lark.any_of([super()._calls(lark, schemas, parallel), f'" "? "[" {call} {more} "]"'])


class _Tagged(ToolFormat):
    """Each argument stands between tags of its own, and a string is neither quoted nor escaped."""

    takes_objects_only = True
    key_tag: str
    value_ends: tuple[str, ...]  # the first is what the template writes

    @abstractmethod
    def _read_value_start(self, cursor: Cursor) -> Reading[None]: ...

    @abstractmethod
    def _argument(self, lark: Lark, key: str, value: str) -> str:
        """Its grammar, given that of the key and that of the value with its closing tag."""

    def _read_arguments(self, cursor: Cursor, calls: Calls, name: str, end: str) -> Reading[None]:
        schema, is_bound, separator = calls.schema(name), calls.is_bound(name), ""
        calls.begin(name)
        calls.write("{")
        while (yield from cursor.accept(self.key_tag)):
            key = (yield from cursor.span(_KEY)).strip()
            yield from self._read_value_start(cursor)
            calls.write(f"{separator}{_dump(key)}: ")
            yield from self._read_value(cursor, calls, Parameter(key, schema, is_bound))
            separator = ", "
        if not (yield from cursor.sees("</tool_call>")):
            yield from cursor.expect(end)
        calls.write("}")
        calls.end()
        yield from cursor.close("</tool_call>")

    def _read_value(self, cursor: Cursor, calls: Calls, parameter: Parameter) -> Reading[None]:
        ends, pieces = (*self.value_ends, "</tool_call>"), list[str]()
        if is_streamed := parameter.is_bare and not parameter.is_nullable:
            calls.write('"')
        emit = (lambda text: calls.write(escaped(text))) if is_streamed else pieces.append
        if (end := (yield from cursor.copy_until(ends, emit))) not in self.value_ends:
            raise UnreadableError  # or it would run on into the next call
        cursor.take(len(end))
        calls.write('"' if is_streamed else parameter.as_json("".join(pieces)))

    def _arguments(self, lark: Lark, schema: Json) -> str:
        end = self.value_ends[0]
        keys = [*member(schema, "properties", dict)]
        required = dict.fromkeys(k for k in member(schema, "required", list) if isinstance(k, str))
        if not keys and not required and schema.get("additionalProperties") is not False:
            return "(" + self._argument(lark, r"/[^<>\n]+/", lark.up_to(end)) + ")*"
        arguments = []
        for key in dict.fromkeys([*keys, *required]):
            parameter = Parameter(key, schema, is_bound=True)
            if not parameter.is_bare:
                value = f"{lark.json(parameter.standalone_schema())} {lark.text(end)}"
            elif parameter.words:
                words = map(literal, parameter.words + ["null"] * parameter.is_nullable)
                value = f"{lark.any_of(words)} {lark.text(end)}"
            else:
                value = lark.up_to(end)
            argument = lark.rule(self._argument(lark, literal(key), value))
            arguments.append(argument + "?" * (key not in required))
        return " ".join(arguments)

    def unenforced(self, schema: Json) -> list[str]:
        whole = ("$ref", "anyOf", "oneOf", "allOf", "enum", "const", "not", "if", "dependencies")
        by_key = ("minProperties", "maxProperties", "patternProperties", "propertyNames")
        found = [
            k for k in (*whole, *by_key, "dependentRequired", "dependentSchemas") if k in schema
        ]
        is_map = member(schema, "additionalProperties", dict) and not schema.get("properties")
        return found + ["additionalProperties"] * bool(is_map)


class Qwen3Coder(_Tagged):
    signature = r"<tool_call>\s*<function="
    key_tag, value_ends = "<parameter=", ("\n</parameter>", "</parameter>")

    def read(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        yield from cursor.expect(self.opener)
        yield from cursor.expect("<function=")
        name = yield from cursor.span(_NAME)
        yield from cursor.expect(">")
        yield from self._read_arguments(cursor, calls, name, "</function>")

    def _read_value_start(self, cursor: Cursor) -> Reading[None]:
        yield from cursor.expect(">")
        yield from cursor.skip("\n")

    def write(self, name: str, arguments: Any, own: Own = str) -> str:
        body = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in _as_text(arguments))
        return (
            own("<tool_call>") + f"\n<function={name}>\n{body}</function>\n" + own("</tool_call>")
        )

    def _argument(self, lark: Lark, key: str, value: str) -> str:
        return rf'"<parameter=" {key} ">\n" {value} "\n"'

    def _after_opener(self, lark: Lark, schemas: dict[str, Json]) -> str:
        call = lark.any_of(
            rf'{literal(name)} ">\n" {self._arguments(lark, each)}'
            for name, each in schemas.items()
        )
        return lark.rule(rf'"\n<function=" {call} "</function>\n" {lark.text("</tool_call>")}')


class Glm45(_Tagged):
    """GLM-4.5 puts a newline between tags, and GLM-4.7 does not."""

    signature = r"<tool_call>[^<]*<arg_key>"
    markers = (*ToolFormat.markers, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
    key_tag, value_ends = "<arg_key>", ("</arg_value>",)

    def read(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        yield from cursor.expect(self.opener)
        yield from cursor.space()
        name = yield from cursor.span(_NAME)
        yield from self._read_arguments(cursor, calls, name, "</tool_call>")

    def _read_value_start(self, cursor: Cursor) -> Reading[None]:
        yield from cursor.expect("</arg_key>")
        yield from cursor.expect("<arg_value>")

    def write(self, name: str, arguments: Any, own: Own = str) -> str:
        body = "".join(
            own("<arg_key>") + key + own("</arg_key>\n<arg_value>") + value + own("</arg_value>\n")
            for key, value in _as_text(arguments)
        )
        return own("<tool_call>") + f"{name}\n{body}" + own("</tool_call>")

    def _argument(self, lark: Lark, key: str, value: str) -> str:
        opened, closed, started = map(lark.text, ("<arg_key>", "</arg_key>", "<arg_value>"))
        return rf'{opened} {key} {closed} "\n"? {started} {value} "\n"?'

    def _after_opener(self, lark: Lark, schemas: dict[str, Json]) -> str:
        call = lark.any_of(
            rf'{literal(name)} "\n"? {self._arguments(lark, each)}'
            for name, each in schemas.items()
        )
        return lark.rule(f"{call} {lark.text('</tool_call>')}")


TOOL_FORMATS: dict[ToolFormatName, ToolFormat] = {
    "qwen3_coder": Qwen3Coder(),
    "glm45": Glm45(),
    "hermes": Hermes(),
    "mistral": Mistral(),
    "llama3": Llama3(),
}
"""The least distinctive signature comes last."""


def _read_json_call(cursor: Cursor, calls: Calls) -> Reading[None]:
    """`{"name": NAME, "arguments": {}}`, in either order."""
    name, is_read, has_strays, early = "", False, False, list[str]()
    yield from cursor.expect("{")
    while True:
        key = yield from read_string(cursor)
        yield from cursor.expect(":")
        if key == "name" and not name:
            calls.schema(name := (yield from read_string(cursor)))
        elif is_read or early or key not in ("arguments", "parameters"):
            has_strays |= key not in ("id", "type")
            yield from copy_json(cursor, lambda _: None)
        elif name:
            yield from _read_arguments(cursor, calls, name)
            is_read = True
        else:
            yield from copy_json(cursor, early.append)
        if not (yield from cursor.accept(",")):
            break
    is_closed = yield from cursor.skip("}")
    if not is_read:
        if not (name and is_closed) or (has_strays and not early):  # which may be its arguments
            raise UnreadableError
        yield from _read_arguments(Cursor("".join(early) or "{}", is_final=True), calls, name)


def _read_arguments(cursor: Cursor, calls: Calls, name: str) -> Reading[None]:
    """An object, or a string that holds one."""
    yield from cursor.space()
    if (yield from cursor.sees('"')):
        cursor = Cursor((yield from read_string(cursor)).strip() or "{}", is_final=True)
    if not (yield from cursor.sees("{")):
        raise UnreadableError
    calls.begin(name)
    yield from copy_json(cursor, calls.write)
    calls.end()


def _json_call(lark: Lark, schemas: dict[str, Json], arguments_key: str) -> str:
    def opening(name: str) -> str:
        return literal(f'{{"name": "{name}", "{arguments_key}": ')

    return lark.any_of(f'{opening(name)} {lark.json(each)} "}}"' for name, each in schemas.items())


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _as_text(arguments: Json) -> Iterable[tuple[str, str]]:
    return ((k, v if isinstance(v, str) else _dump(v)) for k, v in arguments.items())
