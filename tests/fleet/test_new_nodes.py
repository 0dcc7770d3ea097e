"""Ray's own autoscaler, with fake nodes on this machine: a woken tail gets a node, and frees it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import ray
import yaml
from ray import serve

from spectre_ray import build_fleet
from tests.support.real_fleet import HYBRID, Fleet, emulated, eventually, free_port, stop_family

pytestmark = [pytest.mark.fleet, pytest.mark.extended]

STORE_BYTES = 100 << 20


def cluster_config(address):
    def node(most, **resources):
        return {"resources": resources, "node_config": {}, "min_workers": 0, "max_workers": most}

    provider = {"type": "fake_multinode", "gcs_address": address, "use_node_id_as_ip": True}
    provider |= {"disable_node_updaters": True, "disable_launch_config_check": True}
    commands = [
        "initialization",
        "setup",
        "head_setup",
        "worker_setup",
        "head_start_ray",
        "worker_start_ray",
    ]
    return {f"{name}_commands": [] for name in commands} | {
        "cluster_name": "fake",
        "provider": provider,
        "max_workers": 1,
        "idle_timeout_minutes": 0.2,
        "upscaling_speed": 1.0,
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": node(0, CPU=1),
            "tail": node(1, CPU=1, tail=1, object_store_memory=STORE_BYTES),
        },
        "auth": {},
        "docker": {},
        "file_mounts": {},
        "cluster_synced_files": [],
    }


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    port, config, log = free_port(), tmp_path / "cluster.yaml", tmp_path / "ray.log"
    config.write_text(yaml.safe_dump(cluster_config(f"127.0.0.1:{port}")))
    command = [Path(sys.executable).with_name("ray"), "start", "--head", "--block"]
    command += [f"--port={port}", f"--autoscaling-config={config}", "--num-cpus=1"]
    command += [f"--object-store-memory={STORE_BYTES}", "--include-dashboard=false"]
    env = {
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": "0",
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
    }
    with log.open("w") as output:
        head = subprocess.Popen(command, env=os.environ | env, stdout=output, stderr=output)
    try:
        eventually(lambda: "--block" in log.read_text() or head.poll() is not None)
        assert head.poll() is None, log.read_text()
        ray.init(f"127.0.0.1:{port}", log_to_driver=False)
        yield
    finally:
        ray.shutdown()
        stop_family(head)


def nodes():
    return [node["NodeID"] for node in ray.nodes() if node["Alive"]]


def test_a_node_joins_for_a_drafter_pairs_over_tcp_and_leaves_when_it_is_idle(cluster, weightless):
    head = emulated("head", weightless, 5, num_cpus=1, speculation=HYBRID)
    tail = emulated("tail", weightless, 0.5, resources={"tail": 1})
    tail |= {"replicas": {"min": 0, "max": 1, "down_delay_s": 5}}
    fleet = Fleet(port := free_port())
    serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": port})
    serve.run(build_fleet({"models": [head]}), name="fleet")
    serve.run(build_fleet({"join": "fleet", "models": [tail]}), name="tails", route_prefix=None)
    sampled = {"max_tokens": 300, "temperature": 0.8, "seed": 3}
    expected, (first,) = fleet.text("head", **sampled), nodes()

    with fleet.load("head", 1, max_tokens=300):
        (pairing,) = eventually(fleet.pairings, 180)
        assert pairing["transport"] == "tcp"
        assert sorted(nodes()) == sorted([first, fleet.replica("tail")["node"]])
        answer = fleet.complete("head", **sampled)
        assert answer["choices"][0]["text"] == expected
        assert answer["speculation"]["accepted"] > 0

    eventually(lambda: nodes() == [first], 180)
    assert fleet.text("head", **sampled) == expected
    assert fleet.complete("tail")["usage"]["completion_tokens"] == 64  # which needs a node again
    serve.shutdown()
