"""Keeps a gateway's keys in step with its keys file. A bad file changes nothing."""

import asyncio
import logging
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from msgspec import msgpack
from ray.experimental import internal_kv
from ray.util import metrics

from spectre_ray.api.access import Caller, Keys
from spectre_ray.config.keys import read_named_keys
from spectre_ray.config.validation import ConfigError

logger = logging.getLogger(__name__)

PERIOD_S = 1.0
_NAMESPACE = b"spectre-ray-keys"


class KeyWatch:
    """The last good file's digests are kept in Ray's store, for a gateway that has no good one."""

    def __init__(self, keys: Keys, path: str, fleet: str) -> None:
        self._keys, self._path, self._entry = keys, path, f"{fleet}:{path}"
        self._stamp: object = None
        self._fault: ConfigError | None = None
        self._store = ThreadPoolExecutor(1, "keys")  # Ray's head may be away for minutes
        self._is_valid = metrics.Gauge(
            "spectre_keys_file_valid", "0 while a gateway refuses its keys file"
        )
        self._kept: Future[bytes | None] | None = None
        self.poll()
        if self._fault and self._kept and not self._take(self._kept.result()):
            raise self._fault

    async def run(self) -> None:
        while True:
            await asyncio.sleep(PERIOD_S)
            await asyncio.to_thread(self.poll)

    def poll(self) -> None:
        """Kubernetes swaps a link to a folder, and editors rename, so it asks about the path."""
        if (stamp := _stamp(self._path)) != self._stamp or self._fault or not stamp:
            self._stamp = stamp
            self._reload()
        if not self._fault:
            self._kept = None
        elif not self._kept or self._kept.done():  # other gateways may have the file
            if self._kept and not self._kept.exception():
                self._take(self._kept.result())
            get = internal_kv._internal_kv_get
            self._kept = self._store.submit(get, self._entry, namespace=_NAMESPACE)
        self._is_valid.set(int(self._fault is None))

    def _take(self, kept: bytes | None) -> bool:
        if kept:
            self._keys.named = msgpack.decode(kept, type=dict[bytes, Caller])
        return bool(kept)

    def _reload(self) -> None:
        try:
            named = read_named_keys(self._path, self._keys)
        except Exception as error:  # whose text might quote a secret, unless it is ours
            fault = ConfigError(f"keys_file: cannot read the file ({type(error).__name__})")
            fault = error if isinstance(error, ConfigError) else fault
            if str(fault) != str(self._fault):
                logger.error("The keys stay as they were. %s", fault)
            self._fault = fault
            return
        self._keys.named, self._fault = named, None
        names = {caller.tenant.name for caller in named.values()}
        logger.info("keys_file has %d key(s) with %d secret(s)", len(names), len(named))
        put, content = internal_kv._internal_kv_put, msgpack.encode(named)
        self._store.submit(put, self._entry, content, overwrite=True, namespace=_NAMESPACE)


def _stamp(path: str) -> object:
    try:
        status = Path(path).stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns
