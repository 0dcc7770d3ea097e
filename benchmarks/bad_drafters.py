"""Writes a fleet whose drafters are no use, to see what they cost under `auto`.

    python -m benchmarks.bad_drafters FOLDER        (3 GB)
    spectre serve FOLDER/fleet.yaml
    spectre bench --model misled --concurrency 1,4,16        (and --model delayed)

Both are SmolLM2-135M. One names the token after its pick, as confidently as ever. The other has
its MLPs padded with zeros: it gives the same drafts from ten times the weights.
"""

import json
import shutil
import sys
from pathlib import Path

import yaml
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import pad

from spectre_ray.models.checkpoint import Checkpoint

TARGET, TAIL = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
WIDER = 16


def write(source: Path, folder: Path, weights: dict[str, Tensor], **config: object) -> None:
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors", "onnx"))
    save_file(weights, folder / "model.safetensors")
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))


def main(folder: Path) -> None:
    for name in ("fleet.yaml", "wrong", "slow"):
        if (folder / name).exists():
            sys.exit(f"error: {folder / name} exists; remove it, or name another folder")
    tail = Checkpoint.fetch(TAIL, None, weights=True)
    weights, width = load_file(tail.folder / "model.safetensors"), tail.config["intermediate_size"]

    head = {"lm_head.weight": weights["model.embed_tokens.weight"].roll(1, dims=0)}
    write(tail.folder, folder / "wrong", weights | head, tie_word_embeddings=False)

    extra = (WIDER - 1) * width
    padded = {
        name: pad(weight, (0, extra) if "down_proj" in name else (0, 0, 0, extra))
        for name, weight in weights.items()
        if ".mlp." in name
    }
    write(tail.folder, folder / "slow", weights | padded, intermediate_size=WIDER * width)

    models: list[dict[str, object]] = []
    for target, drafter in (("misled", "wrong"), ("delayed", "slow")):
        speculation = {"drafters": [drafter]}
        models += [
            {"name": target, "source": TARGET, "kv_cache_gib": 1.5, "speculation": speculation},
            {"name": drafter, "source": str(folder / drafter), "speculation": {"policy": "off"}},
        ]
    fleet = {"name": "fleet", "import_path": "spectre_ray:build_fleet", "args": {"models": models}}
    config = {"http_options": {"host": "127.0.0.1"}, "applications": [fleet]}
    (folder / "fleet.yaml").write_text(yaml.safe_dump(config))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
