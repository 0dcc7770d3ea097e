"""A real Kubernetes API server judges the manifests. docs/kubernetes.md says how to run this."""

import contextlib
import gzip
import json
import os
import secrets
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest
import yaml

from spectre_ray.deployments.serve_file import ServeFile

KUBERNETES = Path(__file__).parents[2] / "deploy" / "kubernetes"
CRD = os.environ.get("SPECTRE_RAYSERVICE_CRD")
MISSING = [p for p in ("etcd", "kube-apiserver", "kubectl", "openssl") if not shutil.which(p)]

pytestmark = [
    pytest.mark.extended,
    pytest.mark.skipif(bool(MISSING), reason=f"needs {', '.join(MISSING)} on PATH"),
    pytest.mark.skipif(not CRD, reason="SPECTRE_RAYSERVICE_CRD must name KubeRay's definition"),
]
overlays = pytest.mark.parametrize("overlay", ["cpu", "gpu", "emulated"])


class RefusedError(Exception):
    pass


class Kubectl:
    def __init__(self, folder, port, token):
        self._command = [
            "kubectl",
            f"--kubeconfig={os.devnull}",
            f"--cache-dir={folder / 'cache'}",
            f"--server=https://127.0.0.1:{port}",
            f"--certificate-authority={folder / 'apiserver.crt'}",
            f"--token={token}",
            "--namespace=spectre",
        ]

    def __call__(self, *arguments, text=None):
        done = subprocess.run(
            [*self._command, *map(str, arguments)], input=text, capture_output=True, text=True
        )
        if done.returncode:
            raise RefusedError(done.stderr)
        return done.stdout

    def apply(self, *arguments, text=None):
        return self("apply", "--validate=strict", "--warnings-as-errors", *arguments, text=text)

    def try_pod(self, template):
        pod = {"apiVersion": "v1", "kind": "Pod"} | template
        pod["metadata"] = template["metadata"] | {"name": "trial"}
        return self.apply("--dry-run=server", "-f", "-", text=json.dumps(pod))


def free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


@contextlib.contextmanager
def running(folder, program, flags):
    with (folder / f"{program}.log").open("w") as log:
        command = [program, *(f"--{name}={value}" for name, value in flags.items())]
        process = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    folder, token = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex(16)
    store, peer, port = free_ports(3)
    key = folder / "accounts.key"
    subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    etcd = {
        "data-dir": folder / "etcd",
        "listen-client-urls": f"http://127.0.0.1:{store}",
        "advertise-client-urls": f"http://127.0.0.1:{store}",
        "listen-peer-urls": f"http://127.0.0.1:{peer}",
    }
    apiserver = {
        "etcd-servers": f"http://127.0.0.1:{store}",
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",  # which would refuse a loopback address
        "secure-port": port,
        "cert-dir": folder,
        "token-auth-file": folder / "tokens.csv",
        "authorization-mode": "RBAC",
        "service-account-issuer": "https://127.0.0.1",
        "service-account-key-file": key,
        "service-account-signing-key-file": key,
        "service-cluster-ip-range": "10.0.0.0/24",
        "disable-admission-plugins": "ServiceAccount",  # no controller is there to create one
    }
    kubectl = Kubectl(folder, port, token)
    with running(folder, "etcd", etcd), running(folder, "kube-apiserver", apiserver) as server:

        def until_accepted(*arguments):
            deadline = time.monotonic() + 120
            while server.poll() is None and time.monotonic() < deadline:
                with contextlib.suppress(RefusedError):
                    return kubectl(*arguments)
                time.sleep(0.5)
            pytest.fail(f"kubectl {' '.join(arguments)} is still refused; see the logs in {folder}")

        until_accepted("get", "--raw=/readyz")
        definition = Path(CRD).read_bytes()
        definition = gzip.decompress(definition) if CRD.endswith(".gz") else definition
        kubectl("create", "-f", "-", text=definition.decode())
        until_accepted("get", "rayservices")
        kubectl.apply("-f", KUBERNETES / "base" / "namespace.yaml")
        yield kubectl


def stored(kubectl, folder):
    """As the server would store them. A dry run, so that each overlay meets an empty namespace."""
    return json.loads(kubectl.apply("--dry-run=server", "--output=json", "-k", folder))["items"]


def spec_of(kind, objects):
    (spec,) = [each["spec"] for each in objects if each["kind"] == kind]
    return spec


def stored_service(kubectl, overlay):
    return spec_of("RayService", stored(kubectl, KUBERNETES / "overlays" / overlay))


def pod_templates(service):
    cluster = service["rayClusterConfig"]
    return [group["template"] for group in [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]]


@overlays
def test_an_overlay_is_accepted_with_its_own_serve_config(kubectl, overlay, tmp_path):
    embedded = tmp_path / "serve.yaml"
    embedded.write_text(stored_service(kubectl, overlay)["serveConfigV2"])
    own = ServeFile.read(KUBERNETES / "overlays" / overlay / "serve.yaml")
    assert ServeFile.read(embedded).fleets == own.fleets


@overlays
def test_its_templates_make_valid_pods_of_one_image(kubectl, overlay):
    """A RayService's definition checks only their fields' names and types."""
    templates = pod_templates(stored_service(kubectl, overlay))
    for template in templates:
        kubectl.try_pod(template)
    (image,) = {template["spec"]["containers"][0]["image"] for template in templates}
    assert image.endswith("-cuda" if overlay == "gpu" else "-cpu")


def test_the_production_overlay_asks_for_gpus_only_where_models_run(kubectl):
    groups = stored_service(kubectl, "gpu")["rayClusterConfig"]["workerGroupSpecs"]
    has_gpu = {group["groupName"]: "nvidia.com/gpu" in json.dumps(group) for group in groups}
    assert has_gpu == {"head-models": True, "tail-models": True, "gateways": False}


def test_the_cpu_overlay_can_add_gateways_and_fault_tolerance(kubectl, tmp_path):
    shutil.copytree(KUBERNETES, tmp_path, dirs_exist_ok=True)
    file = tmp_path / "overlays" / "cpu" / "kustomization.yaml"
    kustomization = yaml.safe_load(file.read_text())
    kustomization["components"] += ["../../gateways", "../../fault-tolerance"]
    file.write_text(yaml.safe_dump(kustomization))

    objects = stored(kubectl, file.parent)
    service = spec_of("RayService", objects)
    assert service["excludeHeadPodFromServeSvc"]
    host, _ = service["rayClusterConfig"]["gcsFaultToleranceOptions"]["redisAddress"].split(":")
    names = [(each["kind"], each["metadata"]["name"]) for each in objects]
    assert {
        ("Service", host),
        ("NetworkPolicy", "spectre-redis"),
        ("NetworkPolicy", "spectre-gateways"),
        ("PodDisruptionBudget", "spectre-gateways"),
    } <= set(names)

    redis = spec_of("StatefulSet", objects)
    redis["template"]["spec"]["volumes"] = [  # as its controller adds them
        {"name": claim["metadata"]["name"], "persistentVolumeClaim": {"claimName": "trial"}}
        for claim in redis["volumeClaimTemplates"]
    ]
    for template in [redis["template"], *pod_templates(service)]:
        kubectl.try_pod(template)


def test_the_namespace_refuses_a_pod_that_runs_as_root(kubectl):
    template = pod_templates(stored_service(kubectl, "cpu"))[0]
    template["spec"]["securityContext"]["runAsUser"] = 0
    with pytest.raises(RefusedError, match="violates PodSecurity"):
        kubectl.try_pod(template)


@overlays
@pytest.mark.parametrize("field", ["enableInTreeAutoscaling", "readinessGates", "endPort"])
def test_a_misspelt_field_is_refused(kubectl, overlay, field):
    manifests = kubectl("kustomize", KUBERNETES / "overlays" / overlay)
    misspelt = manifests.replace(f"{field}:", f"{field[:-1]}:")
    with pytest.raises(RefusedError, match=f'unknown field ".*{field[:-1]}"'):
        kubectl.apply("--dry-run=server", "-f", "-", text=misspelt)


@pytest.mark.parametrize("name", ["experiment", "study"])
def test_a_job_is_accepted_and_makes_a_valid_pod(kubectl, name):
    kubectl.apply("-k", KUBERNETES / name)
    job = json.loads(kubectl("get", f"job/spectre-{name}", "--output=json"))
    kubectl.try_pod(job["spec"]["template"])


def test_the_emulated_overlay_stores_what_the_study_needs(kubectl):
    objects = stored(kubectl, KUBERNETES / "overlays" / "emulated")
    named = {each["metadata"]["name"]: each for each in objects if each["kind"] != "Namespace"}
    service = named["spectre"]["spec"]
    assert named["serve-config"]["data"]["serve.yaml"] == service["serveConfigV2"]
    assert service["rayClusterConfig"]["authOptions"]["secretName"]
    assert named["spectre-study"]["kind"] == "NetworkPolicy"


def test_the_monitoring_lands_in_the_fleets_namespace(kubectl):
    """Only that: this server does not have the Prometheus Operator's definitions."""
    objects = yaml.safe_load_all(kubectl("kustomize", KUBERNETES / "monitoring"))
    namespaces = {each["kind"]: each["metadata"]["namespace"] for each in objects}
    assert namespaces == {"PodMonitor": "spectre", "PrometheusRule": "spectre"}
