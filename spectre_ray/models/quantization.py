"""Reads a config.json's quantisation. Only FP8 is served."""

from spectre_ray.models.fields import Config, ModelError, section

_USUAL_BLOCK = (128, 128)


def is_fp8(config: Config) -> bool:
    """Refuses every other quantisation."""
    if not (quantization := _quantization(config)):
        return False
    method, layout = quantization.get("quant_method"), quantization.get("format")
    is_compressed = (method, layout) == ("compressed-tensors", "float-quantized")
    if method not in ("fp8", "fbgemm_fp8") and not is_compressed:
        fault = f"quant_method {method!r}" + (f" in format {layout!r}" if layout else "")
    elif quantization.get("transform_config"):
        fault = "a transform_config, whose rotations we do not apply"
    else:
        return True
    raise ModelError(
        f"config.json has {fault}; use a plain "
        "FP8 checkpoint, or an unquantised one with `quantization: int8`"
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
