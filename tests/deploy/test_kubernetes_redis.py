"""Runs the Redis pod's command and probe on loopback. docs/kubernetes.md says how to run this."""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest
import yaml
from ray._private.gcs_utils import cleanup_redis_storage

MANIFEST = Path(__file__).parents[2] / "deploy" / "kubernetes" / "fault-tolerance" / "redis.yaml"
_, STATEFUL_SET = yaml.safe_load_all(MANIFEST.read_text())
(CONTAINER,) = STATEFUL_SET["spec"]["template"]["spec"]["containers"]
(VARIABLE,) = [each["name"] for each in CONTAINER["env"]]
CLIENT, *PROBE = CONTAINER["readinessProbe"]["exec"]["command"]

pytestmark = [
    pytest.mark.extended,
    pytest.mark.skipif(not shutil.which(CLIENT), reason="needs Valkey on PATH"),
]


class Pod:
    def __init__(self, volume):
        self.password = secrets.token_hex(24)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        (mount,) = CONTAINER["volumeMounts"]
        here = {f"$({VARIABLE})": self.password, mount["mountPath"]: str(volume)}
        self._command = [here.get(each, each) for each in CONTAINER["command"] + CONTAINER["args"]]

    def ask(self, *arguments, password=None):
        return subprocess.run(
            [CLIENT, "-h", "127.0.0.1", "-p", str(self.port), *arguments],
            env=os.environ | {VARIABLE: password or self.password},
            capture_output=True,
            text=True,
            timeout=30,
        )

    @contextlib.contextmanager
    def running(self):
        """Ends as a lost pod does, with no time to save."""
        process = subprocess.Popen(
            [*self._command, "--bind", "127.0.0.1", "--port", str(self.port)]
        )
        try:
            deadline = time.monotonic() + 30
            while self.ask(*PROBE).returncode:
                assert process.poll() is None
                assert time.monotonic() < deadline, "the probe never passed"
                time.sleep(0.05)
            yield
        finally:
            process.kill()
            process.wait()


@pytest.fixture
def pod(tmp_path):
    return Pod(tmp_path)


def test_a_write_outlives_the_pod(pod):
    with pod.running():
        pod.ask("hset", "RAYone@NODE", "head", "alive")
    with pod.running():
        assert pod.ask("hget", "RAYone@NODE", "head").stdout == "alive\n"


def test_a_wrong_password_is_refused_and_fails_the_probe(pod):
    with pod.running():
        answer = pod.ask(*PROBE, password="wrong")
    assert answer.returncode
    assert "NOAUTH" in answer.stdout + answer.stderr


def test_rays_own_client_removes_one_clusters_state_as_kuberays_cleanup_does(pod):
    with pod.running():
        for cluster in ("old", "new"):
            pod.ask("hset", f"RAY{cluster}@NODE", "head", "alive")
        assert cleanup_redis_storage("127.0.0.1", pod.port, pod.password, False, "old")
        assert pod.ask("keys", "*").stdout == "RAYnew@NODE\n"
