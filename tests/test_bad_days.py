"""Endless inputs, full disks and a hub that says no: each ends at once, in one clear message."""

import json
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from spectre_ray.tools import ToolError
from spectre_ray.tools.files import OutputFiles

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits and devices")

PRELUDE = """
import resource, sys
from pathlib import Path

def attempt(work, *arguments, **options):
    try:
        work(*arguments, **options)
        print("no error")
    except Exception as error:
        print(f"{type(error).__name__}: {error}")

def limit(kind, value):
    resource.setrlimit(kind, (value, value))
"""
READERS = """
import asyncio, psutil
from spectre_ray.tools.advise.logs import read_logs
from spectre_ray.api.http import _JsonRequest
from spectre_ray.tools.bench.record import SWEEP_FORMATS
from spectre_ray.tools.files import read_saved
from spectre_ray.tools.prompts import load_dataset
from spectre_ray.tools.traffic.record import load_run
from spectre_ray.tools.traffic.trace import load_trace
from spectre_ray.channel.messages import PROTOCOL_VERSION, decode
from spectre_ray.config.yaml_file import read_yaml
from spectre_ray.tools.costs import read_profile

async def endless():
    return {"type": "http.request", "body": bytes(1 << 16), "more_body": True}

limit(resource.RLIMIT_AS, psutil.Process().memory_info().vms + (512 << 20))
sparse, returns, *bombs = map(Path, sys.argv[1:])
for read in (read_yaml, load_dataset, load_trace, read_profile):
    attempt(read, Path("/dev/zero"))
attempt(read_logs, [Path("/dev/zero")])
attempt(read_saved, sparse, SWEEP_FORMATS, "a sweep")
attempt(load_run, sparse)
attempt(asyncio.run, _JsonRequest({"type": "http"}, endless).read(asyncio.Lock()))
frame = b"\\x98\\xa4Open\\x01\\xdd\\xff\\xff\\xff\\xff"  # of 4 billion tokens
attempt(decode, bytes([PROTOCOL_VERSION]) + frame)
attempt(load_dataset, returns)
for bomb in bombs:
    attempt(read_yaml, bomb)
"""
DOWNLOADS = """
from spectre_ray.models.checkpoint import Checkpoint

for name in sys.argv[1:]:
    if name == "large":
        limit(resource.RLIMIT_FSIZE, 4096)
    attempt(Checkpoint.fetch, f"acme/{name}", weights=True)
"""
COMPILING = """
from spectre_ray.kernels.jit import compile_lock
from spectre_ray.kernels.noise import uniform

limit(resource.RLIMIT_FSIZE, 0)
attempt(compile_lock()(uniform.compile), "(uint64, int64)")
"""


def assert_prints(expected, code, *arguments, **environment):
    command = [sys.executable, "-c", PRELUDE + code, *map(str, arguments)]
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    run = subprocess.run(
        command, env=inherited | environment, capture_output=True, text=True, timeout=60
    )
    assert run.returncode == 0, run.stderr
    for line, (kind, cause) in zip(run.stdout.splitlines(), expected, strict=True):
        assert line.startswith(kind), line
        assert cause in line


def test_every_oversize_input_is_refused_within_a_memory_cap(tmp_path):
    def levels(first, each):
        lines = (f"a{n + 1}: &a{n + 1} " + each % ", ".join([f"*a{n}"] * 9) for n in range(30))
        return "\n".join([f"a0: &a0 {first}", *lines])

    texts = ["", "\r" * (1 << 20), levels("x", "[%s]"), levels("{x: 1}", "{<<: [%s]}"), "&a [*a]"]
    paths = [tmp_path / str(index) for index in range(len(texts))]
    for path, text in zip(paths, texts, strict=True):
        path.write_text(text)
    os.truncate(paths[0], 64 << 30)

    expected = [
        ("FileError", "over 1048576 bytes"),
        *[("ToolError", "limit of 64 MiB")] * 2,
        ("ToolError", "limit of 16 MiB"),
        ("ToolError", "limit of 256 MiB"),
        *[("ToolError", "limit of 1024 MiB")] * 2,
        ("ApiError", "413"),
        ("FrameError", "malformed"),
        ("ToolError", "has no prompts"),
        *[("ConfigError", "once its aliases are expanded")] * 3,
    ]
    assert_prints(expected, READERS, *paths)


class Hub(BaseHTTPRequestHandler):
    """Like the real one, it lists a gated model's files and refuses only their content."""

    def do_GET(self):
        commit, content = "c" * 40, bytes(1 << 16)
        status, headers = 200, {"X-Repo-Commit": commit, "ETag": '"e"'}
        if "/absent" in self.path:
            status, headers = 401, {"X-Error-Code": "RepoNotFound"}
        elif "/tree/" in self.path:
            file = {"type": "file", "path": "config.json", "size": len(content), "oid": "e"}
            content = json.dumps([file]).encode()
        elif self.path.startswith("/api/"):
            content = json.dumps({"id": "acme/model", "sha": commit, "siblings": []}).encode()
        elif "/gated/" in self.path:
            status, headers = 401, {"X-Error-Code": "GatedRepo"}
        content = content if status == 200 else b""
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(content))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")

    do_HEAD = do_GET


def hub_at(port, home):
    return {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(home), "no_proxy": "*"}


def test_a_gated_or_absent_model_and_a_full_disk_each_get_their_own_way_out(tmp_path):
    expected = [
        ("ModelError", "'acme/gated' is gated; accept its terms"),
        ("ModelError", "check the name"),
        ("ModelError", f"into {tmp_path}/hub (File too large); make room"),
    ]
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            environment = hub_at(hub.server_port, tmp_path)
            assert_prints(expected, DOWNLOADS, "gated", "absent", "large", **environment)
        finally:
            hub.shutdown()


def test_a_hub_that_cannot_be_reached_is_named(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        environment = hub_at(deaf.getsockname()[1], tmp_path)
        expected = [("ModelError", f"the hub at {environment['HF_ENDPOINT']} did not give it")]
        assert_prints(expected, DOWNLOADS, "tiny", **environment)


def test_a_kernel_cache_without_room_is_named(tmp_path):
    expected = [("KernelCacheError", f"cannot keep compiled kernels in {tmp_path}")]
    assert_prints(expected, COMPILING, NUMBA_CACHE_DIR=str(tmp_path))


def test_a_report_without_room_is_named():
    with pytest.raises(ToolError, match="cannot write /dev/full: No space left"):
        OutputFiles(force=False).write(Path("/dev/full"), b"report")
