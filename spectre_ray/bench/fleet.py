"""Reads a model's replicas from /fleet/status once their counters have come to rest."""

import asyncio
from dataclasses import dataclass

import msgspec

from spectre_ray.bench.client import Server
from spectre_ray.bench.equation import Replica
from spectre_ray.bench.errors import BenchError

STALE_S = 1.0
MAX_READS = 10


@dataclass(frozen=True)
class Reading:
    replicas: list[Replica]
    settled: bool


class _Status(msgspec.Struct):
    replicas: list[Replica]


async def read_fleet(server: Server, model: str) -> Reading | None:
    """Return None when the server has no such status, as other servers do not."""
    replicas = await _replicas(server, model)
    for _ in range(MAX_READS - 1):
        if not replicas:
            break
        await asyncio.sleep(STALE_S)
        previous, replicas = replicas, await _replicas(server, model)
        if replicas == previous and not any(replica.running for replica in replicas):
            return Reading(replicas, settled=True)
    return Reading(replicas, settled=False) if replicas else None


async def _replicas(server: Server, model: str) -> list[Replica]:
    try:
        status = msgspec.json.decode(await server.get("/fleet/status"), type=_Status)
    except (BenchError, ValueError, msgspec.DecodeError):
        return []
    return sorted((r for r in status.replicas if r.model == model), key=lambda r: str(r.id))
