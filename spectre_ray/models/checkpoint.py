"""A model's folder: which of its files count, and what they say. The rules are transformers'."""

import fnmatch
import glob
import json
import logging
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePath

from tokenizers import Tokenizer

from spectre_ray.kernels.interface import Fp8Scheme
from spectre_ray.models import hub
from spectre_ray.models.architecture import Architecture, Outline, non_native_setting
from spectre_ray.models.fields import Config, ModelError, section, size
from spectre_ray.models.multimodal import is_multimodal, text_config, text_name
from spectre_ray.models.quantization import (
    IntegerScheme,
    fp8_block,
    has_fp8_activations,
    integer_scheme,
    is_fp8,
)
from spectre_ray.models.quantized_tensors import (
    MatrixKind,
    StoredMatrix,
    quantized_matrix,
    steps_name,
)
from spectre_ray.models.tensors import (
    DTYPES,
    Shape,
    Stored,
    check_tensor,
    needed_tensors,
    read_headers,
    scales_of,
    stored_name,
)
from spectre_ray.models.tokenization import TOKENIZER_FILES, Tokenization, read_tokenization

logger = logging.getLogger(__name__)

_SMALL_FILES = [
    *TOKENIZER_FILES,
    "generation_config.json",
    "model.safetensors.index.json",
    "adapter_config.json",
    "modules.json",
]
_INSTEAD_OF_GGUF = (
    "use the model's safetensors release, as it is or as AWQ, GPTQ or compressed-tensors"
)
_GENERATOR = re.compile("CausalLM|LMHead|ConditionalGeneration")


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    commit: str | None = None  # on the hub; fetching that revision gives these very files
    downloadable: frozenset[str] = frozenset()  # files that count although they are not here yet
    template_file: Path | None = None  # in place of its own chat templates

    @classmethod
    def fetch(cls, source: str, revision: str | None = None, *, weights: bool) -> "Checkpoint":
        """Opens a folder, or downloads a hub id. Without `weights`, only the small files."""
        if Path(source).suffix.lower() == ".gguf" and not Path(source).expanduser().is_dir():
            raise ModelError(f"{source!r} is a GGUF file; {_INSTEAD_OF_GGUF}")
        if folder := hub.local_folder(source, revision):
            return cls(folder)
        try:
            found = cls._download(source, revision, weights)
            if revision or found._is_whole or not (older := cls._newest_whole(source)):
                return found
            if hub.answers(source):  # and so will give the weights
                return found
        except ModelError:
            if revision or not (older := cls._newest_whole(source)):
                raise
        logger.warning(
            "Taking %s at %s from the cache, as the hub gives no newer", source, older.commit
        )
        return older

    @classmethod
    def _newest_whole(cls, source: str) -> "Checkpoint | None":
        cached = (cls(folder, folder.name) for folder in hub.snapshots(source))
        return next((each for each in cached if each._is_whole), None)

    @property
    def _is_whole(self) -> bool:
        with suppress(ModelError):
            return (self.folder / "tokenizer.json").exists() and self._has_weights
        return False

    @classmethod
    def _download(cls, source: str, revision: str | None, weights: bool) -> "Checkpoint":
        folder = hub.download(source, revision, _SMALL_FILES, progress=False)
        commit = folder.name
        listed = cls(folder, commit, hub.downloadable(source, commit))
        if (named := listed._named_weights) and named.endswith(".json"):
            hub.download(source, commit, [glob.escape(named)], progress=False)
        if not weights:
            return listed
        hub.download(source, commit, list(map(glob.escape, listed._weight_files)), progress=True)
        return cls(folder, commit)

    def with_template(self, file: str | None) -> "Checkpoint":
        return replace(self, template_file=Path(file).expanduser()) if file else self

    def read_json(self, name: str, *, required: bool = True) -> Config:
        path = self.folder / name
        if not required and not path.exists():
            return {}
        hub.check_not_placeholder(path)
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read {path}: {error}") from error
        if not isinstance(content, dict):
            raise ModelError(f"{path} does not hold a JSON object")
        return content

    @cached_property
    def config(self) -> Config:
        if self._has("adapter_config.json"):  # beside a whole model too, transformers applies it
            base = self.read_json("adapter_config.json").get("base_model_name_or_path")
            raise ModelError(
                f"{self.folder} holds an adapter{f' of {base!r}' if base else ''}; "
                "name its base as `source`, and list it under `adapters`"
            )
        if not (self._has("config.json") and self._has("tokenizer.json")):
            self._check_not_gguf()
        if not self._has("config.json") and (snapshots := self.folder / "snapshots").is_dir():
            commits = " or ".join(sorted(str(each) for each in snapshots.glob("*/")))
            raise ModelError(
                f"{self.folder} is a model's folder in the hub's cache; give the model's id, "
                f"or a folder under snapshots/{commits and f': {commits}'}"
            )
        config = self.read_json("config.json")
        if "configuration_files" in config:
            raise ModelError(
                f"config.json has configuration_files {config['configuration_files']!r}; "
                "copy the one that you want over config.json, without that key"
            )
        return config

    @cached_property
    def outline(self) -> Outline:
        """An `Architecture` if the model is native. Refuses one that cannot be served."""
        self._check_generates()
        is_quantized = self.integer_scheme or is_fp8(self.config)
        if (setting := non_native_setting(self._text_config)) is None:
            return Architecture.from_config(self._text_config)
        setting += " in its text model" * is_multimodal(self.config)
        if is_quantized:
            raise ModelError(
                f"config.json has {setting}; a quantised checkpoint is read only for the native "
                "families, so use an unquantised one with `quantization`"
            )
        from spectre_ray.models.transformers_backend import read_outline  # which takes seconds

        try:
            return read_outline(self.folder)
        except ModelError as error:
            raise _cannot_serve(setting, error) from None

    @cached_property
    def _text_config(self) -> Config:
        try:
            return text_config(self.folder) if is_multimodal(self.config) else self.config
        except ModelError as error:
            raise _cannot_serve(f"model_type {self.config.get('model_type')!r}", error) from None

    def _check_not_gguf(self) -> None:
        if self._has("*.gguf") and not self._has("*.safetensors"):
            raise ModelError(f"{self.folder} holds GGUF files; {_INSTEAD_OF_GGUF}")

    def _check_generates(self) -> None:
        """A classifier or an embedder has its base's `model_type`, and would answer nonsense."""
        classes, modules = self.config.get("architectures"), self.folder / "modules.json"
        if classes and not _GENERATOR.search(str(classes)):
            sign = f"config.json has architectures {classes!r}"
        elif self.config.get("is_causal") is False:
            sign = "config.json has is_causal false"
        elif modules.is_file() and b"Pooling" in modules.read_bytes():
            sign = "modules.json pools its output"
        else:
            return
        raise ModelError(
            f"{sign}, so it is a classifier, an embedder or another model that writes no text; "
            "use a causal language model"
        )

    @property
    def vocab_size(self) -> int:
        """Without the cost of asking transformers for an `outline`, where that can be spared."""
        config = section(self.config, "text_config") or self.config
        return size(config, "vocab_size") if "vocab_size" in config else self.outline.vocab_size

    @cached_property
    def dtype(self) -> str:
        """Of the weights, or for FP8 of those that it widens to."""
        configs = self.config, section(self.config, "text_config")
        given = (each.get(key) for each in configs for key in ("dtype", "torch_dtype"))
        dtype = next(filter(None, given), None)
        if not dtype and non_native_setting(self._text_config):
            return "float32"  # as the models were that came before this key
        if not dtype:
            with suppress(ModelError):  # without its weights, the usual one is a guess for sizing
                stored = (DTYPES.get(tensor.dtype) for tensor in self.tensors.values())
                dtype = next(filter(None, stored), None)
        return str(dtype) if dtype in ("float16", "float32") else "bfloat16"

    @property
    def fp8_block(self) -> tuple[int, int]:
        return fp8_block(self.config)

    @property
    def fp8(self) -> Fp8Scheme | None:
        """If it has FP8 weights."""
        matrices = (stored for stored in self.tensors.values() if stored.is_fp8)
        if not (scales := [scales_of(each, self.tensors, self.fp8_block) for each in matrices]):
            return None
        is_grouped = any((*each.shape, 1, 1)[1] > 1 for each in scales)
        return Fp8Scheme(is_grouped, has_fp8_activations(self.config))

    @cached_property
    def integer_scheme(self) -> IntegerScheme | None:
        """If it has 4-bit or 8-bit weights."""
        return integer_scheme(self.config)

    def quantized(self, name: str, shape: Shape) -> StoredMatrix | None:
        return quantized_matrix(name, shape, self.tensors, self.integer_scheme)

    def kind_of(self, name: str, shape: Shape) -> MatrixKind | None:
        """Until the weights are downloaded, every projection is taken to have the most bits."""
        if not (scheme := self.integer_scheme):
            return None
        if self._has_weights:
            return matrix.kind if (matrix := self.quantized(name, shape)) else None
        bits, group_size, _ = scheme.grids[0]
        return MatrixKind(bits, group_size, "F16") if name.endswith("_proj.weight") else None

    @cached_property
    def tokenization(self) -> Tokenization:
        return read_tokenization(self.folder, self.template_file)

    def tokenizer(self) -> Tokenizer:
        """A new one each time, so a caller may change its settings."""
        tokenizer: Tokenizer = Tokenizer.from_str(self.tokenization.tokenizer_json)
        return tokenizer

    def vocabulary_digest(self) -> str:
        """Equal for two models exactly when their tokens, markers aside, have the same ids."""
        return self.tokenization.vocabulary_digest

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """Those that the configs name, and those with which the tokenizer ends a turn."""
        ends = [*self._configured_ends(), *self.tokenization.turn_ends]
        return frozenset(end for end in ends if 0 <= end < self.vocab_size)

    def _configured_ends(self) -> list[int]:
        for file, config in (
            ("generation_config.json", self.read_json("generation_config.json", required=False)),
            ("config.json", self.config),
            ("config.json", section(self.config, "text_config")),
        ):
            if (given := config.get("eos_token_id")) not in (None, []):
                ends = given if isinstance(given, list) else [given]
                if any(type(end) is not int for end in ends):
                    raise ModelError(f"{file} has eos_token_id {given!r}; use an id or a list")
                return ends
        return []

    @cached_property
    def tensors(self) -> dict[str, Stored]:
        return read_headers(self.folder / name for name in self._weight_files)

    def check_weights(self) -> None:
        """Refuses weights that would not load. Of those still on the hub, it sees only names."""
        outline, files = self.outline, self._weight_files
        for name in files:
            hub.check_not_placeholder(self.folder / name)
        if absent := [name for name in files if not self._has(glob.escape(name))]:
            raise ModelError(
                f"{self.folder} lacks {absent[0]} ({len(absent)} of {len(files)} weight files "
                f"are missing); {self._way_to_weights}"
            )
        if not isinstance(outline, Architecture):
            if self._has_weights:
                from spectre_ray.models.transformers_backend import check_tensors

                check_tensors(self.folder, self.tensors)
        elif self._has_weights:
            for name, shape in needed_tensors(outline).items():
                if self.quantized(name, shape):
                    continue
                stored = self.tensors[stored_name(name, self.tensors, outline.tied_embeddings)]
                check_tensor(stored, shape)
                if stored.is_fp8:
                    scales_of(stored, self.tensors, self.fp8_block)
        elif self._shards:
            layouts = self.integer_scheme.layouts if self.integer_scheme else ()
            for name in needed_tensors(outline):
                if not any(steps_name(name, layout) in self._shards for layout in layouts):
                    stored_name(name, self._shards, outline.tied_embeddings)

    @cached_property
    def _has_weights(self) -> bool:
        return all((self.folder / name).exists() for name in self._weight_files)

    @property
    def _named_weights(self) -> str | None:
        name = self.config.get("transformers_weights")
        return name and _inside(name, "config.json", (".safetensors", ".safetensors.index.json"))

    @cached_property
    def _weights_entry(self) -> str:
        """The one file of weights, or the index of its shards."""
        if name := self._named_weights:
            return name
        for name in ("model.safetensors", "model.safetensors.index.json"):
            if self._has(name) or (self.folder / name).is_symlink():
                return name
        if self._has("model-*.safetensors"):
            raise ModelError(
                f"{self.folder} has shards but no model.safetensors.index.json to list them; "
                f"{self._way_to_weights}"
            )
        self._check_not_gguf()
        if self._has("pytorch_model*.bin"):
            raise ModelError(
                f"{self.folder} has its weights only as pytorch_model.bin, a pickle; convert them: "
                "AutoModelForCausalLM.from_pretrained(MODEL).save_pretrained(FOLDER)"
            )
        raise ModelError(
            f"{self.folder} has neither model.safetensors nor model.safetensors.index.json; "
            f"{self._way_to_weights}"
        )

    @property
    def _way_to_weights(self) -> str:
        if self.commit:
            return "fetch the model again, without HF_HUB_OFFLINE"
        return "fetch or copy what is missing into that folder"

    @cached_property
    def _shards(self) -> dict[str, str]:
        """The file of each tensor, if there is an index."""
        if not (index := self._weights_entry).endswith(".json"):
            return {}
        if not (shards := self.read_json(index).get("weight_map")) or not isinstance(shards, dict):
            raise ModelError(f"{self.folder / index} has no weight_map; fetch it again")
        return {text_name(n): _inside(file, index, (".safetensors",)) for n, file in shards.items()}

    @property
    def _weight_files(self) -> list[str]:
        return sorted(set(self._shards.values())) or [self._weights_entry]

    def _has(self, pattern: str) -> bool:
        return any(self.folder.glob(pattern)) or bool(fnmatch.filter(self.downloadable, pattern))


def _cannot_serve(setting: str, cause: ModelError) -> ModelError:
    return ModelError(f"config.json has {setting}, which cannot be served: {cause}")


def _inside(name: object, where: str, suffixes: tuple[str, ...]) -> str:
    if isinstance(name, str) and name.endswith(suffixes):
        path = PurePath(name)
        if not path.is_absolute() and ".." not in path.parts:
            return path.as_posix()
    raise ModelError(f"{where} names {name!r}; use a safetensors file in the model's folder")
