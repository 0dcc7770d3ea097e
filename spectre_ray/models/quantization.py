"""Reads a config.json's quantisation: FP8, or weights of 4 or 8 bits. Refuses every other."""

from enum import Enum, auto
from typing import NamedTuple

from spectre_ray.models.fields import Config, ModelError, section

_USUAL_BLOCK = (128, 128)
_USUAL_WEIGHTS: Config = {"type": "int", "num_bits": 8, "group_size": None}


class Layout(Enum):
    """Of a matrix of integers in its files."""

    PACKED = auto()  # compressed-tensors' pack-quantized
    BYTES = auto()  # and its int-quantized
    AWQ = auto()
    GPTQ = auto()
    GPTQ_V2 = auto()


class Grid(NamedTuple):
    bits: int
    group_size: int  # the inputs that share a scale; 0 is all
    is_symmetric: bool = False  # and so may leave out its zero points


class IntegerScheme(NamedTuple):
    layouts: tuple[Layout, ...]
    grids: tuple[Grid, ...]  # the most bits first; a matrix has the first that fits its tensors
    has_activation_order: bool = False


def is_fp8(config: Config) -> bool:
    quantization = _quantization(config)
    method, layout = quantization.get("quant_method"), quantization.get("format")
    is_compressed = (method, layout) == ("compressed-tensors", "float-quantized")
    return method in ("fp8", "fbgemm_fp8") or is_compressed


def integer_scheme(config: Config) -> IntegerScheme | None:
    """None for FP8, or for no quantisation."""
    quantization = _quantization(config)
    for key in ("transform_config", "rotation"):
        if quantization.get(key):
            raise _refusal(f"a {key}, whose rotations we do not apply")
    if not quantization or is_fp8(config):
        return None
    match str(method := quantization.get("quant_method")).lower():
        case "compressed-tensors":
            return _compressed_tensors(quantization)
        case "awq":
            return _awq(quantization)
        case "gptq":
            return _gptq(quantization)
    raise _refusal(f"quant_method {method!r}")


def _compressed_tensors(quantization: Config) -> IntegerScheme:
    """Its settings for activations and KV are not read: those keep the replica's own precision."""
    formats = "pack-quantized", "int-quantized", "naive-quantized", "mixed-precision"
    _require(quantization, "compressed-tensors", format=formats)
    sparsity = section(quantization, "sparsity_config")
    _require({"format": "dense"} | sparsity, "a sparsity_config", format=("dense",))
    groups, grids, is_ordered = section(quantization, "config_groups"), set(), False
    for weights in filter(None, (section(section(groups, name), "weights") for name in groups)):
        weights = _USUAL_WEIGHTS | weights
        strategies = None, "tensor", "channel", "group"
        _require(weights, "quantised weights", type=("int",), num_bits=(4, 8), strategy=strategies)
        is_symmetric = bool(weights.get("symmetric", True))
        grids.add(Grid(weights["num_bits"], _group_size(weights), is_symmetric))
        is_ordered |= weights.get("actorder") in (True, "group", "dynamic")
    if not grids:
        raise _refusal("compressed-tensors with no weights in its config_groups")
    layouts = Layout.PACKED, Layout.BYTES
    return IntegerScheme(layouts, tuple(sorted(grids, reverse=True)), is_ordered)


def _awq(quantization: Config) -> IntegerScheme:
    settings = {"bits": 4, "group_size": 128, "zero_point": True} | quantization
    settings["version"] = str(settings.get("version") or settings.get("format") or "gemm").lower()
    if settings.get("backend") == "llm-awq":
        raise _refusal("AWQ with backend 'llm-awq'")
    _require(settings, "AWQ", version=("gemm",), bits=(4,), zero_point=(True,))
    return IntegerScheme((Layout.AWQ,), (Grid(4, _group_size(settings)),))


def _gptq(quantization: Config) -> IntegerScheme:
    layouts = {"gptq": Layout.GPTQ, "gptq_v2": Layout.GPTQ_V2}
    layout = str(quantization.get("checkpoint_format") or quantization.get("format") or "gptq")
    settings: Config = {"group_size": 128} | quantization | {"format": layout.lower()}
    _require(
        settings, "GPTQ", format=tuple(layouts), pack_dtype=(None, "int32"),
        is_marlin_format=(None, False), adapter=(None, {}),
    )  # fmt: skip
    overrides, grids = section(settings, "dynamic"), set()
    for each in (settings, *(settings | section(overrides, modules) for modules in overrides)):
        _require(each, "GPTQ", bits=(4, 8))
        grids.add(Grid(each["bits"], _group_size(each)))
    is_ordered = bool(settings.get("desc_act") and not settings.get("static_groups"))
    return IntegerScheme((layouts[layout.lower()],), tuple(sorted(grids, reverse=True)), is_ordered)


def _group_size(settings: Config) -> int:
    if (size := settings["group_size"]) in (None, -1):
        return 0
    if type(size) is not int or size < 1:
        raise ModelError(f"config.json has group_size {size!r}; it must be positive, or -1")
    return size


def _require(settings: Config, what: str, **allowed: tuple[object, ...]) -> None:
    for key, values in allowed.items():
        if not any(type(settings.get(key)) is type(v) and settings.get(key) == v for v in values):
            raise _refusal(f"{what} with {key} {settings.get(key)!r}")


def _refusal(fault: str) -> ModelError:
    return ModelError(
        f"config.json has {fault}; use a checkpoint that is unquantised, plain FP8, or of 4-bit "
        "or 8-bit integers from compressed-tensors, GPTQ or AWQ (gemm)"
    )


def has_fp8_activations(config: Config) -> bool:
    """Whether an FP8 checkpoint was made for its activations to be rounded to FP8 too."""
    quantization = _quantization(config)
    if quantization.get("quant_method") != "compressed-tensors":
        return True
    groups = section(quantization, "config_groups")
    return bool(groups) and all(section(section(groups, n), "input_activations") for n in groups)


def fp8_block(config: Config) -> tuple[int, int]:
    """The rows and columns that share a scale, in a checkpoint that is scaled by blocks."""
    quantization = _quantization(config)
    blocks = [quantization.get("weight_block_size")]
    groups = section(quantization, "config_groups")
    for weights in (section(section(groups, name), "weights") for name in groups):
        group = weights.get("group_size") if weights.get("strategy") == "group" else None
        blocks.append(weights.get("block_structure") or (group and [1, group]))
    given = [block for block in blocks if block] or [_USUAL_BLOCK]
    match given[0]:
        case [int(rows), int(columns)] if min(rows, columns) > 0 and given == given[:1] * len(
            given
        ):
            return rows, columns
    raise ModelError(f"config.json has FP8 blocks of {given!r}; it must give one pair of sizes")


def _quantization(config: Config) -> Config:
    keys = "quantization_config", "compression_config"
    return section(config, *keys) or section(section(config, "text_config"), *keys)
