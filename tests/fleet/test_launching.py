"""How a fleet starts and stops."""

import re
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from tests.support.real_fleet import Served, eventually, is_alive

pytestmark = pytest.mark.fleet


def test_a_replica_that_cannot_start_ends_the_command_with_the_cause(tmp_path, tiny):
    broken = shutil.copytree(tiny, tmp_path / "broken")
    weights = broken / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:5000])

    with Served(tmp_path, {"models": [{"name": "m", "source": str(broken)}]}) as fleet:
        assert fleet.process.wait(180) == 1
        assert "a replica cannot start: models[0] (m): cannot read" in fleet.output
        assert "Traceback" not in fleet.output


def test_stopping_lets_streams_finish_and_leaves_nothing_behind(tmp_path, steady):
    with Served(tmp_path, {"models": [{"name": "m", "source": steady["target"]}]}) as fleet:
        eventually(lambda: "Listening on" in fleet.output, 240)
        family = psutil.Process(fleet.process.pid).children(recursive=True)
        socket_folder = Path(psutil.Process(fleet.replica("m")["pid"]).cmdline()[3])
        assert socket_folder.is_dir()
        logs = Path(re.search(r"Logs are in (.*)", fleet.output)[1])
        assert {log.stat().st_mode & 0o077 for log in logs.glob("worker-*.err")} == {0}

        _, last = fleet.interrupted("m", fleet.process.terminate, max_tokens=4000)

        assert last["usage"]["completion_tokens"] == 4000
        assert fleet.process.wait(120) == 0
        eventually(lambda: not any(is_alive(process.pid) for process in family))
        assert not socket_folder.exists()


@pytest.mark.extended
def test_stock_serve_run_starts_the_same_file(tmp_path, tiny):
    args = {"models": [{"name": "m", "source": str(tiny)}]}
    with Served(tmp_path, args, command=("serve", "run", "--address", "local")) as fleet:
        fleet.wait_until_healthy()
        assert fleet.complete("m")["usage"]["completion_tokens"] == 64
        fleet.process.send_signal(signal.SIGINT)
