"""A benchmark prompt, and the ones used when no dataset is given."""

from dataclasses import dataclass
from typing import Any, Self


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
