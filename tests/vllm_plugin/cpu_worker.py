"""Lets vLLM's CUDA wheel run on a CPU, by doing in torch the four operations that it lacks.

vLLM imports this, as its `--worker-cls`.
"""

from itertools import pairwise

import torch
from vllm import _cpu_ops as ops
from vllm.v1.worker.cpu_worker import CPUWorker

__all__ = ["CPUWorker"]


def store(key, value, key_cache, value_cache, slots, *_, **__):
    """Each cache is [blocks, heads, tokens of a block, width]."""
    is_real = slots >= 0
    blocks, places = slots[is_real] // key_cache.shape[2], slots[is_real] % key_cache.shape[2]
    key_cache[blocks, :, places] = key[: len(slots)][is_real]
    value_cache[blocks, :, places] = value[: len(slots)][is_real]


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, **more):
    runs = zip(
        pairwise(query_start_loc.tolist()), seq_lens.tolist(), more["block_table"], strict=False
    )
    for (start, end), length, table in runs:
        blocks = table[: -(-length // key_cache.shape[2])].long()
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length]
            for cache in (key_cache, value_cache)
        )
        is_seen = torch.arange(length) <= torch.arange(length - (end - start), length)[:, None]
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            query[start:end].transpose(0, 1),
            keys,
            values,
            is_seen,
            scale=more["scale"],
            enable_gqa=True,
        ).transpose(0, 1)


torch.ops._C.init_cpu_memory_env = lambda nodes: None
ops.cpu_attn_get_scheduler_metadata = lambda **_: None
ops.cpu_attn_reshape_and_cache = store
ops.cpu_attention_with_kv_cache = attend
