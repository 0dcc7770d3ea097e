"""Cuts a file of JSON Lines, or a JSON array, into records, going on past those that are broken."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from spectre_ray.advise.errors import AdviceError
from spectre_ray.bench.dataset import plain_newlines

MAX_BYTES = 256 * 2**20

# Joining files leaves byte-order marks between records, and DOS tools end a file with Ctrl-Z.
_GAP = re.compile(r"[\s,\ufeff\x1a]*")
_OPENS_MORE_LINES = ("{", "[", ",")


class Skipped(NamedTuple):
    place: str
    reason: str


def read_records(path: Path) -> Iterator[tuple[str, object] | Skipped]:
    """Each record with its place: a line, or an entry of an array."""
    text, decoder = _text(path), json.JSONDecoder()
    line, counted, end = 1, 0, 0
    while (gap := _GAP.match(text, end)) and (start := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        place, rest = f"{path.name} line {line}", text[start : text.index("\n", start)]
        is_spread = rest.rstrip().endswith(_OPENS_MORE_LINES)
        source, offset = (text, 0) if is_spread else (rest, start)
        try:
            value, end = decoder.raw_decode(source, start - offset)
        except (ValueError, RecursionError) as error:
            yield Skipped(place, _complaint(error, is_spread))
            end = _next_record(text, start, is_spread)
            continue
        end += offset
        if isinstance(value, list) and not (value and _is_message(value[0])):
            yield from ((f"{place}, entry {n}", each) for n, each in enumerate(value, start=1))
        else:
            yield place, value


def _text(path: Path) -> str:
    """Bytes that do not decode spoil only their own record."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise AdviceError(
                f"{path} is over the limit of {MAX_BYTES >> 20} MiB; use a part of it"
            )
        text = raw.decode(json.detect_encoding(raw), "surrogateescape")
    except OSError as error:
        raise AdviceError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise AdviceError(f"{path} is not valid {error.encoding}; save it as UTF-8") from error
    return plain_newlines(text) + "\n"


def _complaint(error: Exception, is_spread: bool) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return "not readable JSON: nested too deeply, or a number is too long"
    where = f"line {error.lineno}, " * is_spread
    return f"not valid JSON ({error.msg.removesuffix(' at')} at {where}column {error.colno})"


def _next_record(text: str, start: int, is_spread: bool) -> int:
    """Past the broken one's first line, and its indented or closing ones."""
    end = text.index("\n", start)
    found = re.compile(r"\n[^\s\]}]").search(text, end) if is_spread else None
    return found.start() if found else len(text) if is_spread else end


def _is_message(value: object) -> bool:
    return isinstance(value, dict) and bool({"role", "from"} & value.keys())
