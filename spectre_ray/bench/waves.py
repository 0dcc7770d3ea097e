"""Plans which prompts go together, and in which order the arms get them."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest
from typing import TypeVar

from spectre_ray.bench.prompts import Prompt

T = TypeVar("T")

Job = tuple[Prompt, int]  # a prompt and its repeat


def plan_waves(
    prompts: Sequence[Prompt], repeats: int, concurrency: int, most: int | None
) -> list[list[Job]]:
    """Cut jobs into waves; repeats fill a wave that the prompts alone cannot."""
    if most is not None:
        prompts = _categories_in_turn(prompts)
    jobs = [(prompt, repeat) for repeat in range(repeats) for prompt in prompts]
    return [jobs[start : start + concurrency] for start in range(0, len(jobs), concurrency)][:most]


def rotated(arms: Sequence[T], wave: int) -> list[T]:
    first = wave % len(arms)
    return [*arms[first:], *arms[:first]]


def _categories_in_turn(prompts: Sequence[Prompt]) -> list[Prompt]:
    """Datasets come sorted by task, so their first prompts alone would measure one task."""
    groups = defaultdict(list)
    for prompt in prompts:
        groups[prompt.category].append(prompt)
    return [prompt for turn in zip_longest(*groups.values()) for prompt in turn if prompt]
