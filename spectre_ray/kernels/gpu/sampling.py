"""Penalises, picks tokens and verifies drafts on the device, with the noise of `kernels.noise`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from spectre_ray.kernels.reference import WHOLE, Draws, Penalties, Shard

_CHUNK = 2048  # tokens of the vocabulary for one program
_HISTORY_AT_ONCE = 2048


@triton.jit
def _penalise(
    logits: tl.tensor,
    scores: tl.tensor,
    history: tl.tensor,
    spans: tl.tensor,
    sizes: tl.tensor,
    vocab_size: int,
    BLOCK: tl.constexpr,
) -> None:
    """A token may occur many times. Each occurrence stores the same value, or adds the same."""
    row = tl.program_id(0).to(tl.int64)
    answer, end = tl.load(spans + 3 * row + 1), tl.load(spans + 3 * row + 2)
    repetition = tl.load(sizes + 3 * row)
    for sweep in tl.static_range(3):  # over all its tokens, and then twice over the answer
        for base in range(tl.load(spans + 3 * row) if sweep == 0 else answer, end, BLOCK):
            index = base + tl.arange(0, BLOCK)
            token = tl.load(history + index, index < end, other=vocab_size)
            place, is_known = row * vocab_size + token, (token >= 0) & (token < vocab_size)
            if sweep < 2:
                value = tl.load(logits + place, is_known, other=0.0).to(tl.float32)
                value = tl.where(value > 0, value / repetition, value * repetition)
                tl.store(scores + place, value - sweep * tl.load(sizes + 3 * row + 1), is_known)
            else:
                tl.atomic_add(scores + place, -tl.load(sizes + 3 * row + 2), is_known, "relaxed")
        tl.debug_barrier()


def penalise(logits: Tensor, penalties: Penalties) -> Tensor:
    scores = logits.to(torch.float32, copy=True)
    _penalise[(len(logits),)](logits, scores, *penalties, logits.shape[1], _HISTORY_AT_ONCE)
    return scores


@triton.jit
def _gumbel(key: tl.tensor, token: tl.tensor) -> tl.tensor:
    """In fp64: fp32 would cut off the noise's tail, by which a rare token wins."""
    z = key.to(tl.uint64, bitcast=True) + (token + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    uniform = (((z ^ (z >> 31)) >> 12).to(tl.float64) + 0.5) * 2.0**-52
    return -tl.log(-tl.log(uniform))


@triton.jit(do_not_specialize=["first_token"])
def _pick_in_chunk(
    logits: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
    temperatures: tl.tensor,
    floors: tl.tensor,
    parts: tl.tensor,  # [draws, chunks, 3]: the winner, its score, and the softmax's denominator
    stride: int,
    width: int,
    first_token: int,
    CHUNK: tl.constexpr,
) -> None:
    draw, first = tl.program_id(0), tl.program_id(1) * CHUNK
    column, row = first + tl.arange(0, CHUNK), logits + tl.load(rows + draw).to(tl.int64) * stride
    scores = tl.load(row + column, column < width, other=-float("inf")).to(tl.float32)
    noised = tl.where(scores >= tl.load(floors + draw), scores, -float("inf")).to(tl.float64)
    temperature = tl.load(temperatures + draw)
    if temperature > 0:
        noised += temperature.to(tl.float64) * _gumbel(tl.load(keys + draw), first_token + column)
    top = tl.maximum(tl.max(noised, axis=0), -1e30)
    part = parts + 3 * (draw * tl.num_programs(1) + tl.program_id(1))
    tl.store(part, first_token + first + tl.argmax(noised, axis=0))
    tl.store(part + 1, top)
    tl.store(part + 2, tl.sum(tl.exp((noised - top).to(tl.float32)), axis=0))


@triton.jit
def _verify(
    parts: tl.tensor,
    guesses: tl.tensor,
    starts: tl.tensor,
    tokens: tl.tensor,
    leads: tl.tensor,
    chunks: int,
    BLOCK: tl.constexpr,
) -> None:
    sequence, chunk, rejected = tl.program_id(0), tl.arange(0, BLOCK), 0
    for draw in range(tl.load(starts + sequence), tl.load(starts + sequence + 1)):
        own = parts + 3 * draw * chunks
        top = tl.load(own + 3 * chunk + 1, chunk < chunks, other=-float("inf"))
        mass = tl.load(own + 3 * chunk + 2, chunk < chunks, other=0.0)
        token = tl.load(own + 3 * tl.argmax(top, axis=0)).to(tl.int32)
        lead = 1 / tl.sum(mass * tl.exp((top - tl.max(top, axis=0)).to(tl.float32)), axis=0)
        tl.store(tokens + draw, tl.where(rejected > 0, -1, token))
        tl.store(leads + draw, tl.where(rejected > 0, 0.0, lead))
        rejected += (token != tl.load(guesses + draw)).to(tl.int32)


def pick(logits: Tensor, draws: Draws, shard: Shard = WHOLE) -> tuple[Tensor, Tensor]:
    width = logits.shape[1]
    grid = count, chunks = len(draws.rows), triton.cdiv(width, _CHUNK)
    parts = logits.new_empty(count, 3 * chunks, dtype=torch.float64)
    _pick_in_chunk[grid](
        logits, draws.rows, draws.keys, draws.temperatures, draws.floors, parts,
        logits.stride(0), width, shard.first, _CHUNK,
    )  # fmt: skip
    parts = shard.all_gather(parts)
    tokens, leads = draws.rows.new_empty(count), draws.floors.new_empty(count)
    chunks = parts.shape[1] // 3
    _verify[(len(draws.starts) - 1,)](
        parts, draws.guesses, draws.starts, tokens, leads, chunks, triton.next_power_of_2(chunks)
    )
    return tokens, leads
