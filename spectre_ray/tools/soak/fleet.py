"""The soak's own fleet: `spectre serve` in a child process, and all that it has ever started."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import yaml

from spectre_ray.config.footprint import GIB
from spectre_ray.config.schema import FleetConfig
from spectre_ray.config.survey import survey
from spectre_ray.engine.listener import listen
from spectre_ray.tools import ToolError
from spectre_ray.tools.client import Server, open_http
from spectre_ray.tools.status import FleetStatus, ReplicaStatus

TARGET, DRAFTER = "target", "drafter"
RUNNING_REQUESTS = QUEUED_REQUESTS = 4
_WINDOW_TOKENS = 256  # and no more KV for four requests, so that they preempt one another
_START_TIMEOUT_S, _STOP_TIMEOUT_S, _CALL_TIMEOUT_S = 1800, 120, 30


class ProcessUsage(NamedTuple):
    name: str
    memory_bytes: int
    descriptors: int  # sockets and files

    @classmethod
    def of(cls, process: psutil.Process) -> "ProcessUsage":
        """Ray's log monitor follows the logs of every worker that there has been, up to 200."""
        memory, files = process.memory_info(), process.open_files()
        logs = sum(Path(file.path).name.startswith("worker-") for file in files)
        name = " ".join(Path(word).name for word in process.cmdline()[:3]).strip()
        return cls(name, memory.rss - memory.shared, process.num_fds() - logs)


class SoakFleet:
    def __init__(self, target: str, drafter: str, folder: Path) -> None:
        with listen("127.0.0.1", 0) as free:
            port = free.getsockname()[1]
        application = {"name": "soak", "import_path": "spectre_ray:build_fleet"}
        config = {
            "http_options": {"host": "127.0.0.1", "port": port},
            "applications": [application | {"args": _args(target, drafter)}],
        }
        (path := folder / "soak.yaml").write_text(yaml.safe_dump(config))
        self.server = Server(
            open_http(keep_alive=False), f"http://127.0.0.1:{port}", _CALL_TIMEOUT_S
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
        await self.until(lambda status: bool(status.pairings), _START_TIMEOUT_S, "start")

    async def until(
        self, holds: Callable[[FleetStatus], bool], timeout_s: float, what: str
    ) -> FleetStatus:
        deadline, trouble = time.monotonic() + timeout_s, ""
        while time.monotonic() < deadline:
            if self._process.poll() is not None:
                raise ToolError(f"the fleet has exited: {self.log.read_text()[-300:].strip()}")
            try:
                status, trouble = await self.server.status(), ""
                self._note_family(status.replicas)
                if holds(status):
                    return status
            except ToolError as error:
                trouble = f" ({error})"
            await asyncio.sleep(1)
        raise ToolError(f"the fleet did not {what} within {timeout_s:g} s{trouble}")

    def own(self, pid: int | None) -> psutil.Process:
        """So that no signal can reach a process that is not this fleet's."""
        if pid is None or (process := psutil.Process(pid)) not in self._family:
            raise psutil.NoSuchProcess(pid or 0)
        return process

    def usage(self) -> dict[psutil.Process, ProcessUsage]:
        found = {}
        for process in self._family:
            with contextlib.suppress(psutil.Error):
                found[process] = ProcessUsage.of(process)
        return found

    async def stop(self) -> list[str]:
        """As Ctrl-C in a terminal does. Returns what was left behind, having removed it."""
        await self.server.http.aclose()
        self._note_family([])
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

    def _note_family(self, replicas: Sequence[ReplicaStatus]) -> None:
        with contextlib.suppress(psutil.Error):
            self._family.update(psutil.Process(self._process.pid).children(recursive=True))
        for replica in replicas:
            with contextlib.suppress(psutil.Error, IndexError):
                self._socket_folders.add(Path(self.own(replica.pid).cmdline()[3]))


def _args(target: str, drafter: str) -> dict[str, Any]:
    limits = {"max_running_requests": RUNNING_REQUESTS, "max_queued_requests": QUEUED_REQUESTS}
    usual = limits | {"device": "cpu", "threads": 1, "max_model_len": _WINDOW_TOKENS}
    models: list[dict[str, Any]] = [
        usual | {"name": TARGET, "source": target, "speculation": {"drafters": [DRAFTER]}},
        usual | {"name": DRAFTER, "source": drafter, "speculation": {"drafters": []}},
    ]
    footprints = survey(FleetConfig.parse({"models": models}))
    for model, footprint in zip(models, footprints, strict=True):
        model["kv_cache_gib"] = (_WINDOW_TOKENS + 1) * footprint.token_bytes / GIB
    return {"models": models}
