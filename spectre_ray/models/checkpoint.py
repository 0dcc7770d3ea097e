"""Finds a model's files, in a folder or on the Hugging Face hub."""

import hashlib
import json
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars
from tokenizers import Tokenizer

from spectre_ray.models.architecture import Architecture, ModelError

_DESCRIPTION_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "model.safetensors.index.json",
]


@dataclass(frozen=True)
class Checkpoint:
    folder: Path

    @classmethod
    def fetch(cls, source: str, revision: str | None = None, *, weights: bool) -> "Checkpoint":
        """Opens a folder, or downloads a hub id. Without `weights`, only the small files."""
        folder = Path(source).expanduser()
        if folder.is_dir():
            if revision is not None:
                raise ModelError(f"{source!r} is a folder, which has no revision {revision!r}")
            return cls(folder.resolve())
        if source.startswith((".", "/", "~")) or source.count("/") > 1:
            raise ModelError(f"there is no folder {source!r}")
        patterns = _DESCRIPTION_FILES + ["model*.safetensors"] * weights
        try:
            with nullcontext() if weights and sys.stderr.isatty() else disable_progress_bars():
                found = snapshot_download(source, revision=revision, allow_patterns=patterns)
            return cls(Path(found))
        except Exception as error:  # the hub client lets its transport's errors through
            cause = str(error).strip().partition("\n")[0]
            raise ModelError(
                f"{source!r} is not a folder, and the Hugging Face hub did not give it: {cause}"
            ) from error

    def read_json(self, name: str, *, required: bool = True) -> dict[str, Any]:
        path = self.folder / name
        if not required and not path.exists():
            return {}
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read {path}: {error}") from error
        if not isinstance(content, dict):
            raise ModelError(f"{path} does not hold a JSON object")
        return content

    @cached_property
    def architecture(self) -> Architecture:
        return Architecture.from_config(self.read_json("config.json"))

    @property
    def weight_bytes(self) -> int:
        """The memory that the weights will take, known before they are downloaded."""
        config = self.read_json("config.json")
        wide = config.get("dtype", config.get("torch_dtype")) == "float32"
        return self.architecture.parameters * (4 if wide else 2)

    @property
    def end_tokens(self) -> frozenset[int]:
        generation = self.read_json("generation_config.json", required=False)
        ends = generation.get("eos_token_id", self.read_json("config.json").get("eos_token_id"))
        return frozenset([ends] if isinstance(ends, int) else ends or [])

    def tokenizer(self) -> Tokenizer:
        path = self.folder / "tokenizer.json"
        try:
            tokenizer: Tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # tokenizers raises nothing narrower
            raise ModelError(f"cannot read {path}: {error}") from error
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def vocabulary_digest(self) -> str:
        """Equal for two models exactly when their tokens have the same ids."""
        entries = sorted(self.tokenizer().get_vocab().items())
        return hashlib.sha256(json.dumps(entries).encode()).hexdigest()
