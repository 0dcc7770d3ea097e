"""Asks a local fleet for answers and for its status, and compares their speeds."""

import asyncio
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from spectre_ray.tools.client import Server, open_http
from spectre_ray.tools.completions import Completion, decode_work
from spectre_ray.tools.measurement import speed_up_interval, spell, this_machine
from spectre_ray.tools.prompts import Prompt

URL = "http://127.0.0.1:8000"
TARGET, TAIL = "smollm2-1.7b", "smollm2-135m"

Status = dict[str, Any]


class Driver:
    def __init__(self, url: str = URL) -> None:
        self.server = Server(open_http(), url, timeout_s=900)
        print(this_machine())

    async def ask(
        self, model: str, prompt: Prompt, max_tokens: int, **fields: object
    ) -> Completion:
        """Greedy, and with no cached prompt unless `cache_salt` is given."""
        body = {
            "model": model,
            "messages": prompt.messages,
            "max_tokens": max_tokens,
            "temperature": 0,
        }
        return await self.server.chat(body | fields)

    async def status(self) -> Status:
        status: Status = json.loads(await self.server.call("/fleet/status"))
        return status

    async def replica(self, model: str) -> dict[str, Any]:
        replicas: list[dict[str, Any]] = (await self.status())["replicas"]
        return next(each for each in replicas if each["model"] == model)

    async def until(self, holds: Callable[[Status], object]) -> None:
        async with asyncio.timeout(180):
            while not holds(await self.status()):  # noqa: ASYNC110
                await asyncio.sleep(0.1)

    async def set_policy(self, model: str, policy: str | None) -> None:
        await self.server.set_policy(model, policy)
        if policy != "off":
            await self.until(lambda status: drafters(status, model))


def drafters(status: Status, model: str) -> set[str]:
    return {p["drafter"] for p in status["pairings"] if p["target"].startswith(f"{model}#")}


def decode_speed(replies: Sequence[Completion]) -> float:
    tokens, seconds = decode_work(replies)
    return tokens / seconds


class Decoded(NamedTuple):
    """The tokens after the first, and their time."""

    tokens: int
    seconds: float


def compare(base: Sequence[Decoded], other: Sequence[Decoded]) -> str:
    """`other`'s speed, and its ratio to `base`'s with a 95% interval."""
    slow, fast = (sum(d.tokens for d in arm) / sum(d.seconds for d in arm) for arm in (base, other))
    interval = spell(speed_up_interval(base, other), ".3f")
    return f"{fast:.2f} tokens/s, {fast / slow:.3f} {interval}"
