"""One way of answering that the benchmark compares, and the requests that it is sent."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from msgspec import Struct, structs

from spectre_ray.tools.bench.client import Server
from spectre_ray.tools.bench.errors import BenchError
from spectre_ray.tools.bench.prompts import Prompt
from spectre_ray.tools.bench.result import PEER, PLAIN, Row, Wave
from spectre_ray.tools.bench.waves import Job


class Sampling(Struct, frozen=True):
    max_tokens: int
    temperature: float
    seed: int


@dataclass(frozen=True)
class Arm:
    name: str
    server: Server
    model: str
    prepare: Callable[[], Awaitable[None]] | None = None  # untimed, before each wave

    @property
    def speculates(self) -> bool:
        return self.name not in (PLAIN, PEER)

    async def send(self, jobs: Sequence[Job], sampling: Sampling) -> Wave:
        if self.prepare:
            await self.prepare()
        started_s = time.perf_counter()
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._ask(*job, sampling)) for job in jobs]
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return Wave(wall_s=time.perf_counter() - started_s, requests=[t.result() for t in tasks])

    async def _ask(self, prompt: Prompt, repeat: int, sampling: Sampling) -> Row:
        body = {
            "model": self.model,
            "messages": prompt.messages,
            **structs.asdict(sampling),
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
            # No arm may find a prompt that another left in the cache; llama.cpp reads the second.
            "cache_salt": secrets.token_hex(16),
            "cache_prompt": False,
        }
        if self.name == PLAIN:
            body["speculation"] = False
        try:
            reply = structs.asdict(await self.server.chat(body))
        except BenchError as error:
            raise BenchError(f"{self.name} request for prompt '{prompt.name}': {error}") from error
        return Row(prompt=prompt.name, category=prompt.category, repeat=repeat, **reply)
