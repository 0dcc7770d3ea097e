"""Reads prompts from a JSON Lines file or a JSON array."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from spectre_ray.bench.errors import BenchError
from spectre_ray.bench.prompts import Prompt
from spectre_ray.bench.text import printable

MAX_BYTES = 64 * 2**20

# Joining files leaves byte-order marks between records, and DOS tools end a file with Ctrl-Z.
_BETWEEN_RECORDS = re.compile(r"[\s\ufeff\x1a]*")
_CRLF = re.compile(r"(?<!\r)\r++\n")  # tried once for a run of returns, not from each of them


def load_dataset(path: Path) -> list[Prompt]:
    """Return every prompt in the file, each named by its place in it."""
    try:
        prompts = [_prompt(place, record) for place, record in json_records(read_text(path))]
    except OSError as error:
        raise BenchError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise BenchError(f"{path}: {error}") from error
    if not prompts:
        raise BenchError(f'{path} has no prompts; write one a line, as {{"prompt": "..."}}')
    return prompts


def read_text(path: Path) -> str:
    with path.open("rb") as file:
        raw = file.read(MAX_BYTES + 1)
    if len(raw) > MAX_BYTES:
        raise ValueError(f"larger than the limit of {MAX_BYTES // 2**20} MiB; use a part of it")
    encoding = json.detect_encoding(raw)
    try:
        return plain_newlines(raw.decode(encoding))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ValueError(
            f"line {line}: not valid {error.encoding.upper()}; save the file as UTF-8"
        ) from error


def plain_newlines(text: str) -> str:
    return _CRLF.sub("\n", text).replace("\r", "\n")


def json_records(text: str) -> Iterator[tuple[str, object]]:
    """Yield each record with its place: a line, or an entry of an array."""
    decoder = json.JSONDecoder()
    line, counted, end = 1, 0, 0
    while (gap := _BETWEEN_RECORDS.match(text, end)) and (start := gap.end()) < len(text):
        line += text.count("\n", counted, start)
        counted = start
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            near = text[error.pos : error.pos + 20].partition("\n")[0]
            raise ValueError(
                f"line {line}: not valid JSON ({error.msg}: "
                f"line {error.lineno}, column {error.colno}, at {near!r})"
            ) from error
        except RecursionError as error:
            raise ValueError(f"line {line}: nested too deeply") from error
        if isinstance(value, list):
            for entry, record in enumerate(value, start=1):
                yield f"entry {entry} of the array at line {line}", record
        else:
            yield f"line {line}", value


def _prompt(place: str, record: object) -> Prompt:
    # Exports from tables spell an absent field as null.
    fields = {k: v for k, v in record.items() if v is not None} if isinstance(record, dict) else {}
    label = fields.get("category")
    category = printable(str(label)) if isinstance(label, str | int) else None
    match fields:
        case {"turns": [str(text), *_]} | {"prompt": str(text)} if text.strip():
            prompt = Prompt.from_text(place, text, category)
        case {"messages": [_, *_] as messages} if all(map(_is_message, messages)):
            prompt = Prompt(place, messages, category)
        case {"turns": _}:
            raise ValueError(f'{place}: "turns" must be a list that starts with a non-empty string')
        case {"prompt": _}:
            raise ValueError(f'{place}: "prompt" must be a non-empty string')
        case {"messages": _}:
            raise ValueError(f'{place}: "messages" must list objects with "role" and "content"')
        case _:
            raise ValueError(f'{place}: expected an object with "turns", "prompt" or "messages"')
    try:
        json.dumps(prompt.messages, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{place}: a \\u escape holds half of a surrogate pair") from error
    return prompt


def _is_message(value: object) -> bool:
    return isinstance(value, dict) and isinstance(value.get("role"), str) and "content" in value
