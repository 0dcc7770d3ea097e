"""Rewriting a 40-line file with one changed name: with a `prediction`, a wrong one, and none.

Serve serve_configs/fleet.yaml, then: python -m benchmarks.rewriting [TURNS]

Plain decoding writes only the start, as its speed does not depend on the text. One arm asks again
under the same cache salt, and so drafts from its earlier answer.
"""

import asyncio
import secrets
import sys
from collections import defaultdict

from benchmarks.driver import TARGET, Decoded, Driver, compare
from spectre_ray.tools.measurement import rotated
from spectre_ray.tools.prompts import Prompt

FILE = """import math


def mean(values):
    if not values:
        raise ValueError("no values")
    return sum(values) / len(values)


def median(values):
    ordered = sorted(values)
    middle = len(ordered) // 2
    if len(ordered) % 2:
        return ordered[middle]
    return (ordered[middle - 1] + ordered[middle]) / 2


def variance(values):
    centre = mean(values)
    squares = [(value - centre) ** 2 for value in values]
    return sum(squares) / len(values)


def deviation(values):
    return math.sqrt(variance(values))


def scale(values, low=0.0, high=1.0):
    least, most = min(values), max(values)
    width = (most - least) or 1
    return [low + (high - low) * (value - least) / width for value in values]


def describe(values):
    return {
        "count": len(values),
        "median": median(values),
        "variance": variance(values),
        "deviation": deviation(values),
    }
"""
ASK = "Rename the function `median` to `midpoint`. Reply with the whole file and nothing else."
PROMPT = Prompt.from_text("rewrite", f"```python\n{FILE}```\n\n{ASK}")
STORY = Prompt.from_text("story", "Write a short story about a lighthouse keeper.")
TOKENS, STORY_TOKENS, PLAIN_TOKENS = 400, 64, 48


def predicting(text: str) -> dict[str, object]:
    return {"prediction": {"type": "content", "content": text}}


async def main(turns: int) -> None:
    driver, results = Driver(), defaultdict[str, list[Decoded]](list)
    await driver.set_policy(TARGET, "auto")
    texts: dict[str, set[str]] = defaultdict(set)
    for turn in range(turns):
        salt = secrets.token_hex(8)
        arms: list[tuple[str, Prompt, int, dict[str, object]]] = [
            ("plain", PROMPT, PLAIN_TOKENS, {"speculation": False}),
            ("auto", PROMPT, TOKENS, {"cache_salt": salt}),
            ("predicted", PROMPT, TOKENS, predicting(FILE)),
            ("story", STORY, STORY_TOKENS, {}),
            ("story, wrongly predicted", STORY, STORY_TOKENS, predicting(FILE)),
        ]
        again = "again", *arms[1][1:]
        for name, prompt, tokens, fields in (*rotated(arms, turn), again):
            reply = await driver.ask(TARGET, prompt, tokens, **fields)
            results[name].append(Decoded(reply.decode_tokens, reply.decode_s))
            texts[f"{prompt.name} {tokens}"].add(reply.text)
    assert all(len(each) == 1 for each in texts.values()), "a draft changed an answer"
    assert texts[f"rewrite {TOKENS}"].pop().startswith(texts[f"rewrite {PLAIN_TOKENS}"].pop())
    for name in ("auto", "predicted", "again"):
        print(f"{name}: {compare(results['plain'], results[name])} times plain")
    wrong = compare(results["story"], results["story, wrongly predicted"])
    print(f"A wrong prediction: {wrong} of the speed with none")


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 4))
