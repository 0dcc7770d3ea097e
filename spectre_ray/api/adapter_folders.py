"""Brings adapters to a replica's node, each when it is first asked for."""

import asyncio
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

from spectre_ray.api.errors import ApiError
from spectre_ray.api.job import AdapterSource
from spectre_ray.models.adapter import WEIGHTS, Adapter
from spectre_ray.models.checkpoint import Checkpoint

_DOWNLOADS_AT_ONCE = 4


class AdapterFolders:
    def __init__(self, base: Checkpoint, max_rank: int) -> None:
        self._base, self._max_rank = base, max_rank
        self._folders: dict[AdapterSource, asyncio.Future[tuple[str, int]]] = {}
        self._threads = ThreadPoolExecutor(_DOWNLOADS_AT_ONCE, "adapters")

    async def find(self, adapter: AdapterSource) -> tuple[str, int]:
        """Its folder, and when its weights were written, as first seen since it was listed.

        A failure is tried again by the next request.
        """
        if adapter not in self._folders:
            loop = asyncio.get_running_loop()
            self._folders[adapter] = loop.run_in_executor(self._threads, self._fetch, adapter)
        try:
            return await asyncio.shield(self._folders[adapter])
        except Exception as error:  # whatever its files make a library raise
            self._folders.pop(adapter, None)
            raise unloadable(adapter, str(error)) from None

    def keep_only(self, listed: Collection[AdapterSource]) -> None:
        self._folders = {key: each for key, each in self._folders.items() if key in listed}

    def _fetch(self, source: AdapterSource) -> tuple[str, int]:
        adapter = Adapter.fetch(source.source, source.revision, weights=True)
        adapter.updates(self._base.outline, self._max_rank)
        return str(adapter.folder), (adapter.folder / WEIGHTS).stat().st_mtime_ns


def unloadable(adapter: AdapterSource, cause: str) -> ApiError:
    message = f"the adapter {adapter.name} cannot be loaded: {cause}"
    return ApiError(503, message, "model", "adapter_unavailable")
