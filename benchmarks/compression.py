"""Context compression on and off, on long prompts.

Serve benchmarks/compression.yaml, then: python -m benchmarks.compression PROMPTS.jsonl
Each prompt is the file's longest ones joined, with a request to summarise them.
"""

import asyncio
import sys
from collections import defaultdict
from pathlib import Path

from benchmarks.driver import Driver, decode_speed, drafters
from spectre_ray.tools.completions import Completion
from spectre_ray.tools.measurement import rotated
from spectre_ray.tools.prompts import Prompt, load_dataset

PROMPTS, PROMPT_CHARACTERS, TOKENS = 3, 9200, 64


def long_prompts(sources: list[Prompt]) -> list[Prompt]:
    texts = sorted((str(source.messages[0]["content"]) for source in sources), key=len)
    prompts = []
    for index in range(PROMPTS):
        joined = ""
        while len(joined) < PROMPT_CHARACTERS:
            joined += texts.pop() + "\n\n"
        content = joined[:PROMPT_CHARACTERS] + "\n\nSummarise the texts above in one paragraph."
        prompts.append(Prompt(str(index), [{"role": "user", "content": content}]))
    return prompts


async def main(prompts: list[Prompt]) -> None:
    driver = Driver()
    await driver.until(lambda status: drafters(status, "whole") and drafters(status, "compressed"))
    replies: dict[str, list[Completion]] = defaultdict(list)
    for index, prompt in enumerate(prompts):
        for model in rotated(["whole", "compressed"], index):
            replies[model].append(await driver.ask(model, prompt, TOKENS, cache_salt="long"))
        # Only its decoding is compared, so the plain arm may reuse the cached prompt.
        plain = await driver.ask("whole", prompt, TOKENS, cache_salt="long", speculation=False)
        replies["plain"].append(plain)
        assert len({arm[-1].text for arm in replies.values()}) == 1

    print("Prompt tokens:", [reply.prompt_tokens for reply in replies["plain"]])
    print(f"plain: {decode_speed(replies['plain']):.2f} tokens/s")
    for model in ("whole", "compressed"):
        totals = (await driver.replica(model))["totals"]
        print(
            f"{model}: draft step {1e3 * totals['draft_s'] / totals['draft_steps']:.1f} ms, "
            f"accepted length {1 + totals['accepted'] / totals['drafted_rows']:.2f}, "
            f"{decode_speed(replies[model]):.2f} tokens/s, "
            f"first token {sum(r.ttft_s or 0 for r in replies[model]) / len(prompts):.1f} s"
        )


if __name__ == "__main__":
    asyncio.run(main(long_prompts(load_dataset(Path(sys.argv[1])))))
