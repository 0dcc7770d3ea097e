"""Finds a prompt and its answer in each record of a log, in the forms that people keep."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from spectre_ray.api.job import Json
from spectre_ray.terminal import printable
from spectre_ray.tools.files import read_text
from spectre_ray.tools.records import Record, Skipped, scan_json

MAX_BYTES = 256 * 2**20

_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "observation": "tool",
}
_TAG_KEYS = ("tag", "tags", "category", "task")
_MODEL_KEYS = ("model", "model_name", "model_id")
_NESTED_KEYS = ("messages", "prompt", "choices", "role", "from")
# What a logger leaves in place of a whole text: a word for it, a row of stars, or a digest.
_REDACTED = re.compile(
    r"[\W_]*redacted([-_ ]by[-_ ]\w+)?[\W_]*"
    r"|[\[<(*_]+[\w :-]{0,20}(redacted|masked|removed|omitted|hidden|scrubbed|filtered)"
    r"[\w ,:-]{0,30}[\]>)*_]+"
    r"|[*\u2588]{3,}|(\w+:)?[0-9a-f]{32,128}",
    re.I,
)
_LONGEST_PLACEHOLDER = 200


@dataclass(frozen=True)
class LoggedRequest:
    place: str
    request: Json  # with "messages", or else a "prompt" that takes no chat template
    answer: Json  # an assistant's message
    max_tokens: int | None
    was_cut: bool  # by that
    was_sampled: bool
    tags: tuple[str, ...]
    model: str | None  # that answered, if the log says


@dataclass
class Log:
    requests: list[LoggedRequest] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)


def read_logs(paths: Sequence[Path]) -> Log:
    """The Batch API's input and output lines are joined by `custom_id`, across the files."""
    log, halves = Log(), dict[str, tuple[str, Json]]()
    for item in (item for path in paths for item in _records(path)):
        if isinstance(item, Skipped):
            log.skipped.append(item)
            continue
        place, value = item
        record = _fields({"messages": value} if isinstance(value, list) else value)
        if "custom_id" in record and not _is_whole(record):
            key = str(record["custom_id"])
            other = halves.pop(key, None)
            if other is None or ("body" in other[1]) == ("body" in record):
                halves[key] = place, record
                log.skipped += [Skipped(other[0], "its custom_id is used again")] if other else []
                continue
            record = other[1] | record
        try:
            log.requests.append(_logged(place, record))
        except ValueError as error:
            log.skipped.append(Skipped(place, str(error)))
    lone = "half of a Batch API pair; give the input file and the output file together"
    log.skipped += [Skipped(place, lone) for place, _ in halves.values()]
    return log


def _records(path: Path) -> Iterator[Record | Skipped]:
    name = printable(path.name)
    for item in scan_json(read_text(path, MAX_BYTES, strict=False), _is_message):
        if isinstance(item, Skipped):
            yield Skipped(f"{name} {item.place}", item.reason)
        else:
            yield f"{name} {item[0]}", item[1]


def _is_message(value: object) -> bool:
    return isinstance(value, dict) and bool({"role", "from"} & value.keys())


def _is_whole(record: Json) -> bool:
    if "body" in record:
        return "response" in record
    return not record.keys() <= {"id", "custom_id", "response", "error", *_TAG_KEYS}


def _logged(place: str, record: Json) -> LoggedRequest:
    request = _fields(record.get("request") or record.get("body")) or record
    request = _fields(request.get("body")) or request
    prompt = _prompt(request)
    _check_not_redacted(prompt)
    answer, finish_reason = _answer(record)
    _check_not_redacted(answer)
    # An earlier assistant turn is history: another model may have written it, or another record.
    if answer is None and isinstance(prompt, list) and prompt and prompt[-1]["role"] == "assistant":
        prompt, answer = prompt[:-1], prompt[-1]
    if answer is None:
        raise ValueError(
            'no answer: expected "response", "completion" or an assistant message at the end'
        )
    if not prompt:
        raise ValueError("nothing comes before the answer")
    if isinstance(prompt, list) and not any(turn.get("content") for turn in prompt):
        raise ValueError("its prompt has no text")

    kept: Json = {k: request[k] for k in ("tools", "chat_template_kwargs") if k in request}
    kept |= {"messages" if isinstance(prompt, list) else "prompt": prompt}
    try:
        json.dumps([kept, answer], ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise ValueError("its text is not valid Unicode; save the file as UTF-8") from None
    return LoggedRequest(
        place,
        kept,
        answer,
        int(_number(request.get("max_completion_tokens") or request.get("max_tokens"))) or None,
        was_cut=finish_reason == "length",
        was_sampled=_number(request.get("temperature")) > 0,
        tags=_tags(record, request),
        model=_model(record, request),
    )


def _check_not_redacted(value: object) -> None:
    match value:
        case str() if len(value) <= _LONGEST_PLACEHOLDER and _REDACTED.fullmatch(value.strip()):
            raise ValueError(f"its text is redacted, as {value.strip()!r}; log the real texts")
        case {"role": "tool"}:  # a tool may well return a digest
            pass
        case {"content": inner} | {"text": inner}:
            _check_not_redacted(inner)
        case list():
            for each in value:
                if isinstance(each, dict):
                    _check_not_redacted(each)


def _model(record: Json, request: Json) -> str | None:
    """The response knows best, since a gateway may pass a request on to another model."""
    response = _fields(record.get("response"))
    sources = (
        _fields(response.get("body")),
        response,
        record,
        request,
        _fields(record.get("metadata")),
    )
    names = (each.get(key) for each in sources for key in _MODEL_KEYS)
    return next((printable(n.strip()) for n in names if isinstance(n, str) and n.strip()), None)


def _prompt(request: Json) -> list[Json] | str:
    system = request.get("system")
    opening = [{"role": "system", "content": system}] if system and isinstance(system, str) else []
    for key in ("messages", "conversations", "conversation", "prompt"):
        if isinstance(turns := _parsed(request.get(key)), list) and (
            key != "prompt" or all(isinstance(turn, dict) for turn in turns)
        ):
            return opening + [_message(turn) for turn in turns]
    match request:
        case {"prompt": str(text) | [str(text)]}:
            return text
        case {"instruction": str(text)}:
            content = f"{text}\n\n{request['input']}" if request.get("input") else text
            return [*opening, {"role": "user", "content": content}]
    raise ValueError('no prompt: expected "messages", "conversations", "request" or "prompt"')


def _answer(record: Json) -> tuple[Json | None, object]:
    """Unless it is among the messages. Also returns its finish reason."""
    given = next((record[k] for k in ("response", "completion", "output") if k in record), None)
    response = _fields(given)
    response = _fields(response.get("body")) or response
    if record.get("error") or (response.get("error") and not isinstance(given, str)):
        raise ValueError("the request failed, so it has no answer")
    match response.get("choices", record.get("choices")):
        case [{"message": dict(message)} as choice, *_]:
            return _message(message), choice.get("finish_reason")
        case [{"text": str(text)} as choice, *_]:
            return {"content": text}, choice.get("finish_reason")
    match given:
        case str(text):
            return {"content": text}, record.get("finish_reason")
        case ({"content": _} as turn) | [{"content": _} as turn]:
            return _message(turn), record.get("finish_reason")
    if given is not None:
        raise ValueError('its response has no "choices" with a "message" or a "text"')
    return None, record.get("finish_reason")


def _message(turn: object) -> Json:
    if not isinstance(turn, dict):
        raise ValueError('each message must be an object with "role" and "content"')
    message = _fields(turn)
    role = str(message.get("role", message.get("from", "assistant"))).strip().lower()
    content = {"content": message["value"]} if "value" in message else {}
    return content | message | {"role": _ROLES.get(role, role)}


def _tags(record: Json, request: Json) -> tuple[str, ...]:
    sources = record, _fields(record.get("metadata")), _fields(request.get("metadata"))
    found: object = next((each[key] for each in sources for key in _TAG_KEYS if key in each), [])
    tags = found if isinstance(found, list) else [found]
    names = (printable(str(tag).strip()) for tag in tags if isinstance(tag, str | int))
    return tuple(dict.fromkeys(name for name in names if name))


def _fields(value: object) -> Json:
    """Exports from tables spell an absent field as null."""
    value = _parsed(value)
    return {k: v for k, v in value.items() if v is not None} if isinstance(value, dict) else {}


def _number(value: Any) -> float:
    """Exports from tables may spell 12 as 12.0, or as text. Anything else counts as 0."""
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(number := float(value)):
            return number
    return 0


def _parsed(value: object) -> Any:
    """Exports from tables also keep a request, a response or a list of messages as a string."""
    if isinstance(value, str) and any(f'"{key}"' in value for key in _NESTED_KEYS):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value
