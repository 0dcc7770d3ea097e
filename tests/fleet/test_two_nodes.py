"""Two emulated targets and two tails on two Ray nodes, under shifting load and every fault."""

import contextlib
import os
import signal
import time

import httpx
import psutil
import pytest
import ray
import torch
from ray import serve
from ray.cluster_utils import Cluster
from ray.serve.context import _get_global_client

from spectre_ray import build_fleet
from spectre_ray.engine.request import Sampling
from tests.support.checkpoints import FAMILIES, write_checkpoint
from tests.support.memory_fleet import make_engine, make_request, plain
from tests.support.real_fleet import (
    HYBRID,
    Fleet,
    emulated,
    eventually,
    free_port,
    is_alive,
    model_of,
)

pytestmark = pytest.mark.fleet

TARGETS, TAILS = ["head-a", "head-b"], ["near", "far"]
LONG = {"max_tokens": 1000, "temperature": 0.8, "seed": 11}
TARGET_MS, TAIL_MS = 5, 0.5
FAULTS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}


def model(name, source, pass_ms, node, **keys):
    return emulated(name, source, pass_ms, resources={node: 1}, **keys)


@pytest.fixture(scope="module")
def fleet(weightless):
    cluster, port = Cluster(), free_port()
    try:
        node = {"num_cpus": 1, "object_store_memory": 100 << 20}
        cluster.add_node(resources={"first": 100}, include_dashboard=False, **node)
        cluster.add_node(resources={"second": 100}, **node)
        ray.init(cluster.address, log_to_driver=False)
        serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": port})
        lends = {"session_idle_s": 5}
        models = [
            *(model(name, weightless, TARGET_MS, "first", speculation=HYBRID) for name in TARGETS),
            model("near", weightless, TAIL_MS, "first", drafting=lends | {"max_own_requests": 3}),
            model("far", weightless, TAIL_MS, "second", drafting=lends),
        ]
        args = {"models": models, "pairing_actors": False, "gateways": 2}
        serve.run(build_fleet(args), name="fleet")
        yield Fleet(port)
    finally:
        serve.shutdown()
        ray.shutdown()
        cluster.shutdown()


@pytest.fixture(autouse=True)
def _at_rest(fleet):
    def rested():
        status = fleet.status()
        targets = sorted(model_of(pairing["target"]) for pairing in status["pairings"])
        quiet = all(replica["load"]["requests"] < 0.05 for replica in status["replicas"])
        return len(status["replicas"]) == 4 and targets == TARGETS and quiet and fleet.is_idle()

    eventually(rested)


@pytest.fixture(scope="module")
def plain_text(fleet):
    return fleet.text("head-a", speculation=False, **LONG)


def actor(name):
    (found,) = [a for a in ray.util.list_named_actors(all_namespaces=True) if name in a["name"]]
    return ray.get_actor(**found)


def pid_of(name):
    return ray.get(actor(name).__ray_call__.remote(lambda _: os.getpid()))


def target_of(fleet, drafter):
    return next(
        model_of(p["target"]) for p in fleet.pairings() if model_of(p["drafter"]) == drafter
    )


def drafts_again(fleet, target):
    return eventually(lambda: fleet.complete(target, max_tokens=100)["speculation"]["accepted"])


@contextlib.contextmanager
def only_drafter(fleet, drafter):
    (other,) = [fleet.replica(tail)["id"] for tail in TAILS if tail != drafter]
    fleet.change("cordon", replica=other)
    try:
        yield
    finally:
        fleet.change("uncordon", replica=other)


def test_drafts_cross_nodes_over_tcp_and_stay_on_ipc_within_one(fleet, plain_text):
    transports = {model_of(each["drafter"]): each["transport"] for each in fleet.pairings()}
    assert transports == {"near": "ipc", "far": "tcp"}
    for target in TARGETS:
        answer = fleet.complete(target, **LONG)
        assert answer["choices"][0]["text"] == plain_text
        assert answer["speculation"]["accepted"] > 0


def gateways():
    details = _get_global_client().get_serve_details()
    replicas = details["applications"]["fleet"]["deployments"]["gateway"]["replicas"]
    return [replica for replica in replicas if replica["state"] == "RUNNING"]


def test_gateways_keep_off_the_head():
    (second,) = [node["NodeID"] for node in ray.nodes() if "second" in node["Resources"]]
    assert [gateway["node_id"] for gateway in gateways()] == [second, second]


def test_killing_a_gateway_fails_only_the_requests_open_on_it(fleet, plain_text):
    def open_requests(gateway):
        replica = ray.get_actor(gateway["actor_name"], namespace="serve")
        return ray.get(replica.get_num_ongoing_requests.remote())

    def read(events):
        with contextlib.suppress(httpx.TransportError):
            return "".join(choice["text"] for event in events for choice in event["choices"])

    victim, streams = gateways()[0], [fleet.events("head-a", **LONG) for _ in range(8)]
    openings = [next(events)["choices"][0]["text"] for events in streams]
    on_victim = open_requests(victim)
    os.kill(victim["pid"], signal.SIGKILL)
    eventually(lambda: not is_alive(victim["pid"]))

    assert all(fleet.complete("head-b", max_tokens=4) for _ in range(8))
    texts = [
        opening + (read(events) or "") for opening, events in zip(openings, streams, strict=True)
    ]
    assert 0 < on_victim == 8 - texts.count(plain_text) < 8
    eventually(lambda: len({each["pid"] for each in gateways()} - {victim["pid"]}) == 2)


def test_pairing_actors_can_be_switched_off(fleet):
    assert len(fleet.pairings()) == 2
    assert not [a for a in ray.util.list_named_actors(all_namespaces=True) if "drafts" in a["name"]]


def test_draft_exchange_makes_no_ray_call_and_no_put(fleet):
    def spy(replica):
        replica.seen = seen = []

        def count(owner, name):
            real = getattr(owner, name)
            setattr(
                owner, name, lambda self, *a, **k: (seen.append(repr(self)), real(self, *a, **k))[1]
            )

        count(ray.actor.ActorHandle, "_actor_method_call")
        count(ray.remote_function.RemoteFunction, "_remote")
        count(ray._private.worker.Worker, "put_object")

    names = [target_of(fleet, "near"), "near"]
    replicas = [actor(f"model:{name}") for name in names]
    ray.get([replica.__ray_call__.remote(spy) for replica in replicas])
    started = time.monotonic()
    rounds = fleet.complete(names[0], **LONG)["speculation"]["rounds"]
    seen = ray.get([replica.__ray_call__.remote(lambda r: r.seen) for replica in replicas])
    reports_due = (time.monotonic() - started) / 0.5 + 2

    assert rounds > 100
    for calls in seen:
        others = [
            call for call in calls if "placement" not in call and "ServeController" not in call
        ]
        assert others == []
        assert 0 < sum("placement" in call for call in calls) <= 2 * reports_due  # and a probe each
    for name in names:
        libraries = psutil.Process(fleet.replica(name)["pid"]).memory_maps()
        assert not any("raylet" in library.path for library in libraries)


def test_drafters_follow_the_load_and_steady_load_moves_none(fleet):
    for busy, idle in (TARGETS, reversed(TARGETS)):
        with fleet.load(busy, 16, max_tokens=1000):  # enough rows for two drafters
            eventually(lambda: fleet.drafters(busy) == set(TAILS) and not fleet.drafters(idle))  # noqa: B023
            eventually(lambda: all(pairing["accepted_length"] for pairing in fleet.pairings()))
            steady_until = time.monotonic() + 4
            while time.monotonic() < steady_until:
                assert (fleet.drafters(busy), fleet.drafters(idle)) == (set(TAILS), set())
            assert "lent to a target with more need" in fleet.replica(idle)["unpaired_reason"]


def test_a_busy_tail_is_taken_back_only_above_its_own_limit_and_then_lent_again(fleet):
    with fleet.load("near", 6, max_tokens=1000), fleet.load("far", 6, max_tokens=1000):
        eventually(lambda: fleet.drafters(None) == {"far"})
        assert fleet.replica("near")["withheld_reason"] == "is busy with its own users"
        drafts_again(fleet, target_of(fleet, "far"))
    eventually(lambda: "near" in fleet.drafters(None))


@pytest.mark.parametrize(("drafter", "fault"), [("near", "kill"), ("far", "freeze")])
def test_losing_the_drafter_changes_no_text_and_drafting_resumes(fleet, plain_text, drafter, fault):
    target, victim = target_of(fleet, drafter), fleet.replica(drafter)
    with only_drafter(fleet, drafter):
        eventually(lambda: fleet.complete(target) and fleet.drafters(target) == {drafter})
        text, last = fleet.interrupted(
            target, lambda: os.kill(victim["pid"], FAULTS[fault]), **LONG
        )

        assert text == plain_text
        assert last["speculation"]["accepted"] > 0
        eventually(lambda: fleet.replica(drafter)["id"] != victim["id"])
        drafts_again(fleet, target)
    assert not is_alive(victim["pid"])


@pytest.mark.extended
def test_a_restarted_drafter_is_replaced_in_mid_request(fleet, plain_text):
    target = target_of(fleet, "near")
    text, _ = fleet.interrupted(target, lambda: ray.kill(actor("model:near")), **LONG)
    assert text == plain_text
    drafts_again(fleet, target)


def test_losing_the_router_disturbs_no_request_and_no_setting(fleet, plain_text):
    fleet.change("policy", model="head-b", policy="parallel")
    router, pairs = pid_of("placement"), {(p["target"], p["drafter"]) for p in fleet.pairings()}

    text, last = fleet.interrupted("head-a", lambda: os.kill(router, signal.SIGKILL), **LONG)

    assert text == plain_text
    assert last["speculation"]["accepted"] > LONG["max_tokens"] / 2
    assert fleet.http.get("/health").status_code == 200
    eventually(lambda: {(p["target"], p["drafter"]) for p in fleet.pairings()} == pairs)
    assert pid_of("placement") != router
    assert fleet.status()["overrides"]["policies"] == {"head-b": "parallel"}
    fleet.change("policy", model="head-b", policy=None)


@pytest.mark.parametrize(
    ("process", "fault"),
    [
        ("engine", "kill"),
        pytest.param("replica", "freeze", marks=pytest.mark.extended),
        pytest.param("engine", "freeze", marks=pytest.mark.extended),
        pytest.param("replica", "kill", marks=pytest.mark.extended),
    ],
)
def test_a_stream_outlives_its_target(fleet, plain_text, process, fault):
    victim = fleet.replica("head-a")
    pid = victim["pid"] if process == "engine" else pid_of("model:head-a")

    text, last = fleet.interrupted("head-a", lambda: os.kill(pid, FAULTS[fault]), **LONG)

    assert text == plain_text
    assert last["usage"]["completion_tokens"] == LONG["max_tokens"]
    eventually(lambda: fleet.is_idle() and not is_alive(victim["pid"]))
    assert fleet.replica("head-a")["id"] != victim["id"]


def test_a_model_joins_and_leaves_without_disturbing_the_rest(fleet, weightless, plain_text):
    def processes():
        return {name: fleet.replica(name)["pid"] for name in TARGETS + TAILS}

    def served():
        return [card["id"] for card in fleet.http.get("/v1/models").json()["data"]]

    before = processes()
    guest = model("guest", weightless, 2 * TARGET_MS, "second", replicas=2, speculation=HYBRID)
    with fleet.load("head-b", 1, stream=False, max_tokens=50):
        serve.run(
            build_fleet({"join": "fleet", "models": [guest]}), name="extra", route_prefix=None
        )
        eventually(lambda: "guest" in served())
        drafts_again(fleet, "guest")

        # Load spreads over both replicas, and a stream moves to the sibling of one that dies.
        with fleet.load("guest", 6, max_tokens=200):
            eventually(lambda: all(replica["running"] for replica in fleet.replicas("guest")))
        eventually(lambda: not any(replica["running"] for replica in fleet.replicas("guest")))

        def kill_the_busy_one():
            (busy,) = eventually(lambda: [r for r in fleet.replicas("guest") if r["running"]])
            os.kill(busy["pid"], signal.SIGKILL)

        slow = LONG | {"max_tokens": 600, "speculation": False}
        assert fleet.interrupted("guest", kill_the_busy_one, **slow)[0] == plain_text[:600]

        def leave():
            serve.delete("extra", _blocking=False)

        assert fleet.interrupted("head-a", leave, **LONG)[0] == plain_text
        eventually(lambda: "guest" not in served() and not fleet.replicas("guest"))
    assert processes() == before


def test_an_application_that_reuses_a_name_is_refused(fleet, weightless):
    namesake = build_fleet(
        {"join": "fleet", "models": [model("far", weightless, TAIL_MS, "first")]}
    )
    with pytest.raises(RuntimeError, match="namesake failed"):
        serve.run(namesake, name="namesake", route_prefix=None)
    cause = serve.status().applications["namesake"].deployments["model:far@fleet"].message
    assert "'namesake' has a model named 'far', and so has" in cause
    assert len(fleet.replicas("far")) == 1
    serve.delete("namesake")


@pytest.mark.parametrize("family", ["llama", pytest.param("qwen3_moe", marks=pytest.mark.extended)])
def test_two_ranks_give_one_ranks_text_and_outlive_the_loss_of_one(fleet, tmp_path, family):
    """With real weights, since an emulated model has no followers."""
    shape = FAMILIES[family] | {"hidden_size": 256, "intermediate_size": 2048}
    source = write_checkpoint(tmp_path / "split", dtype=torch.float32, **shape)
    request = make_request(max_tokens=400, sampling=Sampling(0.8, seed=11))
    fields = {"prompt": request.prompt, "max_tokens": 400, "temperature": 0.8, "seed": 11}
    usual = {"threads": 1, "resources": {"second": 1}, "drafting": {"int8": False}}
    models = [
        usual
        | {"name": "split", "source": str(source), "tensor_parallel": 2, "speculation": HYBRID},
        usual | {"name": "twin", "source": str(write_checkpoint(tmp_path / "twin", **shape))},
    ]
    serve.run(build_fleet({"join": "fleet", "models": models}), name="real", route_prefix=None)
    expected = plain(make_engine(source, max_model_len=512), request).text

    def accepted():
        answer = fleet.complete("split", **fields)
        assert answer["choices"][0]["text"] == expected
        return answer["speculation"]["accepted"]

    eventually(lambda: fleet.drafters("split") == {"twin"})
    eventually(accepted)

    victim = fleet.replica("split")
    first, second = (rank["pid"] for rank in victim["ranks"])
    text, _ = fleet.interrupted("split", lambda: os.kill(second, signal.SIGKILL), **fields)

    assert text == expected
    assert fleet.replica("split")["id"] != victim["id"]
    assert not is_alive(first)
    ranks = [rank["pid"] for rank in fleet.replica("split")["ranks"]]
    serve.delete("real")
    eventually(lambda: not any(map(is_alive, ranks)))
