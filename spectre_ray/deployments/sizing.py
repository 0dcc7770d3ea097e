"""Fits a fleet's KV pools and context lengths to a machine's memory, without loading weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from spectre_ray.api.template import ChatTemplate
from spectre_ray.deployments.config import ConfigError, FleetConfig, ModelConfig
from spectre_ray.engine.blocks import blocks_for
from spectre_ray.engine.engine import Limits
from spectre_ray.kernels.interface import BLOCK_TOKENS
from spectre_ray.models.architecture import ModelError
from spectre_ray.models.checkpoint import Checkpoint

GIB = 1 << 30
_PROCESS_BYTES = GIB // 2  # a replica's two Python processes
_FLEET_SHARE = 0.6  # of the machine, when the config leaves the pools to us
_FEWEST_TOKENS = 2048
_MOST_WINDOWS = 32
_MOST_BYTES = 8 * GIB


@dataclass(frozen=True)
class Footprint:
    config: ModelConfig
    weight_bytes: int
    token_bytes: int  # of KV
    max_positions: int
    int8_copy: bool = False

    @property
    def fixed_bytes(self) -> int:
        """All but the KV pool. An int8 copy is at most half the size of its weights."""
        return self.weight_bytes + self.int8_copy * self.weight_bytes // 2 + _PROCESS_BYTES

    def limits(self, default_tokens: int) -> Limits:
        config = self.config
        window = config.max_model_len or self.max_positions
        if config.kv_cache_gib:
            blocks = int(config.kv_cache_gib * GIB) // (self.token_bytes * BLOCK_TOKENS)
        else:
            tokens = min(default_tokens, _MOST_WINDOWS * window, _MOST_BYTES // self.token_bytes)
            blocks = blocks_for(max(tokens, config.max_model_len or 1))
        return Limits(
            max_model_len=min(window, blocks * BLOCK_TOKENS),
            kv_blocks=blocks,
            max_running_requests=config.max_running_requests,
            max_batch_tokens=config.max_batch_tokens,
        )

    def memory_bytes(self, limits: Limits) -> int:
        """For one replica, with its pool full."""
        return self.fixed_bytes + limits.kv_blocks * BLOCK_TOKENS * self.token_bytes


def survey(fleet: FleetConfig) -> list[Footprint]:
    """Checks each model's small files against its config."""
    models = [_survey(model, f"models[{index}]") for index, model in enumerate(fleet.models)]
    return [replace(model, int8_copy=_keeps_int8_copy(model, models)) for model in models]


def _keeps_int8_copy(model: Footprint, fleet: Sequence[Footprint]) -> bool:
    """Unless its config says, a model keeps one if its own application could borrow it."""
    if model.config.drafting.int8 is not None:
        return model.config.drafting.int8
    return model.config.drafting.targets != [] and any(
        model.weight_bytes < target.weight_bytes
        if target.config.speculation.drafters is None
        else model.config.name in target.config.speculation.drafters
        for target in fleet
    )


def _survey(model: ModelConfig, key: str) -> Footprint:
    try:
        checkpoint = Checkpoint.fetch(model.source, model.revision, weights=False)
        shape = checkpoint.architecture
        checkpoint.tokenizer()
        ChatTemplate.of(checkpoint)
    except ModelError as error:
        raise ConfigError(f"{key}.source: {error}") from None
    if (model.max_model_len or 0) > shape.max_positions:
        raise ConfigError(
            f"{key}.max_model_len is {model.max_model_len}; "
            f"the model has {shape.max_positions} positions"
        )
    footprint = Footprint(
        model, checkpoint.weight_bytes, shape.kv_bytes_per_token, shape.max_positions
    )
    needed = model.max_model_len or BLOCK_TOKENS
    if model.kv_cache_gib and footprint.limits(0).kv_blocks < blocks_for(needed):
        least_gib = blocks_for(needed) * BLOCK_TOKENS * footprint.token_bytes / GIB
        raise ConfigError(
            f"{key}.kv_cache_gib is {model.kv_cache_gib:g}; "
            f"{needed} tokens take {least_gib:.3g} GiB"
        )
    return footprint


def default_kv_tokens(fleet: Sequence[Footprint], memory_bytes: int) -> int:
    """The pool that each replica can have if all of them share this machine."""
    spare, token_bytes = _FLEET_SHARE * memory_bytes, 0
    for model in fleet:
        fixed = model.fixed_bytes + (model.config.kv_cache_gib or 0) * GIB
        spare -= model.config.replicas * fixed
        token_bytes += 0 if model.config.kv_cache_gib else model.config.replicas * model.token_bytes
    return max(_FEWEST_TOKENS, int(spare / max(token_bytes, 1)))


def check_memory(fleet: Sequence[Footprint], total_bytes: int, available_bytes: int) -> int:
    """Returns what the whole fleet needs, if that is available."""
    tokens = default_kv_tokens(fleet, total_bytes)
    needs = [model.config.replicas * model.memory_bytes(model.limits(tokens)) for model in fleet]
    if sum(needs) > available_bytes:
        largest = needs.index(max(needs))
        raise ConfigError(
            f"too little memory: the fleet needs {sum(needs) / GIB:.1f} GiB and "
            f"{available_bytes / GIB:.1f} GiB is available. models[{largest}] "
            f"({fleet[largest].config.name}) takes {needs[largest] / GIB:.1f} GiB; "
            "lower its kv_cache_gib, max_model_len or replicas"
        )
    return sum(needs)
