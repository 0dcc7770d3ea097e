"""Sends the prompts in waves, interleaving the arms so that drift in the machine hits them all."""

import asyncio
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from msgspec import Struct, structs

from spectre_ray.bench.client import Server, open_http
from spectre_ray.bench.errors import BenchError
from spectre_ray.bench.fleet import Reading, read_fleet
from spectre_ray.bench.prompts import Prompt
from spectre_ray.bench.stream import Reply

PLAIN, SPECULATIVE, PEER = "plain", "speculative", "peer"
WARM_UP_TOKENS = 32

T = TypeVar("T")


class Settings(Struct, frozen=True, kw_only=True):
    url: str
    model: str | None
    peer_url: str | None
    peer_model: str | None
    dataset: str | None
    limit: int | None
    max_tokens: int
    concurrency: int
    temperature: float
    seed: int
    repeats: int
    timeout_s: float


class Row(Reply, frozen=True, kw_only=True):
    """One timed request."""

    arm: str
    prompt: str
    repeat: int
    wave: int


@dataclass(frozen=True)
class Run:
    settings: Settings
    rows: list[Row]
    wall_s: dict[str, float]
    before: Reading | None
    after: Reading | None


@dataclass(frozen=True)
class _Arm:
    name: str
    server: Server
    model: str


def plan_waves(prompts: Sequence[T], repeats: int, concurrency: int) -> list[list[tuple[T, int]]]:
    """Cut (prompt, repeat) pairs into waves; repeats fill a wave that the prompts alone cannot."""
    jobs = [(prompt, repeat) for repeat in range(repeats) for prompt in prompts]
    return [jobs[start : start + concurrency] for start in range(0, len(jobs), concurrency)]


def rotated(arms: Sequence[T], wave: int) -> list[T]:
    first = wave % len(arms)
    return [*arms[first:], *arms[:first]]


async def run(
    settings: Settings,
    prompts: Sequence[Prompt],
    api_key: str | None,
    announce: Callable[[str], None],
) -> Run:
    async with open_http() as http:
        server = Server(http, settings.url, settings.timeout_s, api_key)
        model = settings.model or await server.first_model()
        settings = structs.replace(settings, model=model)
        arms = [_Arm(PLAIN, server, model), _Arm(SPECULATIVE, server, model)]
        if settings.peer_url:
            # The key belongs to the server under test; the peer never sees it.
            peer = Server(http, settings.peer_url, settings.timeout_s)
            peer_model = settings.peer_model or await peer.first_model()
            settings = structs.replace(settings, peer_model=peer_model)
            arms.append(_Arm(PEER, peer, peer_model))

        brief = structs.replace(settings, max_tokens=min(settings.max_tokens, WARM_UP_TOKENS))
        for arm in arms:
            announce(f"warming up: {arm.name}")
            await _ask(arm, prompts[0], brief)
        before = await read_fleet(server, model)
        rows, wall_s = await _measure(arms, prompts, settings, announce)
        return Run(settings, rows, wall_s, before, await read_fleet(server, model))


async def _measure(
    arms: Sequence[_Arm],
    prompts: Sequence[Prompt],
    settings: Settings,
    announce: Callable[[str], None],
) -> tuple[list[Row], dict[str, float]]:
    rows: list[Row] = []
    wall_s = {arm.name: 0.0 for arm in arms}
    waves = plan_waves(prompts, settings.repeats, settings.concurrency)
    for wave, jobs in enumerate(waves):
        for arm in rotated(arms, wave):
            announce(f"wave {wave + 1} of {len(waves)}: {arm.name}")
            started_s = time.perf_counter()
            replies = await _ask_together(arm, [prompt for prompt, _ in jobs], settings)
            wall_s[arm.name] += time.perf_counter() - started_s
            rows += [
                Row(arm=arm.name, prompt=prompt.name, repeat=repeat, wave=wave, **structs.asdict(r))
                for (prompt, repeat), r in zip(jobs, replies, strict=True)
            ]
    return rows, wall_s


async def _ask_together(arm: _Arm, prompts: Sequence[Prompt], settings: Settings) -> list[Reply]:
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(_ask(arm, prompt, settings)) for prompt in prompts]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]


async def _ask(arm: _Arm, prompt: Prompt, settings: Settings) -> Reply:
    body = {
        "model": arm.model,
        "messages": prompt.messages,
        "max_tokens": settings.max_tokens,
        "temperature": settings.temperature,
        "seed": settings.seed,
        "stream": True,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        # No arm may find a prompt that another left in the cache; llama.cpp reads the second.
        "cache_salt": secrets.token_hex(16),
        "cache_prompt": False,
    }
    if arm.name == PLAIN:
        body["speculation"] = False
    try:
        return await arm.server.chat(body)
    except BenchError as error:
        raise BenchError(f"{arm.name} request for prompt '{prompt.name}': {error}") from error
