"""Reads /fleet/status, and a model's counters once they have come to rest."""

import asyncio

import msgspec
from msgspec import Struct

from spectre_ray.tools.bench.client import Server
from spectre_ray.tools.bench.equation import Replica, Totals, totals_between
from spectre_ray.tools.bench.errors import BenchError

STALE_S = 1.0
MAX_READS = 10


class Overrides(Struct, frozen=True):
    paused: bool = False
    paused_models: list[str] = []
    policies: dict[str, str] = {}


class Status(Struct, frozen=True):
    replicas: list[Replica]
    overrides: Overrides = Overrides()


async def read_status(server: Server) -> Status:
    try:
        return msgspec.json.decode(await server.get("/fleet/status"), type=Status)
    except (ValueError, msgspec.DecodeError) as error:
        raise BenchError(f"{server.url}/fleet/status is not a spectre-ray fleet's") from error


class Counters:
    """The growth of a model's counters from one reading to the next."""

    def __init__(self, server: Server, model: str) -> None:
        self._server = server
        self._model = model
        self.replicas: list[Replica] = []  # as last seen
        self.trouble: str | None = None

    async def growth(self) -> Totals | None:
        """None for a server with no such status, and from the first trouble on."""
        if self.trouble:
            return None
        before, after = self.replicas, await self._settled()
        self.replicas = after or before
        totals = totals_between(before, after)
        if totals is None:
            self.trouble = self.trouble or "a replica left or restarted during the run"
        return totals if after and not self.trouble else None

    async def _settled(self) -> list[Replica]:
        replicas = await self._read()
        for _ in range(MAX_READS - 1):
            if not replicas:
                return []
            await asyncio.sleep(STALE_S)
            previous, replicas = replicas, await self._read()
            if replicas == previous and not any(replica.running for replica in replicas):
                return replicas
        self.trouble = "the model never went idle, so it has other users"
        return replicas

    async def _read(self) -> list[Replica]:
        try:
            replicas = (await read_status(self._server)).replicas
        except BenchError:
            return []
        return sorted((r for r in replicas if r.model == self._model), key=lambda r: str(r.id))
