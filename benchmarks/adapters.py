"""What adapters cost a batch, and how much of its base's speed-up an adapter keeps.

    python -m benchmarks.adapters write FOLDER      # then serve FOLDER/fleet.yaml
    python -m benchmarks.adapters run PROMPTS

The eight adapters are random, of rank 16 on every projection. Each changes a weight matrix by 3%
of its norm, which is enough to change most answers.
"""

import asyncio
import json
import sys
import time
from collections import defaultdict
from pathlib import Path

import torch
import yaml
from safetensors.torch import save_file

from benchmarks.driver import TAIL, TARGET, Decoded, Driver, compare
from spectre_ray.models.adapter import CONFIG, WEIGHTS, projections
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.tensors import read_tensor
from spectre_ray.tools.measurement import rotated
from spectre_ray.tools.prompts import load_dataset

SOURCES = {
    TARGET: "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    TAIL: "HuggingFaceTB/SmolLM2-135M-Instruct",
}
NAMES = [f"adapter-{number}" for number in range(8)]
RANK, CHANGE = 16, 0.03
BATCH_WAVES, BATCH_TOKENS, PROMPTS, TOKENS = 5, 24, 8, 48


def write(folder: Path) -> None:
    base = Checkpoint.fetch(SOURCES[TARGET], weights=True)
    adapters: list[dict[str, torch.Tensor]] = [{} for _ in NAMES]
    torch.manual_seed(0)
    for (layer, name), (outputs, inputs) in projections(base.outline).items():
        module = f"model.layers.{layer}.{'self_attn' if name in 'qkvo' else 'mlp'}.{name}_proj"
        spread = CHANGE * read_tensor(base.tensors[f"{module}.weight"]).float().std() / RANK**0.5
        for tensors in adapters:
            tensors[f"base_model.model.{module}.lora_A.weight"] = torch.randn(RANK, inputs)
            tensors[f"base_model.model.{module}.lora_B.weight"] = spread * torch.randn(
                outputs, RANK
            )
    for name, tensors in zip(NAMES, adapters, strict=True):
        (folder / name).mkdir(parents=True)
        (folder / name / CONFIG).write_text(json.dumps({"r": RANK, "lora_alpha": RANK}))
        save_file(tensors, folder / name / WEIGHTS)
    listed = [{"name": name, "source": str(folder.resolve() / name)} for name in NAMES]
    models = [
        {"name": TARGET, "source": SOURCES[TARGET], "adapters": listed},
        {"name": TAIL, "source": SOURCES[TAIL]},
    ]
    application = {"import_path": "spectre_ray:build_fleet", "args": {"models": models}}
    config = {"http_options": {"host": "127.0.0.1"}, "applications": [application]}
    (folder / "fleet.yaml").write_text(yaml.safe_dump(config))


async def run(path: Path) -> None:
    driver, prompts = Driver(), load_dataset(path)
    results = defaultdict[object, list[Decoded]](list)

    async def batch(models: list[str], tokens: int) -> Decoded:
        started, plainly = time.perf_counter(), {"speculation": False, "ignore_eos": True}
        pairs = zip(models, prompts, strict=False)
        await asyncio.gather(*(driver.ask(m, prompt, tokens, **plainly) for m, prompt in pairs))
        return Decoded(len(models) * tokens, time.perf_counter() - started)

    await batch(NAMES, 1)  # which loads them
    for wave in range(BATCH_WAVES):
        for models in rotated([[TARGET] * len(NAMES), NAMES], wave):
            results[models[0]].append(await batch(models, BATCH_TOKENS))
    print(f"Eight adapters in a batch: {compare(results[TARGET], results[NAMES[0]])} of the base")

    await driver.set_policy(TARGET, "auto")
    arms, changed = [(model, on) for model in (TARGET, NAMES[0]) for on in (False, True)], 0
    for turn, prompt in enumerate(prompts[:PROMPTS]):
        texts: dict[str, str] = {}
        for model, on in rotated(arms, turn):
            reply = await driver.ask(model, prompt, TOKENS, speculation=on)
            results[model, on].append(Decoded(reply.decode_tokens, reply.decode_s))
            assert texts.setdefault(model, reply.text) == reply.text, "a draft changed an answer"
        changed += texts[TARGET] != texts[NAMES[0]]
    print(f"The adapter changed {changed} of {PROMPTS} answers")
    for model in (TARGET, NAMES[0]):
        print(f"{model}: {compare(results[model, False], results[model, True])} times plain")


if __name__ == "__main__":
    command, path = sys.argv[1], Path(sys.argv[2])
    write(path) if command == "write" else asyncio.run(run(path))
