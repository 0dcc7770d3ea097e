"""The official vLLM wheel as `vllm serve` on a CPU, with the plugin installed as a user would."""

import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.support.real_fleet import Fleet, eventually, free_port, stop_family

ROOT = Path(__file__).parents[2]
VLLM = Path(sys.prefix) / "vllm" / "bin" / "vllm"

needs_vllm = pytest.mark.skipif(not VLLM.exists(), reason="run `make setup-vllm`")

_QUIET_ON_A_CPU = {
    "VLLM_TARGET_DEVICE": "cpu",
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # one rank then needs no process of its own
}
_FLAGS = [
    *("--host", "127.0.0.1", "--dtype", "float32", "--enforce-eager", "--max-model-len", "512"),
    *("--worker-cls", "cpu_worker.CPUWorker", "--max-num-seqs", "8"),
    *("--compilation-config", '{"custom_ops": ["none"]}', "--gpu-memory-utilization", "0.1"),
    *("--kernel-config", '{"enable_jit_warmup": false}'),
]


def install_plugin(folder):
    """Returns the folder, which has its wheel's files and nothing else of ours."""
    command = [Path(sys.executable).with_name("uv"), "pip", "install", "--offline", "--no-cache"]
    command += ["--no-deps", "--no-build-isolation", "--python", VLLM.with_name("python")]
    subprocess.run([*command, "--target", folder, ROOT / "integrations" / "vllm"], check=True)
    return folder


class VllmServer(Fleet):
    """Its completions are asked for as a fleet's are."""

    def __init__(self, folder, model, name, *flags, plugin=None, key="", **options):
        port = free_port()
        super().__init__(port)
        command = [VLLM, "serve", model, "--served-model-name", name, "--port", str(port)]
        if plugin:
            method = {"method": "spectre", "speculator_options": options}
            command += ["--speculative-config", json.dumps(method)]
        paths = os.pathsep.join(map(str, filter(None, [ROOT / "tests" / "vllm_plugin", plugin])))
        env = os.environ | _QUIET_ON_A_CPU | {"PYTHONPATH": paths, "SPECTRE_API_KEY": key}
        self._log = folder / f"vllm-{port}.log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, *_FLAGS, *flags], stdout=log, stderr=log, env=env, cwd=folder
            )

    @property
    def output(self):
        return self._log.read_text()

    def wait_until_healthy(self):
        def healthy():
            assert self.process.poll() is None, self.output[-6000:]
            with contextlib.suppress(httpx.TransportError):
                return self.http.get("/health").is_success

        eventually(healthy, 360)

    def count(self, metric):
        values = re.findall(
            rf"(?m)^vllm:{metric}_total{{.*}} (\S+)", self.http.get("/metrics").text
        )
        assert values, metric
        return sum(map(float, values))

    def drafts(self):
        """The tokens accepted so far, and those verified."""
        return tuple(self.count(f"spec_decode_num_{each}_tokens") for each in ("accepted", "draft"))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        stop_family(self.process)
