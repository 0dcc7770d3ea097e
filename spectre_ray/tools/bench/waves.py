"""Plans which prompts go together, and in which order the arms get them."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import count, islice, zip_longest
from typing import TypeVar

from spectre_ray.tools.bench.prompts import Prompt

T = TypeVar("T")

Job = tuple[Prompt, int]  # a prompt and its repeat


def plan_waves(
    prompts: Sequence[Prompt], repeats: int, concurrency: int, most: int | None
) -> list[list[Job]]:
    """Cut jobs into waves; further repeats fill the last, so that each has the concurrency."""
    if most is not None:
        prompts = _categories_in_turn(prompts)
    waves = math.ceil(len(prompts) * repeats / concurrency)
    jobs = ((prompt, repeat) for repeat in count() for prompt in prompts)
    return [list(islice(jobs, concurrency)) for _ in range(min(waves, most or waves))]


def rotated(arms: Sequence[T], wave: int) -> list[T]:
    first = wave % len(arms)
    return [*arms[first:], *arms[:first]]


def _categories_in_turn(prompts: Sequence[Prompt]) -> list[Prompt]:
    """Datasets come sorted by task, so their first prompts alone would measure one task."""
    groups = defaultdict(list)
    for prompt in prompts:
        groups[prompt.category].append(prompt)
    return [prompt for turn in zip_longest(*groups.values()) for prompt in turn if prompt]
