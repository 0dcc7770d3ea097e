"""Attention and experts from torch's own fused kernels. They need no Triton."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grouped_mm

from spectre_ray.kernels.batch import BLOCK_TOKENS, Batch
from spectre_ray.kernels.interface import LayerCache
from spectre_ray.kernels.reference import Matrix, gate
from spectre_ray.kernels.torch_backend import upload

_KEYS_AT_ONCE = 32_768  # and the rest of one more context, which bounds the memory for their copy


def attend(queries: Tensor, window: int, cache: LayerCache, batch: Batch) -> Tensor:
    """FlashAttention cannot read blocks as small as ours, so each context is copied out of them.
    That takes their lengths, and so a wait."""
    mixed, starts = torch.zeros_like(queries), batch.starts.cpu().numpy()
    filled = np.diff(starts).nonzero()[0]
    contexts = batch.positions.cpu().numpy()[starts[filled + 1] - 1] + 1
    labels = (contexts.cumsum() - contexts) // _KEYS_AT_ONCE
    for some in (labels == label for label in np.unique(labels)):
        own, lengths = filled[some], contexts[some]
        first, end = starts[own[0]], starts[own[-1] + 1]
        query_starts, key_starts = (
            np.append(starts[own], end) - first,
            np.append(0, lengths.cumsum()),
        )
        bounds = (each.astype(np.int32) for each in (query_starts, key_starts))
        *offsets, sequences = upload(queries.device, *bounds, own)
        keys = torch.arange(key_starts[-1], dtype=torch.int32, device=queries.device)
        owners = torch.searchsorted(offsets[1], keys, right=True) - 1
        at = keys - offsets[1][owners]
        blocks = batch.block_tables[sequences[owners], at // BLOCK_TOKENS]
        slots = blocks * BLOCK_TOKENS + at % BLOCK_TOKENS
        longest = int(np.diff(query_starts).max()), int(lengths.max())
        mixed[first:end] = flash_attention(
            queries[first:end], cache.keys[slots], cache.values[slots], offsets, longest, window
        )
    return mixed.flatten(1)


def flash_attention(
    q: Tensor, k: Tensor, v: Tensor, starts: list[Tensor], longest: tuple[int, int], window: int
) -> Tensor:
    """What `varlen_attn` calls. That has no way to ask for shared KV heads in all our versions."""
    mixed: Tensor = torch.ops.aten._flash_attention_forward(
        q, k, v, *starts, *longest, dropout_p=0.0, is_causal=True, return_debug_mask=False,
        window_size_left=window - 1, window_size_right=0 if window else -1,
    )[0]  # fmt: skip
    return mixed


def mix_experts(
    x: Tensor, choices: Tensor, shares: Tensor, gate_up: Matrix, down: Matrix
) -> Tensor:
    if gate_up.scales is not None or down.scales is not None:
        raise NotImplementedError("it takes no 8-bit experts")
    (tokens, top_k), (chosen, order) = choices.shape, choices.flatten().sort()
    experts = torch.arange(len(down.values), dtype=chosen.dtype, device=x.device)
    ends = torch.searchsorted(chosen, experts, right=True, out_int32=True)
    hidden = gate(grouped_mm(x[order // top_k], gate_up.values.mT, offs=ends))
    results = x.new_empty(tokens * top_k, x.shape[1])
    results[order] = grouped_mm(hidden, down.values.mT, offs=ends)
    return torch.bmm(shares.to(x.dtype)[:, None], results.view(tokens, top_k, x.shape[1]))[:, 0]
