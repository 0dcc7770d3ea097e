"""Rotates a key under steady streams, then floods the fleet from one key and times another.

    python -m benchmarks.teams

It starts an emulated fleet of its own, and takes about two minutes. It exits with 1 on a miss.
"""

import asyncio
import json
import random
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import numpy as np
import yaml

from spectre_ray.tools.measurement import this_machine

SLOTS, TOKENS, FLOOD_S = 8, 64, 40.0
MODEL = {
    "name": "target",
    "source": "HuggingFaceTB/SmolLM2-135M-Instruct",  # only for its tokenizer
    "device": "emulated",
    "emulate": {"pass_ms": {1: 20, 640: 24, 2048: 70}},
    "speculation": {"policy": "off"},
    "max_running_requests": SLOTS,
    "max_queued_requests": 4 * SLOTS,
}


class Reply(NamedTuple):
    status: int  # 0 for a stream that broke off
    first_token_s: float = np.nan
    total_s: float = np.nan
    id: str = ""


class Fleet:
    def __init__(self, folder: Path) -> None:
        self.old, self.new, self.flooder = (secrets.token_hex(16) for _ in range(3))
        self._keys_file, self.config = folder / "keys.yaml", folder / "fleet.yaml"
        self.set_secrets(self.old)
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        args = {"keys_file": str(self._keys_file), "models": [MODEL]}
        application = {"name": "fleet", "import_path": "spectre_ray:build_fleet", "args": args}
        config = {"http_options": {"port": port}, "applications": [application]}
        self.config.write_text(yaml.safe_dump(config))
        connector = aiohttp.TCPConnector(limit=0)
        self.http = aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=connector)

    def set_secrets(self, *quiet: str) -> None:
        keys = [{"name": "quiet", "secrets": [*quiet]}, {"name": "flood", "secrets": self.flooder}]
        self._keys_file.write_text(yaml.safe_dump({"keys": keys, "version": 1}))

    async def ask(self, secret: str, tokens: int = TOKENS) -> Reply:
        body = {"model": "target", "prompt": "Once upon a time", "max_tokens": tokens}
        body |= {"stream": True, "ignore_eos": True}
        sent_at, first_token_s = time.monotonic(), 0.0
        key = {"x-api-key": secret}
        async with self.http.post("/v1/completions", json=body, headers=key) as response:
            if response.status != 200:
                return Reply(response.status)
            is_whole = False
            async for line in response.content:
                if not first_token_s and b'"text":"' in line and b'"text":""' not in line:
                    first_token_s = time.monotonic() - sent_at
                is_whole |= b'"length"' in line
        total_s = time.monotonic() - sent_at
        return Reply(200 * is_whole, first_token_s, total_s, response.headers["X-Request-ID"])

    async def until(self, secret: str, status: int) -> float:
        """Returns how long that took."""
        started_at = time.monotonic()
        async with asyncio.timeout(30):
            while (await self.ask(secret, 1)).status != status:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
        return time.monotonic() - started_at


async def rotate(fleet: Fleet) -> bool:
    secret, is_over, statuses = fleet.old, False, Counter[int]()

    async def user() -> None:
        while not is_over:
            reply = await fleet.ask(secret)
            statuses[reply.status] += 1

    users = asyncio.gather(*(user() for _ in range(SLOTS - 2)))
    await asyncio.sleep(3)
    lasting = asyncio.create_task(fleet.ask(fleet.old, 500))  # it outlives its secret
    fleet.set_secrets(fleet.old, fleet.new)
    added_s = await fleet.until(fleet.new, 200)
    secret = fleet.new
    await asyncio.sleep(2)
    fleet.set_secrets(fleet.new)
    removed_s = await fleet.until(fleet.old, 401)
    last = await lasting
    statuses[last.status] += 1
    is_over = True
    await users
    print(f"Rotation: the new secret worked after {added_s:.1f} s, the old one stopped after")
    print(f"{removed_s:.1f} s, and {statuses.total() - statuses[200]} of {statuses.total()} failed")
    return statuses.keys() == {200}


async def flood(fleet: Fleet, logs: Path) -> bool:
    """A slot's turnover is the time for which one of the flood's requests holds it."""
    unloaded_s = np.median([(await fleet.ask(fleet.new, 2)).first_token_s for _ in range(20)])
    full = await asyncio.gather(*(fleet.ask(fleet.flooder) for _ in range(SLOTS)))
    turnover_s = float(np.median([each.total_s - each.first_token_s for each in full]))
    rate = 10 * SLOTS / turnover_s

    async def send_flood() -> list[Reply]:
        arrivals, started_at = random.Random(0), time.monotonic()
        due_s, sent = 0.0, []
        while (due_s := due_s + arrivals.expovariate(rate)) < FLOOD_S:
            await asyncio.sleep(started_at + due_s - time.monotonic())
            sent.append(asyncio.create_task(fleet.ask(fleet.flooder)))
        return await asyncio.gather(*sent)

    flooding, quiet, pauses = asyncio.create_task(send_flood()), [], random.Random(1)
    ends_at = time.monotonic() + FLOOD_S
    await asyncio.sleep(3)
    while time.monotonic() < ends_at:
        quiet.append(await fleet.ask(fleet.new, 2))
        await asyncio.sleep(pauses.uniform(0, turnover_s / 2))
    flooded = await flooding

    bound_s = 2 * unloaded_s + turnover_s
    print(f"\nFlood: {rate:.0f} requests/s. A slot turns over in {turnover_s:.2f} s.")
    print(f"Unloaded, the first token takes {unloaded_s:.3f} s, so the bound is {bound_s:.2f} s.\n")
    print("| Key | Requests | 429s | First token, median | Longest |\n|---|---|---|---|---|")
    for name, replies in (("quiet", quiet), ("flood", flooded)):
        refused = sum(each.status == 429 for each in replies)
        median_s, most_s = np.nanpercentile([each.first_token_s for each in replies], [50, 100])
        print(f"| {name} | {len(replies)} | {refused} | {median_s:.2f} s | {most_s:.2f} s |")
    held_s = np.nanpercentile([each.total_s - each.first_token_s for each in flooded], [50, 100])
    print(f"\nUnder the flood, a turnover took {held_s[0]:.2f} s, and at most {held_s[1]:.2f} s.")
    lines = logged(logs, {each.id for each in quiet})
    for phase in ("dispatch_s", "queue_s", "prefill_s"):
        median_s, most_s = np.percentile([line[phase] for line in lines], [50, 100])
        print(f"The quiet key's {phase} in the log: median {median_s:.3f}, longest {most_s:.3f}")
    return all(each.status == 200 and each.first_token_s <= bound_s for each in quiet)


def logged(logs: Path, request_ids: set[str]) -> list[dict[str, Any]]:
    text = "".join(file.read_text() for file in logs.glob("serve/requests_*"))
    return [
        line for line in map(json.loads, text.splitlines()) if line["request_id"] in request_ids
    ]


async def main(folder: Path) -> bool:
    print(f"Emulated, on {this_machine()}")
    fleet = Fleet(folder)
    command = sys.executable, "-m", "spectre_ray.cli", "serve", str(fleet.config)
    launcher = await asyncio.create_subprocess_exec(*command, stdout=subprocess.PIPE)
    try:
        assert launcher.stdout
        said = (await launcher.stdout.readuntil(b"Metrics:")).decode()
        logs = Path(said.partition("Logs are in ")[2].splitlines()[0])
        await fleet.until(fleet.old, 200)
        return all([await rotate(fleet), await flood(fleet, logs)])
    finally:
        await fleet.http.close()
        if launcher.returncode is None:
            launcher.terminate()
        await launcher.communicate()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        has_held = asyncio.run(main(Path(scratch)))
    print("\nBoth held." if has_held else "\nMissed.")
    sys.exit(not has_held)
