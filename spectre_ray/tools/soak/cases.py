"""The requests of a soak. Each has one right answer, whatever happens to the fleet."""

import random
from typing import Any, NamedTuple

from spectre_ray.tools.bench.prompts import BUILT_IN

TARGET, DRAFTER = "target", "drafter"
WINDOW_TOKENS = 256

_PROMPT_CHARS = 120
_SCHEMA = {
    "type": "object",
    "properties": {"topic": {"type": "string", "maxLength": 40}},
    "required": ["topic"],
    "additionalProperties": False,
}
_FEATURES: list[dict[str, Any]] = [
    {"ignore_eos": True},
    {"ignore_eos": True, "temperature": 0.8, "top_p": 0.9},
    {"temperature": 0.7, "n": 2},
    {"stop": [". ", "\n\n"]},
    {"ignore_eos": True, "frequency_penalty": 1.0, "logprobs": 2},
    {
        "temperature": 0.6,
        "response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}},
    },
]


class Case(NamedTuple):
    name: str
    body: dict[str, Any]  # for /v1/completions, so that a model needs no chat template


def draw_cases(draw: random.Random) -> list[Case]:
    """Every feature on both models, and twice on the target."""
    cases: list[Case] = []
    for model in (TARGET, TARGET, DRAFTER):
        for feature in _FEATURES:
            prompt = draw.choice(BUILT_IN).messages[0]["content"][: draw.randint(20, _PROMPT_CHARS)]
            usual = {"model": model, "prompt": prompt, "temperature": 0}
            varied = {"max_tokens": draw.randint(8, 64), "seed": draw.randrange(1000)}
            cases.append(Case(f"case {len(cases)}", usual | varied | feature))
    return cases
