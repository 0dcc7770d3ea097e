"""The soak's own fleet: `spectre serve` in a child process, and all that it has ever started."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import psutil
import yaml

from spectre_ray.config.footprint import GIB
from spectre_ray.config.schema import FleetConfig
from spectre_ray.config.survey import survey
from spectre_ray.engine.listener import listen
from spectre_ray.tools.soak.cases import DRAFTER, TARGET, WINDOW_TOKENS

RUNNING_REQUESTS = QUEUED_REQUESTS = 4
_KV_TOKENS = WINDOW_TOKENS  # for four requests, so that they preempt one another
_START_TIMEOUT_S, _STOP_TIMEOUT_S = 1800, 120

Status = dict[str, Any]


class SoakError(Exception):
    """The soak could not go on. The message says why."""


class Holding(NamedTuple):
    name: str
    memory_bytes: int
    descriptors: int  # sockets and files

    @classmethod
    def of(cls, process: psutil.Process) -> "Holding":
        """Ray's log monitor follows the logs of every worker that there has been, up to 200."""
        memory, files = process.memory_info(), process.open_files()
        logs = sum(Path(file.path).name.startswith("worker-") for file in files)
        name = " ".join(Path(word).name for word in process.cmdline()[:3]).strip()
        return cls(name, memory.rss - memory.shared, process.num_fds() - logs)


class Fleet:
    def __init__(self, target: str, drafter: str, folder: Path) -> None:
        with listen("127.0.0.1", 0) as free:
            port = free.getsockname()[1]
        application = {"name": "soak", "import_path": "spectre_ray:build_fleet"}
        config = {
            "http_options": {"host": "127.0.0.1", "port": port},
            "applications": [application | {"args": _args(target, drafter)}],
        }
        (path := folder / "soak.yaml").write_text(yaml.safe_dump(config))
        self.http = httpx.AsyncClient(
            base_url=f"http://127.0.0.1:{port}",
            timeout=None,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,
        )
        self.log = folder / "serve.log"
        with self.log.open("w") as log:
            command = [sys.executable, "-m", "spectre_ray.cli", "serve", str(path)]
            self._process = subprocess.Popen(
                command, stdout=log, stderr=log, start_new_session=True
            )
        self._family: set[psutil.Process] = set()
        self._socket_folders: set[Path] = set()

    async def start(self) -> None:
        await self.until(lambda status: bool(status["pairings"]), _START_TIMEOUT_S, "start")

    async def until(self, holds: Callable[[Status], bool], timeout_s: float, what: str) -> Status:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while self._process.poll() is None:
                    with contextlib.suppress(httpx.HTTPError):
                        response = await self.http.get("/fleet/status", timeout=30)
                        status: Status = response.raise_for_status().json()
                        self._note_family(status)
                        if holds(status):
                            return status
                    await asyncio.sleep(1)
                raise SoakError(f"the fleet has exited: {self.log.read_text()[-300:].strip()}")
        raise SoakError(f"the fleet did not {what} within {timeout_s:g} s")

    def own(self, pid: int) -> psutil.Process:
        """So that no signal can reach a process that is not this fleet's."""
        if (process := psutil.Process(pid)) not in self._family:
            raise psutil.NoSuchProcess(pid)
        return process

    def holdings(self) -> dict[psutil.Process, Holding]:
        found = {}
        for process in self._family:
            with contextlib.suppress(psutil.Error):
                found[process] = Holding.of(process)
        return found

    async def stop(self) -> list[str]:
        """As Ctrl-C in a terminal does. Returns what was left behind, having removed it."""
        await self.http.aclose()
        self._note_family({"replicas": []})
        faults = []
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                await asyncio.to_thread(self._process.wait, _STOP_TIMEOUT_S)
            if self._process.returncode != 0:
                faults.append(f"spectre serve ended with {self._process.returncode} after Ctrl-C")
        self._process.kill()
        _, alive = await asyncio.to_thread(psutil.wait_procs, list(self._family), 15)
        for process in alive:
            with contextlib.suppress(psutil.Error):
                if process.status() != psutil.STATUS_ZOMBIE:
                    faults.append(f"process {process.pid} ({process.name()}) was left running")
                    process.kill()
        return faults + [
            f"{each} was left behind" for each in self._socket_folders if each.exists()
        ]

    def _note_family(self, status: Status) -> None:
        with contextlib.suppress(psutil.Error):
            self._family.update(psutil.Process(self._process.pid).children(recursive=True))
        for replica in status["replicas"]:
            with contextlib.suppress(psutil.Error, IndexError):
                self._socket_folders.add(Path(self.own(replica["pid"]).cmdline()[3]))


def _args(target: str, drafter: str) -> dict[str, Any]:
    limits = {"max_running_requests": RUNNING_REQUESTS, "max_queued_requests": QUEUED_REQUESTS}
    usual = limits | {"device": "cpu", "threads": 1, "max_model_len": WINDOW_TOKENS}
    models: list[dict[str, Any]] = [
        usual | {"name": TARGET, "source": target, "speculation": {"drafters": [DRAFTER]}},
        usual | {"name": DRAFTER, "source": drafter, "speculation": {"drafters": []}},
    ]
    footprints = survey(FleetConfig.parse({"models": models}))
    for model, footprint in zip(models, footprints, strict=True):
        model["kv_cache_gib"] = (_KV_TOKENS + 1) * footprint.token_bytes / GIB
    return {"models": models}
