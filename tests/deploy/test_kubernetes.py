"""The manifests agree with the code, with the image and with one another."""

import json
import pkgutil
import re
import shlex
from functools import reduce
from operator import getitem
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import typer.main
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import _node_type_from_group_spec
from ray.scripts.scripts import start as ray_start

from spectre_ray.cli import app
from spectre_ray.deployments.fleet import DRAIN_S
from spectre_ray.deployments.proxy import middlewares
from spectre_ray.deployments.serve_file import ServeFile
from spectre_ray.vllm_plugin.options import KEY_VARIABLE, Options
from spectre_ray.worker.commands import CHANNEL_PORTS

ROOT = Path(__file__).parents[2]
KUBERNETES = ROOT / "deploy" / "kubernetes"
DOCKERFILE = (ROOT / "deploy" / "Dockerfile").read_text()


def load(name):
    return list(yaml.safe_load_all((KUBERNETES / name).read_text()))


SERVICE = load("base/rayservice.yaml")[0]
CLUSTER = SERVICE["spec"]["rayClusterConfig"]
HEAD, WORKERS = CLUSTER["headGroupSpec"], CLUSTER["workerGroupSpecs"]
JOB = load("experiment/job.yaml")[0]["spec"]
VLLM = load("vllm/deployment.yaml")[0]["spec"]


def patched(document, steps):
    """As kustomize applies a JSON patch of `add` and `replace`."""
    for step in steps:
        *parents, key = (int(each) if each.isdigit() else each for each in step["path"].split("/"))
        parent = reduce(getitem, parents[1:], document)
        if key == "-":
            parent.append(step["value"])
        else:
            parent[key] = step["value"]
    return document


STUDY = patched(*load("experiment/job.yaml"), *load("study/job.yaml"))["spec"]

WITH_GATEWAYS = {step["path"]: step["value"] for step in load("gateways/group.yaml")[0]}
GATEWAYS = WITH_GATEWAYS["/spec/rayClusterConfig/workerGroupSpecs/-"]
RAY_PODS = [HEAD, *WORKERS, GATEWAYS]

((GCS,),) = load("fault-tolerance/gcs.yaml")
REDIS_SERVICE, REDIS = (each["spec"] for each in load("fault-tolerance/redis.yaml"))
CLEANUP = {"template": HEAD["template"]}  # KubeRay's Job, for a deleted cluster's state

POLICIES = [
    *load("base/network-policies.yaml"),
    *load("gateways/network-policy.yaml"),
    *load("fault-tolerance/network-policy.yaml"),
]


def container(group):
    return group["template"]["spec"]["containers"][0]


def environment(group):
    return {each["name"]: each.get("value") for each in container(group)["env"]}


def port(group, name):
    return next(p["containerPort"] for p in container(group)["ports"] if p["name"] == name)


def labels(group):
    """Its pods', with those that KubeRay adds."""
    own = group["template"]["metadata"].get("labels", {})
    if group in (JOB, STUDY, REDIS, VLLM):
        return own
    kind = "head" if group is HEAD else "redis-cleanup" if group is CLEANUP else "worker"
    return own | {"ray.io/node-type": kind, "ray.io/group": group.get("groupName", "headgroup")}


def selects(selector, labels):
    return selector["matchLabels"].items() <= labels.items()


def admits(group, number, source, policies=POLICIES):
    """`source` is a group in the fleet's namespace, or another namespace's name."""

    def is_source(peer):
        if isinstance(source, str):
            selector = peer.get("namespaceSelector")
            return selector and selects(selector, {"kubernetes.io/metadata.name": source})
        return "podSelector" in peer and selects(peer["podSelector"], labels(source))

    policies = [p["spec"] for p in policies if selects(p["spec"]["podSelector"], labels(group))]
    return not policies or any(
        ("from" not in rule or any(map(is_source, rule["from"])))
        and any(p["port"] <= number <= p.get("endPort", p["port"]) for p in rule["ports"])
        for policy in policies
        for rule in policy["ingress"]
    )


@pytest.fixture(params=["cpu", "gpu", "emulated"])
def overlay(request):
    return request.param


@pytest.fixture
def components(overlay):
    (kustomization,) = load(f"overlays/{overlay}/kustomization.yaml")
    return {Path(each).name for each in kustomization["components"]}


@pytest.fixture
def serve_file(overlay):
    return ServeFile.read(KUBERNETES / "overlays" / overlay / "serve.yaml")


@pytest.fixture
def fleet(serve_file):
    return serve_file.fleets["fleet"]


@pytest.fixture
def node_types(overlay):
    """The overlay's worker groups, as Ray's autoscaler reads them."""
    patch = load(f"overlays/{overlay}/workers.yaml")[0]
    sizes = [step["value"] for step in patch if step["path"].endswith("/containers/0/resources")]
    pods = [{"template": {"spec": {"containers": [{"resources": size}]}}} for size in sizes]
    return [
        _node_type_from_group_spec(group | pod, is_head=False)
        for group, pod in zip(WORKERS, pods, strict=True)
    ]


def test_the_pods_that_can_host_a_gateway_take_requests_and_hold_the_keys(serve_file, fleet):
    http = serve_file.schema.http_options
    keys = {fleet.api_keys_env, fleet.admin_keys_env}
    for group in [HEAD, GATEWAYS]:
        assert (http.host, http.port) == ("0.0.0.0", port(group, "serve"))
        assert admits(group, http.port, "anywhere")
        assert keys <= environment(group).keys()
    assert not any(keys & environment(group).keys() for group in WORKERS)


def test_only_they_mount_the_named_keys_and_so_that_the_kubelet_updates_them():
    secret = {"secretName": "spectre-named-keys", "optional": True}
    volume = {"name": "named-keys", "secret": secret}
    mount = {"name": "named-keys", "mountPath": "/etc/spectre", "readOnly": True}
    holders = [group for group in RAY_PODS if volume in group["template"]["spec"]["volumes"]]
    assert holders == [HEAD, GATEWAYS]
    assert all(mount in container(group)["volumeMounts"] for group in holders)


def test_the_models_pods_stay_out_of_the_service():
    for group in WORKERS:
        assert group["template"]["spec"]["readinessGates"]
        assert not admits(group, port(HEAD, "serve"), "anywhere")


@pytest.mark.parametrize("overlay", ["gpu"])
def test_the_production_overlay_serves_without_the_ray_head(components, fleet):
    assert {"gateways", "fault-tolerance"} <= components
    assert fleet.gateways == GATEWAYS["minReplicas"] == 2
    assert WITH_GATEWAYS["/spec/excludeHeadPodFromServeSvc"] is True
    assert "readinessGates" not in GATEWAYS["template"]["spec"]


def test_gateways_and_their_proxies_run_on_the_pods_that_the_service_reaches(
    components, serve_file, fleet
):
    if "gateways" not in components:
        assert (fleet.gateways, serve_file.schema.proxy_location) == (1, "HeadOnly")
        return
    assert serve_file.schema.proxy_location == "EveryNode"
    (gateway,) = serve_file.schema.applications[0].deployments
    assert (gateway.name, gateway.max_replicas_per_node) == ("gateway", 1)
    kind = _node_type_from_group_spec(GATEWAYS, is_head=False)
    ((slot, amount),) = gateway.ray_actor_options.resources.items()
    assert amount <= kind["resources"][slot]
    assert gateway.ray_actor_options.num_cpus == kind["resources"]["CPU"] == 0
    assert not any(slot in group["resources"] for group in WORKERS)
    assert fleet.gateways < kind["max_workers"], "a pod that drains needs room for its replacement"


def test_adding_the_gateways_group_starts_a_new_cluster():
    """KubeRay would append a group in place, and a running Serve keeps its proxy_location."""
    assert any("/headGroupSpec/template/" in path for path in WITH_GATEWAYS)


def test_a_gateways_pod_has_the_settings_of_a_worker_and_the_keys_of_the_head():
    worker = WORKERS[0]
    assert worker["rayStartParams"].items() <= GATEWAYS["rayStartParams"].items()
    for own, theirs, differ in [
        (
            GATEWAYS["template"]["spec"],
            worker["template"]["spec"],
            {"containers", "readinessGates", "volumes"},
        ),
        (
            container(GATEWAYS),
            container(worker),
            {"env", "ports", "resources", "readinessProbe", "volumeMounts"},
        ),
    ]:
        assert {key for key in theirs if own.get(key) != theirs[key]} == differ
    keys = [each for each in container(HEAD)["env"] if "_KEY" in each["name"]]
    assert container(GATEWAYS)["env"] == keys + container(worker)["env"]


def test_a_drain_of_nodes_leaves_a_gateway():
    budget = load("gateways/disruption-budget.yaml")[0]["spec"]
    assert [group for group in RAY_PODS if selects(budget["selector"], labels(group))] == [GATEWAYS]
    assert 0 < budget["minAvailable"] < GATEWAYS["minReplicas"]


def test_every_proxy_cuts_off_a_client_that_has_stopped_reading():
    for group in RAY_PODS:
        path = environment(group)["RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH"]
        assert pkgutil.resolve_name(path) is middlewares


def test_each_cluster_keeps_its_own_state_in_redis_with_its_password():
    options = GCS["value"]
    assert GCS["path"] == "/spec/rayClusterConfig/gcsFaultToleranceOptions"
    assert options["redisAddress"] == f"{REDIS['serviceName']}:{port(REDIS, 'redis')}"
    assert REDIS_SERVICE["selector"] == labels(REDIS)
    assert [each["port"] for each in REDIS_SERVICE["ports"]] == [port(REDIS, "redis")]
    (password,) = container(REDIS)["env"]
    assert options["redisPassword"] == {"valueFrom": password["valueFrom"]}
    assert "externalStorageNamespace" not in options


def test_redis_asks_for_the_password_and_keeps_its_log_on_a_claimed_volume():
    arguments = container(REDIS)["args"]
    flags = dict(zip(arguments[::2], arguments[1::2], strict=True))
    (password,) = environment(REDIS)
    assert flags["--requirepass"] == f"$({password})"
    assert (flags["--appendonly"], flags["--maxmemory-policy"]) == ("yes", "noeviction")
    (claim,) = REDIS["volumeClaimTemplates"]
    mount = {"name": claim["metadata"]["name"], "mountPath": flags["--dir"]}
    assert mount in container(REDIS)["volumeMounts"]


def test_redis_hears_only_ray_heads_and_kuberays_cleanup():
    sources = [*RAY_PODS, CLEANUP, JOB, "ray-system", "monitoring"]
    assert [each for each in sources if admits(REDIS, port(REDIS, "redis"), each)] == [
        HEAD,
        CLEANUP,
    ]


def test_no_model_depends_on_what_the_cluster_has_when_the_fleet_is_built(fleet):
    for model in (each for each in fleet.models if not each.emulate):
        assert model.device != "auto"
        assert model.num_gpus if model.device == "cuda" else model.kv_cache_gib and model.threads


def test_each_replica_fits_one_group_which_has_room_for_every_model_at_its_most(fleet, node_types):
    slots_taken = [0] * len(node_types)
    for model in fleet.models:
        ((slot, amount),) = model.resources.items()
        (index,) = [i for i, kind in enumerate(node_types) if slot in kind["resources"]]
        pod = node_types[index]["resources"]
        replicas = pod[slot] / amount
        assert replicas >= 1
        assert replicas * model.num_cpus <= pod["CPU"]
        assert replicas * (model.num_gpus or 0) <= pod.get("GPU", 0)
        slots_taken[index] += model.replicas.max / replicas
    for pods, kind in zip(slots_taken, node_types, strict=True):
        assert 0 < pods < kind["max_workers"], "a pod that drains needs room for its replacement"


def test_no_probe_asks_about_a_model():
    ray = {"path": "/api/healthz", "port": 52365}
    proxy = {"path": "/-/healthz", "port": port(GATEWAYS, "serve")}
    for group in RAY_PODS:
        for probe in ("startupProbe", "livenessProbe"):
            assert container(group)[probe]["httpGet"] == ray
        assert container(group)["readinessProbe"]["httpGet"] == (
            proxy if group is GATEWAYS else ray
        )


def test_streams_have_time_to_drain_from_a_worker_and_from_an_old_cluster():
    assert SERVICE["spec"]["rayClusterDeletionDelaySeconds"] > DRAIN_S
    for group in [*WORKERS, GATEWAYS]:
        drain_s = float(environment(group)["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
        assert DRAIN_S < drain_s < group["template"]["spec"]["terminationGracePeriodSeconds"]


def test_drafts_and_tokens_pass_within_the_fleet_and_from_nowhere_else(fleet):
    for number in fleet.channel_ports:
        for listener in RAY_PODS:
            assert all(admits(listener, number, peer) for peer in RAY_PODS)
            assert not any(admits(listener, number, other) for other in (JOB, REDIS, "monitoring"))


def test_a_worker_opens_only_the_ports_that_the_overlay_uses(components, fleet):
    assert all(model.tensor_parallel == 1 for model in fleet.models)
    assert "spread-ranks" not in components
    for group in [*WORKERS, GATEWAYS]:
        ray = {n: int(v) for n, v in group["rayStartParams"].items() if n.endswith("-port")}
        used = {*ray.values(), *range(ray["min-worker-port"], ray["max-worker-port"])}
        used |= {*range(fleet.channel_ports[0], fleet.channel_ports[1] + 1)}
        used |= {each["containerPort"] for each in container(group)["ports"]}
        used.add(container(group)["livenessProbe"]["httpGet"]["port"])
        policies = [p["spec"] for p in POLICIES if selects(p["spec"]["podSelector"], labels(group))]
        for each in (p for policy in policies for rule in policy["ingress"] for p in rule["ports"]):
            assert used.issuperset(range(each["port"], each.get("endPort", each["port"]) + 1))


def test_ranks_that_are_spread_hear_only_their_own_group():
    heads, tails = WORKERS
    policies = POLICIES + load("spread-ranks/network-policy.yaml")
    sources = [heads, tails, HEAD, GATEWAYS, JOB, "monitoring"]
    assert [source for source in sources if admits(heads, 40000, source, policies)] == [heads]


def test_rays_own_ports_are_open_within_the_fleet_only():
    for group in RAY_PODS:
        ports = [int(v) for name, v in group["rayStartParams"].items() if name.endswith("-port")]
        for number in ports + [port(HEAD, "gcs-server")] * (group is HEAD):
            assert all(admits(group, number, peer) for peer in RAY_PODS)
            assert not admits(group, number, JOB)


def test_kuberay_and_every_pods_event_agent_reach_the_dashboard_and_nobody_else():
    dashboard = port(HEAD, "dashboard")
    assert all(admits(HEAD, dashboard, source) for source in [*RAY_PODS, "ray-system"])
    assert not any(admits(HEAD, dashboard, source) for source in [JOB, REDIS, "anywhere"])


def test_prometheus_reaches_every_ray_pod():
    monitor = load("monitoring/podmonitor.yaml")[0]["spec"]
    for group in RAY_PODS:
        assert selects(monitor["selector"], labels(group))
        assert admits(group, port(group, monitor["podMetricsEndpoints"][0]["port"]), "monitoring")


def test_ray_start_knows_every_parameter():
    for group in RAY_PODS:
        flags = [f"--{name}={value}" for name, value in group["rayStartParams"].items()]
        ray_start.make_context("start", flags)


def parameters(job):
    _, name, *arguments = container(job)["command"] + container(job)["args"]
    return typer.main.get_command(app).commands[name].make_context(name, arguments).params


@pytest.mark.parametrize("job", [JOB, STUDY], ids=["experiment", "study"])
def test_a_job_is_a_command_that_spectre_takes_with_a_key_that_the_fleet_takes(job):
    given = parameters(job)
    assert given["url"] == f"http://{SERVICE['metadata']['name']}-serve-svc:{port(HEAD, 'serve')}"
    (key,) = [each for each in container(job)["env"] if each["name"] == given["api_key_env"]]
    for group in [HEAD, GATEWAYS]:
        assert key in container(group)["env"]
        assert f"$({key['name']})" in environment(group)["SPECTRE_API_KEYS"].split(",")


def test_the_study_reaches_the_dashboard_with_rays_token_and_no_other_port_of_rays():
    policies = POLICIES + load("overlays/emulated/network-policy.yaml")
    dashboard, study = port(HEAD, "dashboard"), container(STUDY)
    assert f"--address=http://{SERVICE['metadata']['name']}-head-svc:{dashboard}" in study["args"]
    assert [job for job in (JOB, STUDY) if admits(HEAD, dashboard, job, policies)] == [STUDY]
    for number in (port(HEAD, "gcs-server"), 6380, 10002, 27600):
        assert not any(admits(group, number, STUDY, policies) for group in RAY_PODS)

    service = patched(*load("base/rayservice.yaml"), *load("overlays/emulated/token.yaml"))
    auth = service["spec"]["rayClusterConfig"]["authOptions"]
    secret = {"secretKeyRef": {"name": auth["secretName"], "key": "auth_token"}}  # KubeRay's key
    assert {"name": "RAY_AUTH_TOKEN", "valueFrom": secret} in study["env"]
    assert environment(STUDY)["RAY_AUTH_MODE"] == auth["mode"]


@pytest.mark.parametrize("overlay", ["emulated"])
def test_the_study_mounts_the_very_file_that_the_fleet_runs_and_needs_no_gpu(fleet, node_types):
    (files,) = load("overlays/emulated/kustomization.yaml")[0]["configMapGenerator"]
    path = Path(container(STUDY)["args"][0])
    (mount,) = [m for m in container(STUDY)["volumeMounts"] if m["mountPath"] == str(path.parent)]
    volume = {"name": mount["name"], "configMap": {"name": files["name"]}}
    assert volume in STUDY["template"]["spec"]["volumes"]
    (study,) = load(f"overlays/emulated/{path.name}")
    assert files["files"] == [study["fleet"], path.name] == ["serve.yaml", "study.yaml"]
    assert study["traffic"]["models"] == [model.name for model in fleet.models if model.emulate]
    assert not any(kind["resources"].get("GPU") for kind in node_types)


def test_kuberay_is_told_the_ray_version_that_the_image_installs():
    assert f"ray=={CLUSTER['rayVersion']}" in (ROOT / "constraints.txt").read_text().split()


def test_pods_run_as_the_images_user_and_can_write_where_it_caches():
    (user,) = re.findall(r"^USER (.+)$", DOCKERFILE, re.MULTILINE)
    caches = re.findall(r"\w+(?:_HOME|DIR)=(/\S+)", DOCKERFILE)
    assert "/cache/kernels" in caches
    for group in [*RAY_PODS, STUDY]:
        security = group["template"]["spec"]["securityContext"]
        assert user == f"{security['runAsUser']}:{security['runAsGroup']}" != "0:0"
        mounts = [mount["mountPath"] for mount in container(group)["volumeMounts"]]
        assert all(any(map(Path(cache).is_relative_to, mounts)) for cache in caches)


def test_the_build_context_is_exactly_what_the_image_copies():
    copies = re.findall(r"^COPY (.+)$", DOCKERFILE, re.MULTILINE)
    copied = {source for line in copies for source in shlex.split(line)[:-1]}
    copied.add("integrations")  # for the vLLM image, which mounts the context
    rules = (ROOT / ".dockerignore").read_text().splitlines()
    assert "*" in rules
    assert copied == {rule[1:] for rule in rules if rule.startswith("!")}
    assert all((ROOT / source).exists() for source in copied)


def test_a_vllm_server_reaches_the_drafters_and_the_api_and_nothing_of_rays():
    policies = [*POLICIES, *load("vllm/network-policy.yaml")]
    assert all(admits(group, each, VLLM, policies) for group in WORKERS for each in CHANNEL_PORTS)
    assert not any(admits(group, CHANNEL_PORTS[0], JOB, policies) for group in WORKERS)
    assert not any(admits(group, 10002, VLLM, policies) for group in RAY_PODS)
    options = Options.parse(json.loads(container(VLLM)["args"][-1])["speculator_options"])
    assert admits(HEAD, urlsplit(options.url).port, VLLM, policies)
    assert urlsplit(options.url).hostname == f"{SERVICE['metadata']['name']}-serve-svc"
    assert KEY_VARIABLE in environment(VLLM)
