"""Finds a model's files, in a folder or on the Hugging Face hub."""

import errno
import hashlib
import json
import os
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from huggingface_hub import constants, errors, snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars
from tokenizers import Tokenizer

from spectre_ray.models.architecture import Architecture, Outline, foreign_about
from spectre_ray.models.fields import Config, ModelError, first_line, section, size

_DESCRIPTION_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "model.safetensors.index.json",
]
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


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
            raise ModelError(_download_fault(source, revision, error)) from error

    def read_json(self, name: str, *, required: bool = True) -> Config:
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
    def config(self) -> Config:
        return self.read_json("config.json")

    @cached_property
    def outline(self) -> Outline:
        """An `Architecture` if the model is native. Refuses one that cannot be served."""
        is_fp8 = self._is_fp8()
        if (setting := foreign_about(self.config)) is None:
            return Architecture.from_config(self.config)
        if is_fp8:
            raise ModelError(f"config.json has {setting}; FP8 is read only for the native families")
        from spectre_ray.models.foreign_outline import foreign_outline  # which takes seconds

        try:
            return foreign_outline(self.folder)
        except ModelError as error:
            raise ModelError(
                f"config.json has {setting}, which cannot be served: {error}"
            ) from None

    @property
    def vocab_size(self) -> int:
        """Without the cost of a foreign model's `outline`, where that can be spared."""
        return (
            size(self.config, "vocab_size")
            if "vocab_size" in self.config
            else self.outline.vocab_size
        )

    @property
    def dtype(self) -> str:
        """Of the weights, or for FP8 of those that it widens to."""
        dtype = self.config.get("dtype") or self.config.get("torch_dtype")
        if not dtype and foreign_about(self.config):
            return "float32"  # as the models were that came before this key
        return str(dtype) if dtype in ("float16", "float32") else "bfloat16"

    @property
    def fp8_block(self) -> tuple[int, int]:
        """The rows and columns that share a scale, in a checkpoint that is scaled by blocks."""
        block = section(self.config, "quantization_config").get("weight_block_size") or (128, 128)
        match block:
            case [int(rows), int(columns)] if rows > 0 and columns > 0:
                return rows, columns
        raise ModelError(f"config.json has weight_block_size {block!r}; it must be two sizes")

    def _is_fp8(self) -> bool:
        """Refuses every other quantisation."""
        if not (quantization := section(self.config, "quantization_config", "compression_config")):
            return False
        method, layout = quantization.get("quant_method"), quantization.get("format")
        if method in ("fp8", "fbgemm_fp8") or (method, layout) == (
            "compressed-tensors",
            "float-quantized",
        ):
            return True
        named = f"{method!r} in format {layout!r}" if layout else repr(method)
        raise ModelError(
            f"config.json has quant_method {named}; use an "
            "FP8 checkpoint, or an unquantised one with `quantization: int8`"
        )

    @property
    def end_tokens(self) -> frozenset[int]:
        generation = self.read_json("generation_config.json", required=False)
        ends = generation.get("eos_token_id", self.config.get("eos_token_id"))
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


def _download_fault(source: str, revision: str | None, error: Exception) -> str:
    for fault in map(os.strerror, _DISK_FAULTS):
        if fault in str(error):  # the hub's native downloader passes on only the words
            return (
                f"cannot download {source!r} into {constants.HF_HUB_CACHE} ({fault}); "
                "make room there, or set HF_HUB_CACHE to another folder"
            )
    match error:
        case errors.GatedRepoError():
            return (
                f"{source!r} is gated; accept its terms at {constants.ENDPOINT}/{source}, "
                "and set HF_TOKEN to a token of that account"
            )
        case errors.RepositoryNotFoundError():
            return (
                f"{source!r} is neither a folder nor a model on the Hugging Face hub; "
                "check the name, or set HF_TOKEN if it is private"
            )
        case errors.RevisionNotFoundError():
            return f"{source!r} has no revision {revision!r}; use a branch, a tag or a commit"
        case errors.LocalEntryNotFoundError():
            return (
                f"{source!r} is neither a folder nor whole in the cache, and the hub at "
                f"{constants.ENDPOINT} did not give it ({first_line(error.__cause__ or error)}); "
                "check the network and HF_HUB_OFFLINE, or give a folder"
            )
    return (
        f"{source!r} is not a folder, and the Hugging Face hub did not give it: "
        f"{first_line(error).rstrip('.')}. Check the name and HF_TOKEN, or give a folder"
    )
