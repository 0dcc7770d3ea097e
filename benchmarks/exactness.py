"""Checks greedy answers against transformers in fp32, under every policy, alone and batched.

Serve serve_configs/fleet.yaml, then: python -m benchmarks.exactness PROMPTS.jsonl
"""

import asyncio
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.driver import TARGET, Driver
from spectre_ray.tools.prompts import Prompt, load_dataset

SOURCE, TOKENS = "HuggingFaceTB/SmolLM2-1.7B-Instruct", 32


def reference(prompts: list[Prompt]) -> list[tuple[str, int]]:
    """Each answer's text, and its length in tokens."""
    tokenizer: Any = AutoTokenizer.from_pretrained(SOURCE, padding_side="left")
    model: Any = AutoModelForCausalLM.from_pretrained(SOURCE, dtype=torch.float32)
    chats = [prompt.messages for prompt in prompts]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    rows = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)
    answers = []
    for row in rows[:, inputs["input_ids"].shape[1] :].tolist():
        length = (
            row.index(tokenizer.eos_token_id) + 1 if tokenizer.eos_token_id in row else len(row)
        )
        answers.append((tokenizer.decode(row, skip_special_tokens=True), length))
    return answers


async def main(prompts: list[Prompt], expected: list[tuple[str, int]]) -> bool:
    driver, all_equal = Driver(), True
    for policy in ("off", "ordinary", "parallel", "hybrid", "auto"):
        await driver.set_policy(TARGET, policy)
        # Each policy prefills once, in the batch. The runs alone then also check the prefix cache,
        # and under `auto` the drafts from earlier answers.
        batched = await asyncio.gather(
            *(driver.ask(TARGET, prompt, TOKENS, cache_salt=policy) for prompt in prompts)
        )
        alone = [await driver.ask(TARGET, prompt, TOKENS, cache_salt=policy) for prompt in prompts]
        for name, replies in (("batched", batched), ("alone", alone)):
            got = [(reply.text, reply.completion_tokens) for reply in replies]
            equal = sum(ours == theirs for ours, theirs in zip(got, expected, strict=True))
            accepted = sum(reply.speculation.accepted for reply in replies if reply.speculation)
            print(f"{policy}, {name}: {equal} of {len(got)} equal, {accepted} drafts accepted")
            all_equal &= equal == len(got)
    await driver.set_policy(TARGET, None)
    return all_equal


if __name__ == "__main__":
    dataset = load_dataset(Path(sys.argv[1]))
    sys.exit(not asyncio.run(main(dataset, reference(dataset))))
