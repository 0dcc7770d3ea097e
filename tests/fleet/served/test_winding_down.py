"""Stops the shared fleet, so this file's name must sort last."""

from pathlib import Path

import psutil
import pytest

from tests.fleet.served import TARGET
from tests.support.real_fleet import eventually, is_alive

pytestmark = pytest.mark.fleet


def test_stopping_lets_streams_finish_and_leaves_nothing_behind(fleet):
    family = psutil.Process(fleet.process.pid).children(recursive=True)
    engines = [psutil.Process(replica["pid"]) for replica in fleet.status()["replicas"]]
    socket_folders = [Path(engine.cmdline()[3]) for engine in engines]
    assert {folder.is_dir() for folder in socket_folders} == {True}
    assert {log.stat().st_mode & 0o077 for log in fleet.logs.glob("worker-*.err")} == {0}

    stop = fleet.process.terminate
    _, last = fleet.interrupted(TARGET, stop, max_tokens=600, speculation=False)

    assert last["usage"]["completion_tokens"] == 600
    assert fleet.process.wait(120) == 0
    eventually(lambda: not any(is_alive(process.pid) for process in family))
    assert not any(folder.exists() for folder in socket_folders)
