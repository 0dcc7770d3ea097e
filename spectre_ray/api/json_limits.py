"""Limits the values in a request's JSON, since its cost goes by them more than by its bytes.

Each is parsed, validated, walked by the garbage collector and sent to a replica on an event loop.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from msgspec import json

from spectre_ray.api.errors import ApiError
from spectre_ray.api.field_types import MAX_CHOICES

MAX_VALUES = 1 << 17
MAX_TOKEN_IDS = 1 << 20  # on top of those, as they stay in flat lists that only C code walks

_ONE_BRACKET = bytes.maketrans(b"{}", b"[]")


class ValueCount(NamedTuple):
    values: int  # at any depth, the outermost included. An object's keys are not values.
    allocated: int  # the strings, arrays and objects among them


def count_values(text: bytes) -> ValueCount:
    """Exact for valid JSON within the limit. It takes a few scans, and parses nothing."""
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    # A string value and its key have four quotes, so this bounds the pieces of the split.
    if (fewest := text.count(b'"') // 4) > MAX_VALUES:
        return ValueCount(fewest, fewest)
    between_strings = text.split(b'"')[::2]
    outline = b'"'.join(between_strings).translate(_ONE_BRACKET, b" \t\r\n")
    containers, keys = outline.count(b"["), outline.count(b'":')
    values = 1 + outline.count(b",") + containers - outline.count(b"[]")
    return ValueCount(values, containers + len(between_strings) - 1 - keys)


def decode_body(body: bytes) -> Any:
    """Raises what `json.decode` does, or a 413."""
    if len(body) <= 2 * MAX_VALUES:  # a value takes a byte, and its comma another
        return json.decode(body)
    count = count_values(body)
    if count.allocated <= MAX_VALUES and count.values <= MAX_VALUES + MAX_TOKEN_IDS:
        fields = json.decode(body)
        if count.values <= MAX_VALUES or count.values - _token_ids(fields) <= MAX_VALUES:
            return fields
    message = (
        f"the request body has over {MAX_VALUES} JSON values, "
        f"not counting up to {MAX_TOKEN_IDS} token ids"
    )
    raise ApiError(413, message)


def have_too_many_values(texts: Sequence[str]) -> bool:
    """Together. These are strings of a body that will be parsed in their turn."""
    if sum(map(len, texts)) <= MAX_VALUES:
        return False
    totals = accumulate(count_values(text.encode()).values for text in texts)
    return any(total > MAX_VALUES for total in totals)


def _token_ids(fields: Any) -> int:
    """The entries in the places for them, which validation then holds to be ids."""
    ids = fields.get("prompt", fields.get("tokens")) if isinstance(fields, dict) else None
    if not isinstance(ids, list) or not ids:
        return 0
    if isinstance(ids[0], list):
        return sum(len(each) for each in ids[:MAX_CHOICES] if isinstance(each, list))
    return len(ids)
