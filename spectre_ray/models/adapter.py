"""A LoRA adapter's folder, as PEFT saves it: whether it fits a model, and what its tensors mean."""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from spectre_ray.models import hub
from spectre_ray.models.architecture import Architecture, Outline
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.fields import Config, ModelError
from spectre_ray.models.matrices import layer_matrices
from spectre_ray.models.tensors import DTYPES, Stored, read_headers

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_TENSOR = re.compile(
    r"(?:base_model\.model\.)?(?P<module>(?:model\.|language_model\.)*layers\.(?P<layer>\d+)\."
    r"(?:self_attn\.(?P<head>[qkvo])|mlp\.(?P<mlp>gate|up|down))_proj)\.lora_(?P<half>[AB])\.weight"
)
_USUAL = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),  # the others change the base
}
# These set the scale, or act only in training, or say what the tensors' names and shapes say.
_UNDERSTOOD = {
    "r", "lora_alpha", "alpha_pattern", "rank_pattern", "use_rslora", "lora_dropout",
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out",
    "base_model_name_or_path", "revision", "auto_mapping", "inference_mode", "peft_version",
    "megatron_core", "qalora_group_size", "eva_config", "ensure_weight_tying", "runtime_config",
}  # fmt: skip


class Projection(NamedTuple):
    layer: int
    name: str  # q, k, v, o, gate, up or down


class Update(NamedTuple):
    """An adapter adds `scale` · B · A to a projection's weight."""

    a: Stored  # [rank, inputs]
    b: Stored  # [outputs, rank]
    scale: float


@dataclass(frozen=True)
class Adapter:
    folder: Path

    @classmethod
    def fetch(cls, source: str, revision: str | None = None, *, weights: bool) -> "Adapter":
        """Opens a folder, or downloads a hub id. Without `weights`, only its config."""
        if folder := hub.local_folder(source, revision):
            return cls(folder)
        return cls(hub.download(source, revision, [CONFIG, *[WEIGHTS] * weights], progress=False))

    @cached_property
    def config(self) -> Config:
        """Refuses any option that we do not compute, and any that we do not know."""
        if not (self.folder / CONFIG).exists():
            raise ModelError(
                f"{self.folder} has no {CONFIG}; give a folder that PEFT's save_pretrained wrote, "
                "or list a whole model under `models`"
            )
        config = Checkpoint(self.folder).read_json(CONFIG)
        for key, value in config.items():
            if value and key not in _UNDERSTOOD and value not in _USUAL.get(key, ()):
                raise ModelError(
                    f"{CONFIG} has {key} {value!r:.100}, and only plain LoRA is computed; merge it "
                    "into its base with PEFT's merge_and_unload, and serve that as a model"
                )
        return config

    def check(self, base: Outline, max_rank: int) -> None:
        """While its weights are still on the hub, this sees only its options."""
        _ = self.config
        if (self.folder / WEIGHTS).exists() or not hub.hub_id(self.folder):
            self.updates(base, max_rank)

    def updates(self, base: Outline, max_rank: int) -> dict[Projection, Update]:
        """From the file's header. Refuses an adapter that does not fit."""
        _, sizes, updates = self.config, projections(base), {}
        if not (self.folder / WEIGHTS).exists():
            raise ModelError(f"{self.folder} has no {WEIGHTS}; save it with a recent PEFT")
        tensors = read_headers([self.folder / WEIGHTS])
        for name, stored in tensors.items():
            found = _TENSOR.fullmatch(name)
            key = found and Projection(int(found["layer"]), found["head"] or found["mlp"])
            if not (found and key and key in sizes):
                raise ModelError(
                    f"it has {name}, and only the attention and dense MLP projections of this "
                    f"model's {base.layers} layers can be adapted; check its base, or merge it"
                )
            a, b = (tensors.get(f"{name[: found.start('half')]}{x}.weight") for x in "AB")
            if not (a and b and stored.dtype in DTYPES):
                raise ModelError(f"{name} needs a lora_A and a lora_B, in floating point")
            (outputs, inputs), rank = sizes[key], max(1, (*a.shape, 0)[0])
            if (a.shape, b.shape) != ((rank, inputs), (outputs, rank)):
                raise ModelError(
                    f"{found['module']} has factors of {a.shape} and {b.shape}, and this "
                    f"model's is {(outputs, inputs)}; it was trained on another base"
                )
            if rank > max_rank:
                raise ModelError(f"it has rank {rank}; raise max_adapter_rank from {max_rank}")
            updates[key] = Update(a, b, self._scale(found["module"], rank))
        if not updates:
            raise ModelError(f"{self.folder / WEIGHTS} holds no tensors; save it again")
        return updates

    def _scale(self, module: str, rank: int) -> float:
        config = self.config
        try:
            patterns = (config.get("alpha_pattern") or {}).items()
            own = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
            alpha = float(next(own, config.get("lora_alpha", 8)))
        except (AttributeError, OverflowError, TypeError, ValueError, re.error) as error:
            raise ModelError(f"{CONFIG} has a bad lora_alpha or alpha_pattern: {error}") from None
        return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def adaptable(base: Outline) -> Architecture:
    if not isinstance(base, Architecture):
        raise ModelError(f"{base.family} runs through transformers, and so takes no adapters")
    return base


def projections(base: Outline) -> dict[Projection, tuple[int, int]]:
    """The outputs and inputs of each that can be adapted."""
    return {
        Projection(layer, name): shape
        for layer in range(base.layers)
        for stack in layer_matrices(adaptable(base), layer).adaptable
        for name, shape in stack.shapes.items()
    }
