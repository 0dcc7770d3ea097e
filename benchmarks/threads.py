"""Which policy and thread counts decode fastest on two cores.

Serve benchmarks/threads.yaml, then: python -m benchmarks.threads PROMPTS.jsonl
"""

import asyncio
import sys
from collections import defaultdict
from pathlib import Path

from benchmarks.driver import Driver, decode_speed
from spectre_ray.tools.completions import Completion
from spectre_ray.tools.measurement import rotated
from spectre_ray.tools.prompts import Prompt, load_dataset

ARMS = [("2+2", "ordinary"), ("2+2", "hybrid"), ("2+1", "hybrid"), ("1+1", "hybrid")]
PROMPTS, TOKENS = 4, 48


async def main(prompts: list[Prompt]) -> None:
    driver = Driver()
    replies: dict[tuple[str, str], list[Completion]] = defaultdict(list)
    for index, prompt in enumerate(prompts[:PROMPTS]):
        for model, policy in rotated(ARMS, index):
            await driver.set_policy(model, policy)
            replies[model, policy].append(await driver.ask(model, prompt, TOKENS))
    for model, policy in ARMS:
        print(f"threads {model}, {policy}: {decode_speed(replies[model, policy]):.2f} tokens/s")


if __name__ == "__main__":
    asyncio.run(main(load_dataset(Path(sys.argv[1]))))
