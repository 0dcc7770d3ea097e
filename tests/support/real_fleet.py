"""Drives a running fleet over HTTP, as its users would."""

import contextlib
import copy
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import yaml

HYBRID = {"policy": "hybrid"}  # which drafts whatever it costs


def emulated(name, source, pass_ms, **keys):
    """A model's config. Its pass takes about `pass_ms` at any size that a test reaches."""
    costs = {"pass_ms": {1: pass_ms, 2048: 2 * pass_ms}, "kv_tokens": 50_000, "acceptance": 0.9}
    model = {"name": name, "source": str(source), "device": "emulated", "emulate": costs}
    return model | {"stream_interval_s": 0.05} | keys


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def eventually(condition, timeout_s=90):
    """Returns the condition's first true value. Asking slows the fleet, so it asks ever less."""
    started = time.monotonic()
    while not (value := condition()):
        waited_s = time.monotonic() - started
        assert waited_s < timeout_s, "the condition never held"
        time.sleep(min(0.05 + waited_s / 5, 0.5))
    return value


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Fleet:
    def __init__(self, port, api_key=None):
        self.url = f"http://127.0.0.1:{port}"
        self._api_key = api_key
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self.http = httpx.Client(base_url=self.url, timeout=150, headers=headers)

    def status(self):
        response = self.http.get("/fleet/status")
        return response.json() if response.is_success else {"replicas": [], "pairings": []}

    def replicas(self, model):
        return [replica for replica in self.status()["replicas"] if replica["model"] == model]

    def replica(self, model):
        return eventually(lambda: self.replicas(model))[0]

    def pairings(self, target=None):
        pairings = self.status()["pairings"]
        return [each for each in pairings if target in (None, model_of(each["target"]))]

    def drafters(self, target):
        return {model_of(pairing["drafter"]) for pairing in self.pairings(target)}

    def is_idle(self):
        replicas = self.status()["replicas"]
        counts = ("running", "waiting", "kv_blocks_used", "draft_sessions")
        return replicas and not any(replica[count] for replica in replicas for count in counts)

    def change(self, action, **body):
        return self.http.post(f"/fleet/{action}", json=body).raise_for_status().json()

    def spectre(self, *arguments):
        """Runs a command against this fleet, and returns what it printed."""
        keys = {"SPECTRE_ADMIN_KEY": self._api_key or ""}
        command = [Path(sys.executable).with_name("spectre"), *arguments, "--url", self.url]
        done = subprocess.run(
            command, capture_output=True, text=True, env=os.environ | keys, check=False
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def complete(self, model, **fields):
        response = self.http.post("/v1/completions", json=_body(model, fields))
        assert response.is_success, response.text
        return response.json()

    def text(self, model, **fields):
        return self.complete(model, **fields)["choices"][0]["text"]

    def events(self, model, **fields):
        fields = {"stream": True, "stream_options": {"include_usage": True}} | fields
        with self.http.stream("POST", "/v1/completions", json=_body(model, fields)) as response:
            for line in response.raise_for_status().iter_lines():
                if line.startswith("data: {"):
                    yield json.loads(line.removeprefix("data: "))

    def interrupted(self, model, fault, **fields):
        """Streams an answer, calling `fault` early in it. Returns the text and the last event."""
        text, struck_at = "", None
        for event in self.events(model, **fields):
            text += "".join(choice["text"] for choice in event.get("choices", []))
            if struck_at is None and len(text) > 40:
                struck_at = len(text)
                fault()
        assert "error" in event or struck_at < len(text) / 2, "the fault came too late to matter"
        return text, event

    @contextlib.contextmanager
    def load(self, model, concurrency, **fields):
        """Keeps `concurrency` requests in flight, and fails if any of them does."""
        stop = threading.Event()

        def user():
            while not stop.is_set():
                if fields.get("stream"):
                    *_, last = self.events(model, **fields)
                    assert "usage" in last, last
                else:
                    self.complete(model, **fields)

        with ThreadPoolExecutor(concurrency) as pool:
            users = [pool.submit(user) for _ in range(concurrency)]
            try:
                yield
            finally:
                stop.set()
        for finished in users:
            finished.result()


def model_of(replica_id):
    return replica_id.partition("#")[0]


def _body(model, fields):
    usual = {"prompt": "Once upon a time", "max_tokens": 64, "temperature": 0, "ignore_eos": True}
    return {"model": model} | usual | fields


class Served(Fleet):
    """`spectre serve`, or another launcher, in a process of its own."""

    def __init__(self, folder, args, command=("spectre", "serve"), env=None, api_key=None):
        port = free_port()
        super().__init__(port, api_key)
        application = {"name": "fleet", "import_path": "spectre_ray:build_fleet", "args": args}
        config = {
            "http_options": {"host": "127.0.0.1", "port": port},
            "applications": [application],
        }
        self._config, self._folder = config, folder
        (folder / "fleet.yaml").write_text(yaml.safe_dump(config))
        self._log = folder / "serve.log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [Path(sys.executable).with_name(command[0]), *command[1:], folder / "fleet.yaml"],
                stdout=log,
                stderr=log,
                env=env,
            )

    @property
    def output(self):
        return self._log.read_text()

    @property
    def models(self):
        return self._config["applications"][0]["args"]["models"]

    @property
    def logs(self):
        return Path(re.search(r"Logs are in (.*)", self.output)[1])

    @property
    def dashboard(self):
        return re.search(r"Ray dashboard: (\S+)", self.output)[1]

    def processes(self, title):
        family = psutil.Process(self.process.pid).children(recursive=True)
        return [each for each in family if is_alive(each.pid) and title in " ".join(each.cmdline())]

    def apply(self, models, *flags):
        """`spectre apply` of its first file, with these models. Returns the finished command."""
        config = copy.deepcopy(self._config)
        config["applications"][0]["args"]["models"] = models
        (path := self._folder / "changed.yaml").write_text(yaml.safe_dump(config))
        command = [Path(sys.executable).with_name("spectre"), "apply", path, *flags]
        command += ["--address", self.dashboard]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    def wait_until_healthy(self):
        def healthy():
            assert self.process.poll() is None, self.output
            with contextlib.suppress(httpx.TransportError):
                return self.http.get("/health").status_code == 200

        eventually(healthy, 240)

    def wait_until_listening(self):
        """For `spectre serve`, which then has printed all its addresses."""
        eventually(lambda: "Metrics:" in self.output or self.process.poll() is not None, 240)
        assert self.process.poll() is None, self.output

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        stop_family(self.process)


def stop_family(parent):
    if parent.poll() is None:
        family = psutil.Process(parent.pid).children(recursive=True)
        parent.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            parent.wait(60)
        parent.kill()
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
