"""Prompts: those of a dataset, and the ones that are used when none is given."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from spectre_ray.terminal import printable
from spectre_ray.tools import ToolError
from spectre_ray.tools.files import read_text, reading
from spectre_ray.tools.records import json_records


@dataclass(frozen=True)
class Prompt:
    name: str
    messages: list[dict[str, Any]]
    category: str | None = None

    @classmethod
    def from_text(cls, name: str, text: str, category: str | None = None) -> Self:
        return cls(name, [{"role": "user", "content": text}], category)


# Acceptance depends on the task, so the set spans easy ones (code) and hard ones (fiction).
_TEXTS = {
    "code": (
        "Write a Python function that merges two sorted lists into one sorted list, "
        "with a docstring and an example."
    ),
    "maths": (
        "A bakery sells rolls at 3 for $2 and loaves at $4 each. Mira buys 18 rolls and 3 loaves "
        "and pays with a $50 note. Work out her change step by step."
    ),
    "explanation": "Explain to a ten-year-old why the Moon seems to change shape during a month.",
    "fiction": "Write the opening of a story about a ferry pilot who finds a door in the fog.",
    "translation": (
        "Translate into French: The library closes early on Friday because the roof is being "
        "repaired. Please return your books before noon, or leave them in the box beside the "
        "main door. We will open again on Monday at the usual time."
    ),
    "summary": (
        "Summarise these notes in three sentences.\n\nThe town council met on Tuesday to discuss "
        "the footbridge, which has been closed since the spring flood. The engineer said that a "
        "repair would take four months and last ten years, while a new bridge would take a year, "
        "cost three times as much and last sixty. Shop owners on the east bank asked for the "
        "quicker option, as their trade has fallen by a third. The council voted for a new "
        "bridge, and for a free bus across the road bridge until it opens."
    ),
    "extraction": (
        "Turn this into a JSON array with the keys name, city and age: Ana, 34, lives in Porto. "
        "Kofi is 27 and lives in Accra. Mei, from Taipei, is 45. Lars of Bergen has turned 61."
    ),
    "email": "Write a polite email asking my landlord to fix a leaking kitchen tap this week.",
}

BUILT_IN = tuple(Prompt.from_text(name, text, name) for name, text in _TEXTS.items())


def load_dataset(path: Path) -> list[Prompt]:
    """Every prompt in the file, each named by its place in it."""
    with reading(path):
        prompts = [_prompt(*record) for record in json_records(read_text(path))]
    if not prompts:
        raise ToolError(f'{path} has no prompts; write one a line, as {{"prompt": "..."}}')
    return prompts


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
