"""Asks a local fleet for answers and for its status."""

import asyncio
import json
import secrets
from collections.abc import Callable, Sequence
from typing import Any

from spectre_ray.tools.bench.client import Server, open_http
from spectre_ray.tools.bench.machine import this_machine
from spectre_ray.tools.bench.prompts import Prompt
from spectre_ray.tools.bench.stats import decode_work
from spectre_ray.tools.bench.stream import Reply

URL = "http://127.0.0.1:8000"
TARGET, TAIL = "smollm2-1.7b", "smollm2-135m"

Status = dict[str, Any]


class Driver:
    def __init__(self, url: str = URL) -> None:
        self.server = Server(open_http(), url, timeout_s=900)
        print(this_machine())

    async def ask(self, model: str, prompt: Prompt, max_tokens: int, **fields: object) -> Reply:
        """Greedy, and with no cached prompt unless `cache_salt` is given."""
        body = {
            "model": model,
            "messages": prompt.messages,
            "max_tokens": max_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
            "cache_salt": secrets.token_hex(8),
        }
        return await self.server.chat(body | fields)

    async def status(self) -> Status:
        status: Status = json.loads(await self.server.get("/fleet/status"))
        return status

    async def replica(self, model: str) -> dict[str, Any]:
        replicas: list[dict[str, Any]] = (await self.status())["replicas"]
        return next(each for each in replicas if each["model"] == model)

    async def until(self, holds: Callable[[Status], object]) -> None:
        async with asyncio.timeout(180):
            while not holds(await self.status()):  # noqa: ASYNC110
                await asyncio.sleep(0.1)

    async def set_policy(self, model: str, policy: str | None) -> None:
        body = {"model": model, "policy": policy}
        (await self.server.http.post(f"{URL}/fleet/policy", json=body)).raise_for_status()
        if policy != "off":
            await self.until(lambda status: drafters(status, model))


def drafters(status: Status, model: str) -> set[str]:
    return {p["drafter"] for p in status["pairings"] if p["target"].startswith(f"{model}#")}


def decode_speed(replies: Sequence[Reply]) -> float:
    tokens, seconds = decode_work(replies)
    return tokens / seconds
