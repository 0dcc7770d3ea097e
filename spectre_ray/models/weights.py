"""Reads tensors from a checkpoint's safetensors files, one at a time."""

import torch
from safetensors import SafetensorError, safe_open

from spectre_ray.models.architecture import ModelError
from spectre_ray.models.checkpoint import Checkpoint

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class Weights:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._folder = checkpoint.folder
        index = checkpoint.read_json("model.safetensors.index.json", required=False)
        self._shards: dict[str, str] = index.get("weight_map", {})

    def read(self, name: str, *shape: int) -> torch.Tensor:
        # The file is mapped anew for each tensor, so pages already packed leave our memory.
        path = self._folder / self._shards.get(name, "model.safetensors")
        try:
            with safe_open(path, framework="pt") as file:
                tensor: torch.Tensor = file.get_tensor(name)
        except (OSError, SafetensorError) as error:
            raise ModelError(f"cannot read {name} from {path}: {error}") from error
        if tensor.shape != shape:
            raise ModelError(f"{name} has shape {tuple(tensor.shape)}; config.json implies {shape}")
        if tensor.dtype not in _DTYPES:
            raise ModelError(f"{name} is {tensor.dtype}; use bfloat16, float16 or float32 weights")
        return tensor
