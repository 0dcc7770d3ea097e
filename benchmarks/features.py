"""Whether speculation still pays with penalties, logprobs or a schema.

Serve serve_configs/fleet.yaml, then: python -m benchmarks.features PROMPTS.jsonl
"""

import asyncio
import sys
from pathlib import Path

from benchmarks.driver import TARGET, Driver, decode_speed
from spectre_ray.tools.completions import Completion
from spectre_ray.tools.measurement import rotated
from spectre_ray.tools.prompts import Prompt, load_dataset

PROMPTS, TOKENS = 3, 48
SCHEMA = {
    "type": "object",
    "properties": {"topic": {"type": "string"}, "answer": {"type": "string"}},
    "required": ["topic", "answer"],
    "additionalProperties": False,
}
FEATURES: dict[str, dict[str, object]] = {
    "penalties": {"frequency_penalty": 0.5, "presence_penalty": 0.5, "repetition_penalty": 1.1},
    "logprobs": {"logprobs": True, "top_logprobs": 5},
    "schema": {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
}


async def main(prompts: list[Prompt]) -> None:
    driver = Driver()
    for name, fields in FEATURES.items():
        arms: dict[bool, list[Completion]] = {False: [], True: []}
        for index, prompt in enumerate(prompts[:: len(prompts) // PROMPTS or 1][:PROMPTS]):
            for on in rotated([False, True], index):
                options = fields | {"temperature": 0.6, "seed": index, "speculation": on}
                arms[on].append(await driver.ask(TARGET, prompt, TOKENS, **options))
        assert [reply.text for reply in arms[True]] == [reply.text for reply in arms[False]]
        counts = [reply.speculation for reply in arms[True] if reply.speculation]
        length = 1 + sum(c.accepted + c.copied_accepted for c in counts) / sum(
            c.rounds for c in counts
        )
        plain, fast = decode_speed(arms[False]), decode_speed(arms[True])
        print(f"{name}: {plain:.2f} to {fast:.2f} tokens/s, {fast / plain:.2f}x, L {length:.2f}")


if __name__ == "__main__":
    asyncio.run(main(load_dataset(Path(sys.argv[1]))))
