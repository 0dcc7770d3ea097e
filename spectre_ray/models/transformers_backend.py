"""Runs a model that our decoder does not know: transformers' code, with our products and our
paged attention in it. Importing it takes seconds."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from spectre_ray.kernels.batch import Batch, Run
from spectre_ray.kernels.interface import EXACT, Heads, Kernels, LayerCache, Quantization
from spectre_ray.models.architecture import LAYER_KINDS, Outline, check_heads
from spectre_ray.models.fields import ModelError, first_line, size
from spectre_ray.models.multimodal import TEXT_NAMES, transformers_configs
from spectre_ray.models.tensors import Stored

_PAGED = "spectre_paged"
_SHAPE_KEYS = {"head_dim", "hidden_size", "num_attention_heads", "num_key_value_heads"}
_PROBE_TOKENS = 12
_PROBE_ERROR = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.1}

transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]


@dataclass
class _Pass:
    kernels: Kernels
    batch: Batch
    caches: Iterator[LayerCache]
    has_window: bool = False


def _paged_attention(
    module: nn.Module,
    query: Tensor,  # [1, heads, tokens, head_dim], as are the next two
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    paged: _Pass,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if any(others.get(name) is not None for name in ("softcap", "s_aux")):
        raise ModelError("its attention has sinks or capped scores")
    _, heads, tokens, head_dim = query.shape
    query = query * (scaling * head_dim**0.5) if scaling else query
    qkv = torch.cat([part[0].transpose(0, 1) for part in (query, key, value)], dim=1).flatten(1)
    paged.has_window |= bool(sliding_window)
    recipe = Heads(heads, window=sliding_window or 0)
    mixed = paged.kernels.attend(qkv, recipe, next(paged.caches), paged.batch)
    return mixed.reshape(1, tokens, heads, head_dim).contiguous(), None


AttentionInterface.register(_PAGED, _paged_attention)


class _Projection(nn.Module):
    """In place of a linear layer. On a CPU it is faster, and does not depend on the batch."""

    def __init__(
        self, layer: nn.Linear | Conv1D, kernels: Kernels, quantization: Quantization
    ) -> None:
        super().__init__()
        weight = layer.weight.detach().T if isinstance(layer, Conv1D) else layer.weight.detach()
        self.bias = layer.bias
        self.weight = nn.Parameter(weight.new_empty(0))  # some models ask it for their dtype
        self._kernels, self._outputs = kernels, len(weight)
        self._matrix = kernels.matrix(weight, quantization)

    def forward(self, x: Tensor) -> Tensor:
        y = self._kernels.project(x.flatten(0, -2), self._matrix, self._outputs)
        return (y if self.bias is None else y + self.bias).reshape(*x.shape[:-1], self._outputs)


class TransformersModel:
    def __init__(
        self,
        folder: Path,
        outline: Outline,
        kernels: Kernels,
        dtype: str,
        quantization: Quantization = EXACT,
    ) -> None:
        self.vocab_size, self._outline, self._kernels = outline.vocab_size, outline, kernels
        try:
            self._model = self._load(folder, dtype, quantization)
            self._switch_to_paged_attention()
        except Exception as error:  # of as many kinds as there are models
            raise ModelError(f"{outline.family} cannot be served: {first_line(error)}") from error

    def new_cache(self, blocks: int) -> list[LayerCache]:
        shape = self._outline
        return [
            self._kernels.layer_cache(blocks, shape.kv_heads, shape.head_dim)
            for _ in range(shape.layers)
        ]

    def forward(self, batch: Batch, cache: list[LayerCache]) -> Tensor:
        return self._run(_Pass(self._kernels, self._kernels.stage(batch), iter(cache)))

    @torch.inference_mode()
    def _run(self, paged: _Pass) -> Tensor:
        """The whole batch goes through as one sequence, which only attention tells apart."""
        batch = paged.batch
        tokens, positions, scored = (
            torch.as_tensor(each).long() for each in (batch.tokens, batch.positions, batch.scored)
        )
        logits: Tensor = self._model(
            tokens[None],
            position_ids=positions[None],
            logits_to_keep=scored,
            use_cache=False,
            paged=paged,
        ).logits[0]
        return logits

    def _load(self, folder: Path, dtype: str, quantization: Quantization) -> Any:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder,
            config=_causal_config(folder),
            key_mapping=TEXT_NAMES,
            dtype=dtype,
            attn_implementation="eager",
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        model, report = loaded
        if missing := report["missing_keys"]:  # which transformers would fill at random
            raise ModelError(f"its files lack {min(missing)}")
        linear = [name for name, each in model.named_modules() if type(each) in (nn.Linear, Conv1D)]
        for name in linear:
            model.set_submodule(
                name, _Projection(model.get_submodule(name), self._kernels, quantization)
            )
        for parameter in model.parameters():  # and not the buffers, where RoPE's frequencies are
            parameter.data = parameter.data.to(self._kernels.dtype)
        return model.to(self._kernels.device).requires_grad_(False)

    def _switch_to_paged_attention(self) -> None:
        """Checks that a sequence run in two parts, beside another, scores as it does by itself."""
        tokens = [(7 * index + 5) % self.vocab_size for index in range(_PROBE_TOKENS)]
        half, cache = _PROBE_TOKENS // 2, self.new_cache(2)
        whole = self._model(torch.tensor([tokens], device=self._kernels.device), use_cache=False)
        expected = whole.logits[0, half:].float().log_softmax(dim=1)

        self._model.set_attn_implementation(_PAGED)
        self.forward(Batch.of([Run(tokens[:half], 0, [0])]), cache)
        rest = Batch.of([Run(tokens[::-1], 0, [1]), Run(tokens[half:], half, [0])])
        paged = _Pass(self._kernels, self._kernels.stage(rest), iter(cache))
        actual = self._run(paged)[_PROBE_TOKENS:].float().log_softmax(dim=1)
        error = float((actual - expected).std() / expected.std())
        if not error < _PROBE_ERROR[self._kernels.dtype]:
            raise ModelError(f"on paged attention its logits are off by {error:.1%}")
        config = self._model.config
        kinds = getattr(config, "layer_types", None)
        is_windowed = not kinds or "sliding_attention" in kinds
        if getattr(config, "sliding_window", None) and is_windowed and not paged.has_window:
            raise ModelError("it does not tell its attention of its sliding window")


def read_outline(folder: Path) -> Outline:
    """Refuses what can be refused without the weights."""
    model = _without_weights(folder)
    if obstacle := _obstacle(model):
        raise ModelError(obstacle)

    config = model.config

    def read(key: str, default: int | None = None) -> int:
        return size({key: getattr(config, key, None)}, key, default)

    hidden, heads = read("hidden_size"), read("num_attention_heads")
    kv_heads, head_dim = read("num_key_value_heads", heads), read("head_dim", hidden // heads)
    check_heads(heads, kv_heads, head_dim)
    return Outline(
        config.model_type, read("vocab_size"), hidden, read("num_hidden_layers"),
        heads, kv_heads, head_dim, read("max_position_embeddings"), model.num_parameters(),
    )  # fmt: skip


def check_tensors(folder: Path, tensors: Mapping[str, Stored]) -> None:
    """transformers renames and fuses some as it loads, so those are matched only by their size."""
    model = _without_weights(folder)
    spare, unmatched = {name: math.prod(each.shape) for name, each in tensors.items()}, {}
    optional = model._keys_to_ignore_on_load_missing or ()
    for name, parameter in model.named_parameters():
        key = name if name in spare else name.removeprefix(f"{model.base_model_prefix}.")
        if key in spare:
            if spare.pop(key) != parameter.numel():
                shapes = f"{tensors[key].shape}; config.json implies {tuple(parameter.shape)}"
                raise ModelError(f"{key} has shape {shapes}")
        elif not any(re.search(pattern, name) for pattern in optional):
            unmatched[name] = parameter.numel()
    if sum(unmatched.values()) > sum(spare.values()):
        raise ModelError(
            f"its weights lack some that config.json implies, such as {min(unmatched)}; "
            "fetch both again"
        )


def _causal_config(folder: Path) -> Any:
    """Of the text model alone, unless transformers knows it only as a part of the whole."""
    whole, text = transformers_configs(folder)
    for config in (text, whole):
        if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return config
    raise ModelError("transformers has no causal model for it")


def _without_weights(folder: Path) -> Any:
    config = _causal_config(folder)
    try:
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(config, trust_remote_code=False)  # type: ignore[no-untyped-call]
    except Exception as error:  # of as many kinds as there are models
        raise ModelError(f"transformers has no causal model for it ({first_line(error)})") from None


def _obstacle(model: Any) -> str | None:
    config = model.config
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if config.is_encoder_decoder or (is_encoder and not getattr(config, "is_decoder", False)):
        return "it is not a decoder alone"
    if kinds := set(getattr(config, "layer_types", None) or ()) - set(LAYER_KINDS):
        return f"it has {min(kinds)} layers"
    if not model.is_backend_compatible():
        return "transformers cannot run it on another attention"
    if varying := _SHAPE_KEYS.intersection(getattr(config, "per_layer_attributes", None) or ()):
        return f"its layers differ in {min(varying)}"
    if getattr(config, "attn_logit_softcapping", None):
        return "it caps its attention scores"
    if any(name.endswith(".sinks") for name, _ in model.named_parameters()):
        return "it has attention sinks"
    if getattr(config, "use_bidirectional_attention", None) in (True, "all"):
        return "its attention looks both ways, as an embedder's does"
    if getattr(config, "kv_lora_rank", None):
        return "it has latent attention"
    if any(kind in str(getattr(config, "rope_parameters", "")) for kind in ("dynamic", "longrope")):
        return "its RoPE changes with the longest sequence in the batch"
    return None
