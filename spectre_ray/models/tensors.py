"""The tensors that a checkpoint has, and those that it needs. Only `read_tensor` loads torch."""

from collections.abc import Container, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from safetensors import SafetensorError, safe_open

from spectre_ray.models.architecture import Architecture
from spectre_ray.models.fields import ModelError
from spectre_ray.models.hub import check_not_placeholder
from spectre_ray.models.matrices import bias_name, layer_matrices
from spectre_ray.models.multimodal import text_name

if TYPE_CHECKING:
    from torch import Tensor

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
_FP8 = ("F8_E4M3", "F8_E5M2")
_SCALE_SUFFIXES = ("_scale_inv", "_scale")  # both multiply, whatever their names suggest

Shape = tuple[int, ...]


class Stored(NamedTuple):
    name: str  # as in a checkpoint of a text model alone
    key: str  # in its file
    path: Path
    shape: Shape
    dtype: str  # in safetensors' spelling

    @property
    def is_fp8(self) -> bool:
        return self.dtype in _FP8


def read_headers(paths: Iterable[Path]) -> dict[str, Stored]:
    """As in transformers, a later file's tensor replaces an earlier one's."""
    tensors = {}
    for path in paths:
        check_not_placeholder(path)
        try:
            with safe_open(path, framework="numpy") as file:
                for key in file.keys():  # noqa: SIM118
                    name, view = text_name(key), file.get_slice(key)
                    shape = tuple(view.get_shape())
                    tensors[name] = Stored(name, key, path, shape, view.get_dtype())
        except (OSError, SafetensorError) as error:
            raise ModelError(
                f"cannot read {path} ({error}); if it is missing or cut short, fetch it again"
            ) from error
    return tensors


def read_tensor(stored: Stored, part: tuple[range, ...] | None = None) -> "Tensor":
    # The file is mapped anew for each tensor, so pages already packed leave our memory.
    try:
        with safe_open(stored.path, framework="pt") as file:
            tensor: Tensor = (
                file.get_slice(stored.key)[tuple(slice(axis.start, axis.stop) for axis in part)]
                if part
                else file.get_tensor(stored.key)
            )
    except (OSError, SafetensorError) as error:
        raise ModelError(f"cannot read {stored.key} from {stored.path}: {error}") from error
    return tensor


def stored_name(name: str, names: Container[str], is_tied: bool) -> str:
    """As in transformers, the prefix may be left out, and either of two tied tables stored."""
    spellings = [name, name.removeprefix("model.")] + [HEAD] * (is_tied and name == EMBEDDING)
    for spelling in spellings:
        if spelling in names:
            return spelling
    for packed in (name + "_packed", name.removesuffix("weight") + "qweight"):
        if packed in names:
            raise ModelError(
                f"its weights have {packed}, but no quantization_config in config.json describes "
                "it; use the config.json that was saved with them"
            )
    raise ModelError(f"its weights lack {name}, which config.json implies; fetch both again")


def check_tensor(stored: Stored, shape: Shape) -> None:
    if stored.shape != shape:
        raise ModelError(
            f"{stored.name} has shape {stored.shape}, but config.json implies {shape}; "
            "use the config.json that was saved with these weights, or fetch both again"
        )
    if stored.dtype not in DTYPES and not (stored.is_fp8 and len(shape) == 2):
        raise ModelError(
            f"{stored.name} is {stored.dtype}; use bfloat16, float16, float32 or FP8 weights"
        )


def scales_of(weight: Stored, tensors: Mapping[str, Stored], block: Shape) -> Stored:
    """An FP8 matrix has a scale for the whole, for each row or for each block."""
    names = [weight.name + suffix for suffix in _SCALE_SUFFIXES]
    if not (scales := next((tensors[name] for name in names if name in tensors), None)):
        raise ModelError(f"its weights lack {names[-1]}, which an FP8 matrix needs")
    if not scales.dtype.startswith(("F", "BF")):
        raise ModelError(f"{scales.name} is {scales.dtype}; use floating-point scales")
    for count, length, step in zip((*scales.shape, 1, 1), weight.shape, block, strict=False):
        if count not in (1, length, -(-length // step)):
            raise ModelError(
                f"{scales.name} has {count} scales for {length} values in blocks of {step}"
            )
    return scales


def tables(model: Architecture) -> dict[str, Shape]:
    """The embedding, and the output layer unless that is tied to it."""
    names = [EMBEDDING] if model.tied_embeddings else [EMBEDDING, HEAD]
    return dict.fromkeys(names, (model.vocab_size, model.hidden_size))


def needed_tensors(model: Architecture) -> dict[str, Shape]:
    """What `Decoder` will read."""
    needed = tables(model)
    for index in range(model.layers):
        norms = {
            "input_layernorm": model.hidden_size,
            "post_attention_layernorm": model.hidden_size,
        }
        if model.head_norm:
            norms |= {"self_attn.q_norm": model.head_dim, "self_attn.k_norm": model.head_dim}
        needed |= {f"model.layers.{index}.{name}.weight": (size,) for name, size in norms.items()}
        layer = layer_matrices(model, index)
        for stack in layer.stacks:
            needed |= stack.matrices
        if model.qkv_bias:
            needed |= {bias_name(name): shape[:1] for name, shape in layer.qkv.matrices.items()}
        if layer.router:
            needed[layer.router.name] = layer.router.shape
    return needed | {"model.norm.weight": (model.hidden_size,)}
