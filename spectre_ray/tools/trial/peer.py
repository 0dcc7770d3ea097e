"""Times transformers' `generate` on a model of the target's shape."""

import time
import warnings
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

from spectre_ray.tools.trial.shapes import Shapes
from spectre_ray.tools.trial.timing import Cell

_WARM_TOKENS, _TIMED_TOKENS = 4, 16


class _Clock:
    """A streamer, which is handed the prompt and then each step's tokens on the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class Peer:
    def __init__(self, shapes: Shapes, device: torch.device) -> None:
        warnings.filterwarnings("ignore", ".*past_key_values", FutureWarning)  # early 5.x needs it
        self._config: Any = AutoConfig.for_model(**shapes.target)
        with device:
            self._model = AutoModelForCausalLM.from_config(self._config, dtype=str(shapes.dtype))  # type: ignore[no-untyped-call]

    def tokens_per_s(self, cell: Cell) -> float | None:
        """None if it runs out of memory. As for us, the context's KV is there but not computed."""
        model, config, clock = self._model.eval(), self._config, _Clock()
        shape = 2, cell.batch, config.num_key_value_heads, cell.context - 1, config.head_dim
        prompts = torch.ones(cell.batch, cell.context, dtype=torch.long, device=model.device)
        try:
            cache = DynamicCache(config=config)
            for layer in range(config.num_hidden_layers):
                keys, values = torch.zeros(shape, device=model.device, dtype=model.dtype)
                cache.update(keys, values, layer)
            model.generate(
                prompts,
                attention_mask=torch.ones_like(prompts),
                past_key_values=cache,
                max_new_tokens=_WARM_TOKENS + _TIMED_TOKENS,
                do_sample=False,
                streamer=clock,
            )
        except torch.OutOfMemoryError:
            return None
        return cell.batch * _TIMED_TOKENS / (clock.times[-1] - clock.times[-1 - _TIMED_TOKENS])
