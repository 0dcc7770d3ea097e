"""A head and two workers, started as their pods are, behind the network policies as firewalls.

Each is a network namespace with no route out. The test joins a fourth, which stands for KubeRay's.
"""

import contextlib
import ctypes
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import yaml

from tests.support.real_fleet import HYBRID, Fleet, emulated, eventually

MISSING = [program for program in ("ip", "nft", "unshare") if not shutil.which(program)]

pytestmark = [
    pytest.mark.fleet,
    pytest.mark.extended,
    pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to make network namespaces"),
    pytest.mark.skipif(bool(MISSING), reason=f"needs {', '.join(MISSING)} on PATH"),
]

BASE = Path(__file__).parents[2] / "deploy" / "kubernetes" / "base"
POLICIES = [
    each["spec"] for each in yaml.safe_load_all((BASE / "network-policies.yaml").read_text())
]
CLUSTER = yaml.safe_load((BASE / "rayservice.yaml").read_text())["spec"]["rayClusterConfig"]
HEAD, TARGET, DRAFTER, OPERATOR = (f"10.77.0.{number}" for number in (1, 2, 3, 4))
WORKERS = CLUSTER["workerGroupSpecs"]
GROUPS = {HEAD: CLUSTER["headGroupSpec"], TARGET: WORKERS[0], DRAFTER: WORKERS[1]}
LONG = {"max_tokens": 1000, "temperature": 0.8, "seed": 11}


def namespace(host):
    return f"spectre-{os.getpid()}-{host}"


def run(*command, text=None):
    done = subprocess.run(command, input=text, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def nft(host, script):
    return run("ip", "netns", "exec", namespace(host), "nft", "-f", "-", text=script)


def labels(host):
    kind = "head" if host == HEAD else "worker"
    return GROUPS[host]["template"]["metadata"]["labels"] | {"ray.io/node-type": kind}


def selected(peer):
    """The hosts that a policy, or a peer of one of its rules, stands for."""
    if selector := peer.get("namespaceSelector"):
        return [OPERATOR] * ("ray-system" in selector["matchLabels"].values())
    wanted = peer["podSelector"]["matchLabels"]
    return [host for host in GROUPS if wanted.items() <= labels(host).items()]


def firewall(host):
    rules = [rule for policy in POLICIES if host in selected(policy) for rule in policy["ingress"]]
    accepted = ""
    for rule in rules:
        sources = [source for peer in rule.get("from", []) for source in selected(peer)]
        ports = ", ".join(f"{p['port']}-{p.get('endPort', p['port'])}" for p in rule["ports"])
        for source in sources if "from" in rule else ["0.0.0.0/0"]:
            accepted += f"ip saddr {source} tcp dport {{ {ports} }} accept\n"
    return f"""table ip pod {{
        set refused {{ type inet_service; flags dynamic; }}
        chain partition {{ type filter hook input priority -1; }}
        chain policy_ports {{
            type filter hook input priority 0; policy drop;
            iif lo accept
            ct state established,related accept
            {accepted}
            ip saddr != {OPERATOR} tcp flags syn / syn,ack add @refused {{ tcp dport }}
        }}
    }}"""


@contextlib.contextmanager
def network():
    """The operator's namespace has the bridge, and this thread is in it meanwhile."""

    def ip(host, words):
        run("ip", "-netns", namespace(host), *words.split())

    def enter(file):
        assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0

    with contextlib.ExitStack() as stack:
        for host in (OPERATOR, *GROUPS):
            if subprocess.run(["ip", "netns", "add", namespace(host)]).returncode:
                pytest.skip("this root may not make network namespaces")
            stack.callback(run, "ip", "netns", "delete", namespace(host))
            if host == OPERATOR:
                ip(host, "link add name eth0 type bridge")
            else:
                ip(host, f"link add name eth0 type veth peer {host} netns {namespace(OPERATOR)}")
                ip(OPERATOR, f"link set dev {host} master eth0 up")
                nft(host, firewall(host))
            ip(host, f"address add {host}/24 dev eth0")
            ip(host, "link set dev eth0 up")
            ip(host, "link set dev lo up")
        stack.callback(enter, stack.enter_context(Path("/proc/thread-self/ns/net").open()))
        enter(stack.enter_context(Path("/run/netns", namespace(OPERATOR)).open()))
        yield


@contextlib.contextmanager
def ray_node(host, folder):
    group = GROUPS[host]
    flags = {"num-cpus": 1, "metrics-export-port": 8080, "dashboard-agent-listen-port": 52365}
    flags |= {"dashboard-host": "0.0.0.0"} if host == HEAD else {"address": f"{HEAD}:6379"}
    slots = {name: int(count) for name, count in group.get("resources", {}).items()}
    flags |= group["rayStartParams"] | {"node-ip-address": host, "resources": json.dumps(slots)}
    # In a PID namespace too, so that all of the node ends with its first process.
    command = ["ip", "netns", "exec", namespace(host), "unshare", "--pid", "--mount-proc"]
    command += ["--kill-child", Path(sys.executable).with_name("ray"), "start", "--block"]
    command += ["--head"] * (host == HEAD) + [f"--{name}={value}" for name, value in flags.items()]
    env = os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}  # or its address is loopback
    with (log := folder / f"{host}.log").open("w") as output:
        node = subprocess.Popen(command, env=env, stdout=output, stderr=output)
    try:
        eventually(lambda: "--block" in log.read_text() or node.poll() is not None)
        assert node.poll() is None, log.read_text()
        yield
    finally:
        node.kill()
        node.wait()


@pytest.fixture(scope="module")
def fleet(weightless, tmp_path_factory):
    folder, key = tmp_path_factory.mktemp("hosts"), secrets.token_hex(16)
    config = yaml.safe_load((BASE.parent / "overlays" / "emulated" / "serve.yaml").read_text())
    config["applications"][0]["args"]["models"] = [
        emulated("target", weightless, 5, resources={"head_slot": 1}, speculation=HYBRID),
        emulated("drafter", weightless, 0.5, resources={"tail_slot": 1}),
    ]
    (path := folder / "serve.yaml").write_text(yaml.safe_dump(config))
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        short = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        patch.setenv("RAY_TMPDIR", short)  # a socket's path has at most 107 bytes
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
        patch.setenv("SPECTRE_API_KEYS", secrets.token_hex(16))
        patch.setenv("SPECTRE_ADMIN_KEYS", key)
        stack.enter_context(network())
        for host in GROUPS:
            stack.enter_context(ray_node(host, folder))
        run(Path(sys.executable).with_name("spectre"), "apply", path, f"--address={HEAD}:8265")
        fleet = Fleet(8000, key)
        fleet.http.base_url = f"http://{HEAD}:8000"
        with contextlib.closing(fleet.http):
            eventually(lambda: drafts(fleet))
            yield fleet


def drafts(fleet):
    return fleet.pairings() and fleet.complete("target")["speculation"]["accepted"]


def test_drafts_cross_between_workers_and_no_port_that_the_fleet_needs_is_shut(fleet):
    assert [pairing["transport"] for pairing in fleet.pairings()] == ["tcp"]
    for host in GROUPS:
        assert "elements" not in nft(host, "list set ip pod refused")
    with pytest.raises(TimeoutError):  # Ray's store listens there, for the fleet alone
        socket.create_connection((HEAD, 6379), timeout=1)


def test_a_partition_between_workers_changes_no_text_and_drafting_resumes_after_it(fleet):
    def partition():
        nft(TARGET, f"add rule ip pod partition ip saddr {DRAFTER} drop")
        nft(DRAFTER, f"add rule ip pod partition ip saddr {TARGET} drop")

    def replicas():
        return {replica["id"] for replica in fleet.status()["replicas"]}

    plain, before = fleet.text("target", speculation=False, **LONG), replicas()

    text, last = fleet.interrupted("target", partition, **LONG)
    apart = fleet.complete("target", **LONG)

    assert text == apart["choices"][0]["text"] == plain
    assert last["speculation"]["accepted"] > apart["speculation"]["accepted"] == 0
    assert fleet.text("drafter")

    for host in (TARGET, DRAFTER):
        nft(host, "flush chain ip pod partition")

    eventually(lambda: drafts(fleet))
    assert fleet.text("target", **LONG) == plain
    assert replicas() == before
