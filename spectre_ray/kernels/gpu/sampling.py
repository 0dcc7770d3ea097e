"""Picks tokens and verifies drafts on the device, with the noise of `kernels.noise`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from spectre_ray.kernels.reference import Draws

_CHUNK = 2048  # tokens of the vocabulary for one program


@triton.jit
def _gumbel(key: tl.tensor, token: tl.tensor) -> tl.tensor:
    """In fp64: fp32 would cut off the noise's tail, by which a rare token wins."""
    z = key.to(tl.uint64, bitcast=True) + (token + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    uniform = (((z ^ (z >> 31)) >> 12).to(tl.float64) + 0.5) * 2.0**-52
    return -tl.log(-tl.log(uniform))


@triton.jit
def _pick_in_chunk(
    logits: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
    temperatures: tl.tensor,
    floors: tl.tensor,
    winners: tl.tensor,  # [draws, chunks], as are the next two
    tops: tl.tensor,
    masses: tl.tensor,
    stride: int,
    vocab_size: int,
    CHUNK: tl.constexpr,
) -> None:
    draw, first = tl.program_id(0), tl.program_id(1) * CHUNK
    token, row = first + tl.arange(0, CHUNK), logits + tl.load(rows + draw).to(tl.int64) * stride
    scores = tl.load(row + token, token < vocab_size, other=-float("inf")).to(tl.float32)
    noised = tl.where(scores >= tl.load(floors + draw), scores, -float("inf")).to(tl.float64)
    temperature = tl.load(temperatures + draw)
    if temperature > 0:
        noised += temperature.to(tl.float64) * _gumbel(tl.load(keys + draw), token)
    top, part = (
        tl.maximum(tl.max(noised, axis=0), -1e30),
        draw * tl.num_programs(1) + tl.program_id(1),
    )
    tl.store(winners + part, first + tl.argmax(noised, axis=0))
    tl.store(tops + part, top)
    tl.store(masses + part, tl.sum(tl.exp((noised - top).to(tl.float32)), axis=0))


@triton.jit
def _verify(
    winners: tl.tensor,
    tops: tl.tensor,
    masses: tl.tensor,
    guesses: tl.tensor,
    starts: tl.tensor,
    tokens: tl.tensor,
    leads: tl.tensor,
    chunks: int,
    BLOCK: tl.constexpr,
) -> None:
    sequence, chunk, rejected = tl.program_id(0), tl.arange(0, BLOCK), 0
    for draw in range(tl.load(starts + sequence), tl.load(starts + sequence + 1)):
        top = tl.load(tops + draw * chunks + chunk, chunk < chunks, other=-float("inf"))
        mass = tl.load(masses + draw * chunks + chunk, chunk < chunks, other=0.0)
        token = tl.load(winners + draw * chunks + tl.argmax(top, axis=0))
        lead = 1 / tl.sum(mass * tl.exp((top - tl.max(top, axis=0)).to(tl.float32)), axis=0)
        tl.store(tokens + draw, tl.where(rejected > 0, -1, token))
        tl.store(leads + draw, tl.where(rejected > 0, 0.0, lead))
        rejected += (token != tl.load(guesses + draw)).to(tl.int32)


def pick(logits: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
    vocab_size = logits.shape[1]
    grid = count, chunks = len(draws.rows), triton.cdiv(vocab_size, _CHUNK)
    parts = [
        logits.new_empty(grid, dtype=kind) for kind in (torch.int32, torch.float64, torch.float32)
    ]
    _pick_in_chunk[grid](
        logits, draws.rows, draws.keys, draws.temperatures, draws.floors, *parts,
        logits.stride(0), vocab_size, _CHUNK,
    )  # fmt: skip
    tokens, leads = draws.rows.new_empty(count), draws.floors.new_empty(count)
    _verify[(len(draws.starts) - 1,)](
        *parts, draws.guesses, draws.starts, tokens, leads, chunks, triton.next_power_of_2(chunks)
    )
    return tokens, leads
