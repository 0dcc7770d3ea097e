"""Attention and experts from torch's own fused kernels. They need no Triton.

Torch's FlashAttention cannot read KV blocks as small as ours, so each context is copied out of
them. That costs a prompt little and a decoding row much, and a graph cannot hold it.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import grouped_mm, pad

from spectre_ray.kernels.batch import BLOCK_TOKENS, Batch
from spectre_ray.kernels.interface import LayerCache
from spectre_ray.kernels.reference import Matrix, gate
from spectre_ray.kernels.torch_backend import Staged, staged, upload

PROMPT_TOKENS = 128
"""A run of so many fills FlashAttention's tile."""

_BLOCKS_AT_ONCE = 1024  # and the rest of one more context, which bounds the memory for their copy
_WIDEST_HEAD, _HEAD_ALIGNMENT = 256, 8


class Lengths(NamedTuple):
    """Of the sequences in one call. The tensors are int32."""

    query_starts: Tensor  # [sequences + 1]
    key_starts: Tensor  # [sequences + 1]
    contexts: Tensor  # of each one's keys, those that are in use
    most_queries: int
    most_keys: int


class _Call(NamedTuple):
    tokens: Tensor  # of the batch
    blocks: Tensor  # of their contexts, one after another
    lengths: Lengths


def attend(queries: Tensor, window: int, cache: LayerCache, batch: Batch) -> Tensor:
    assert isinstance(batch, Staged)
    return _attend(torch.zeros_like(queries), queries, window, cache, batch.once(_every_call))


def attend_to_prompts(
    attend_to_others: Callable[[Tensor, int, LayerCache, Batch], Tensor],
    queries: Tensor,
    window: int,
    cache: LayerCache,
    batch: Batch,
) -> Tensor:
    """Takes the long runs of a pass that has no graph, if FlashAttention can."""
    dim = queries.shape[2]
    is_able = queries.itemsize == 2 and dim <= _WIDEST_HEAD and not dim % _HEAD_ALIGNMENT
    if not (is_able and isinstance(batch, Staged) and (calls := batch.once(_prompts_calls))):
        return attend_to_others(queries, window, cache, batch)
    mixed, (tokens, others) = torch.zeros_like(queries), batch.once(_short_runs)
    if len(tokens):
        mixed.flatten(1)[tokens] = attend_to_others(queries[tokens], window, cache, others)
    return _attend(mixed, queries, window, cache, calls)


def _attend(
    mixed: Tensor, queries: Tensor, window: int, cache: LayerCache, calls: list[_Call]
) -> Tensor:
    for tokens, blocks, lengths in calls:
        k, v = (
            each.unflatten(0, (-1, BLOCK_TOKENS)).index_select(0, blocks).flatten(0, 1)
            for each in (cache.keys, cache.values)
        )
        mixed[tokens] = flash_attention(queries[tokens], k, v, lengths, window)
    return mixed.flatten(1)


def flash_attention(q: Tensor, k: Tensor, v: Tensor, lengths: Lengths, window: int) -> Tensor:
    """What `varlen_attn` calls. In torch 2.11 that has no shared KV heads and no `seqused_k`."""
    query_starts, key_starts, contexts, *longest = lengths
    mixed: Tensor = torch.ops.aten._flash_attention_forward(
        q, k, v, query_starts, key_starts, *longest,
        dropout_p=0.0, is_causal=True, return_debug_mask=False, seqused_k=contexts,
        window_size_left=window - 1, window_size_right=0 if window else -1,
    )[0]  # fmt: skip
    return mixed


def _every_call(batch: Staged) -> list[_Call]:
    """A call's longest run sets its work, and only a call of single tokens shares loads of KV."""
    counts = np.diff(batch.on_host.starts)
    decoding, verifying = counts == 1, (counts > 1) & (counts < PROMPT_TOKENS)
    return _calls(batch, decoding) + _calls(batch, verifying) + _prompts_calls(batch)


def _prompts_calls(batch: Staged) -> list[_Call]:
    return _calls(batch, np.diff(batch.on_host.starts) >= PROMPT_TOKENS)


def _short_runs(batch: Staged) -> tuple[Tensor, Batch]:
    device, counts = batch.starts.device, np.diff(batch.on_host.starts)
    tokens, others = batch.on_host.part((counts < PROMPT_TOKENS).nonzero()[0])
    return upload(device, tokens)[0], staged(others, device)


def _calls(batch: Staged, is_chosen: NDArray[np.bool_]) -> list[_Call]:
    whole, runs, calls = batch.on_host, is_chosen.nonzero()[0], []
    contexts = whole.positions[whole.starts[runs + 1] - 1] + 1
    widths = -(-contexts // BLOCK_TOKENS)
    labels = (widths.cumsum() - widths) // _BLOCKS_AT_ONCE
    for some in (labels == label for label in np.unique(labels)):
        tokens, part = whole.part(runs[some])
        blocks = part.block_tables[np.arange(part.extent.blocks) < widths[some, None]]
        key_starts = np.append(0, widths[some].cumsum() * BLOCK_TOKENS).astype(np.int32)
        own, held, queries_at, keys_at, used = upload(
            batch.starts.device, tokens, blocks, part.starts, key_starts, contexts[some]
        )
        longest = int(np.diff(part.starts).max()), int(contexts[some].max())
        calls.append(_Call(own, held, Lengths(queries_at, keys_at, used, *longest)))
    return calls


def mix_experts(
    x: Tensor, choices: Tensor, shares: Tensor, gate_up: Matrix, down: Matrix
) -> Tensor:
    """Torch waits for the device here, unless it is in bf16 on Hopper or a B200."""
    if gate_up.scales is not None or down.scales is not None:
        raise NotImplementedError("it takes no 8-bit experts")
    (tokens, top_k), (chosen, order) = choices.shape, choices.flatten().sort()
    experts = torch.arange(len(down.values), dtype=chosen.dtype, device=x.device)
    ends = torch.searchsorted(chosen, experts, right=True, out_int32=True)
    rows = x[pad(order // top_k, (0, 1))]  # torch's docs ask for one past the last group's end
    hidden = gate(grouped_mm(rows, gate_up.values.mT, offs=ends))
    results = x.new_empty(tokens * top_k, x.shape[1])
    results[order] = grouped_mm(hidden, down.values.mT, offs=ends)[:-1]
    return torch.bmm(shares.to(x.dtype)[:, None], results.view(tokens, top_k, x.shape[1]))[:, 0]
