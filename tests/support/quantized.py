"""Quantises a checkpoint in place. compressed-tensors writes and reads back its own formats."""

import re

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import update_json


def quantize(folder, form, modules="_proj"):
    """Of the modules that match a pattern. Returns the fp32 tensors that the result stands for."""
    stored, meant = {}, {}
    for name, weight in load_file(folder / "model.safetensors").items():
        module = name.removesuffix(".weight")
        if weight.ndim == 2 and re.search(modules, module):
            parts, meant[name] = form.encode(module, weight)
            stored |= {f"{module}.{suffix}": part.contiguous() for suffix, part in parts.items()}
        else:
            stored[name], meant[name] = weight.clone(), weight.float()
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    update_json(folder / "config.json", quantization_config=form.config)
    return meant


def shuffled(inputs, module):
    """An activation order, which is the same for the modules that read the same input."""
    seed = sum(re.sub("([qkv]|gate|up)_proj", "", module).encode())
    return torch.randperm(inputs, generator=torch.Generator().manual_seed(seed))


class Compressed:
    def __init__(self, layout="pack-quantized", is_ordered=False, **weights):
        self._scheme = QuantizationScheme(targets=["Linear"], weights=weights)
        self._compressor, self._is_ordered = (
            BaseCompressor.get_value_from_registry(layout),
            is_ordered,
        )
        config = QuantizationConfig(
            config_groups={"group_0": self._scheme}, format=layout, quantization_status="compressed"
        )
        self.config = config.model_dump(mode="json")
        if is_ordered:  # which only its earlier releases write
            self.config["config_groups"]["group_0"]["weights"]["actorder"] = "group"

    def encode(self, module, weight):
        settings, compressor = self._scheme.weights, self._compressor
        groups = weight.unflatten(1, (-1, settings.group_size or weight.shape[1]))
        if settings.strategy == "tensor":
            groups = weight.view(1, -1)
        scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), settings)
        state = {"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}
        parts = compressor.compress(state, self._scheme)
        meant = compressor.decompress(parts | {"weight_scale": scales.float()}, self._scheme)
        if not self._is_ordered:
            return parts, meant["weight"]
        order = shuffled(weight.shape[1], module)  # of int-quantized steps, which are not packed
        ordered = {
            "weight": parts["weight"][:, order],
            "weight_g_idx": order // settings.group_size,
        }
        return parts | ordered, meant["weight"][:, order]


class Gptq:
    def __init__(self, bits=4, group_size=32, **others):
        self.config = {"quant_method": "gptq", "bits": bits, "group_size": group_size} | others

    def encode(self, module, weight):
        settings = self.config
        for pattern, changes in settings.get("dynamic", {}).items():
            settings = settings | changes if re.search(pattern, module) else settings
        bits, inputs = settings["bits"], weight.shape[1]
        places = shuffled(inputs, module) if settings.get("desc_act") else torch.arange(inputs)
        groups = places // (settings["group_size"] if settings["group_size"] > 0 else inputs)
        steps, zeros, scales, meant = _round(weight, groups, bits)
        less = int(settings.get("checkpoint_format", "gptq") == "gptq")
        return {
            "qweight": _words(steps, bits).T,
            "qzeros": _words((zeros.T - less) % 2**bits, bits),
            "scales": scales.T,
            "g_idx": groups.int(),
        }, meant


class Awq:
    def __init__(self, group_size=32):
        self.config = {
            "quant_method": "awq",
            "bits": 4,
            "group_size": group_size,
            "version": "GEMM",
        }

    def encode(self, module, weight):
        groups = torch.arange(weight.shape[1]) // self.config["group_size"]
        steps, zeros, scales, meant = _round(weight, groups, 4)
        qweight, qzeros = (
            _words(each.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)
            for each in (steps, zeros)
        )
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, meant


def _round(weight, groups, bits):
    """The first output's zero points are 0, which GPTQ stores as the largest step."""
    weight, top = weight.float(), 2**bits - 1
    members = [weight[:, groups == group] for group in range(groups.max() + 1)]
    low = torch.stack([each.amin(1).clamp(max=0) for each in members], dim=1)
    high = torch.stack([each.amax(1).clamp(min=0) for each in members], dim=1)
    low[0] = 0
    scales = ((high - low).clamp(min=1e-3) / top).half()
    zeros = (-low / scales).round().clamp(0, top)
    steps = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, top)
    return steps.long(), zeros.long(), scales, (steps - zeros[:, groups]) * scales[:, groups]


def _words(fields, bits):
    return (fields.unflatten(1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(2).int()
