"""Builds Serve applications: a whole fleet as one, or its gateway and each model as their own."""

import os
from typing import Any

import ray
from ray import serve
from ray._private.state import available_resources_per_node
from ray.serve._private.constants import RAY_SERVE_ENABLE_DIRECT_INGRESS

from spectre_ray.config import machine
from spectre_ray.config.footprint import Footprint
from spectre_ray.config.schema import MOST_REPLICAS, FleetConfig, GatewayConfig, LoneModelConfig
from spectre_ray.config.survey import survey, survey_alone
from spectre_ray.deployments.claims import Member
from spectre_ray.deployments.directory import Card
from spectre_ray.deployments.gateway import Gateway, refuse_exposure_on_cluster
from spectre_ray.deployments.layout import live_options
from spectre_ray.deployments.names import GATEWAY, HEAD_NODE, PLACEMENT, deployment_name
from spectre_ray.deployments.placement import PlacementRouter
from spectre_ray.deployments.replica import Membership, ModelReplica

DRAIN_S = 300
"""How long a stopping replica may go on with the requests it has."""

_MAX_HTTP_REQUESTS = 8192
_SURGE_PERCENT = 25  # of its replicas, rounded up, start before an update stops any
_HUB_SETTINGS = ("HF_HOME", "HF_ENDPOINT", "HF_HUB_", "HF_XET_", "HF_ASSETS_CACHE")


class _NoIngress:
    def __init__(self, model: object) -> None:
        """The model is bound only so that Serve deploys it."""


def build_fleet(args: dict[str, Any]) -> serve.Application:
    """The application builder: `args` is a fleet config. See docs/configuration.md."""
    config = FleetConfig.parse(args)
    refuse_exposure_on_cluster(config)
    membership = Membership(config.join, bool(config.join), config.channel_ports)
    models = [_model(model, membership) for model in survey(config, _cluster_gpus())]
    names = [model.name for model in config.models]
    if config.join:
        return _deployment(Member, "member").bind(config.join, names, *models)
    return _gateway(config, names, models)


def build_gateway(args: dict[str, Any]) -> serve.Application:
    """A fleet whose models are each built by `build_model`."""
    config = GatewayConfig.parse(args)
    refuse_exposure_on_cluster(config)
    return _gateway(config, [], [])


def build_model(args: dict[str, Any]) -> serve.Application:
    lone = LoneModelConfig.parse(args)
    membership = Membership(lone.fleet, False, lone.channel_ports)
    model = _model(survey_alone(lone, _cluster_gpus()), membership)
    if not RAY_SERVE_ENABLE_DIRECT_INGRESS:
        return model
    # There an ingress opens a port, and may not have a request router. This one never starts.
    asleep = {"min_replicas": 0, "max_replicas": 1}
    return _deployment(_NoIngress, "no-ingress", autoscaling_config=asleep).bind(model)


def rank_resources(model: Footprint) -> dict[str, float]:
    """A bundle for one rank. It may not be empty, so it has a sliver of a CPU at least."""
    config = model.config
    bundle = {"CPU": max(config.num_cpus, 0.01), "GPU": model.gpu_share} | config.resources
    if config.accelerator_type:
        bundle[f"accelerator_type:{config.accelerator_type}"] = 0.001  # as Ray asks for an actor
    return {name: amount for name, amount in bundle.items() if amount}


def _cluster_gpus() -> int:
    if not ray.is_initialized():
        return machine.usable_gpus()
    gpus = int(ray.cluster_resources().get("GPU", 0)) if machine.torch_has_cuda() else 0
    return min(gpus, machine.capable_gpus()) if len(ray.nodes()) == 1 else gpus


def _gateway(
    config: GatewayConfig, names: list[str], models: list[serve.Application]
) -> serve.Application:
    placement = _deployment(PlacementRouter, PLACEMENT, max_ongoing_requests=4096)
    options: dict[str, Any] = {"num_replicas": config.gateways}
    if isinstance(scaling := config.gateways, int):
        most = scaling
    else:
        most, bounds = scaling.max, {"min_replicas": scaling.min, "max_replicas": scaling.max}
        aim = {"target_ongoing_requests": scaling.target_requests}
        options = {"autoscaling_config": bounds | aim}
    if most > 1:
        options["ray_actor_options"] = {"num_cpus": 0} | _off_the_head()
    gateway = _deployment(
        Gateway,
        GATEWAY,
        max_ongoing_requests=_MAX_HTTP_REQUESTS,
        max_queued_requests=_MAX_HTTP_REQUESTS,
        graceful_shutdown_timeout_s=DRAIN_S,
        health_check_timeout_s=30,  # replacing it cuts streams, so never for a mere stall
        max_surge_percent=_SURGE_PERCENT,
        **options,
    )
    return gateway.bind(config, names, placement.bind(names, config), *models)


def _off_the_head() -> dict[str, Any]:
    """Unless there is no other node. Serve spreads a deployment over those that it may use."""
    nodes = ray.nodes() if ray.is_initialized() else []
    heads = [n["NodeID"] for n in nodes if n["Alive"] and HEAD_NODE.keys() <= n["Resources"].keys()]
    if not heads:
        return {}
    elsewhere = {"ray.io/node-id": f"!{heads[0]}"}
    return {"label_selector": elsewhere, "fallback_strategy": [{"label_selector": {}}]}


def _model(model: Footprint, membership: Membership) -> serve.Application:
    config, joins = model.config, membership.fleet if membership.has_joined else None
    # Secrets stay out: a runtime environment shows in the dashboard. Workers inherit their node's.
    hub = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_HUB_SETTINGS) and "TOKEN" not in name
    }
    actor: dict[str, Any] = {
        "num_cpus": config.num_cpus,
        "num_gpus": model.gpu_share,
        "resources": config.resources,
        "runtime_env": {"env_vars": hub},
    }
    if config.accelerator_type:
        actor["accelerator_type"] = config.accelerator_type
    bundles = [rank_resources(model)] * config.replica_ranks
    group = {"placement_group_bundles": bundles, "placement_group_strategy": "PACK"}
    card = Card(model.profile(), model.capacity, model.gpu_share * config.tensor_parallel)
    return _deployment(
        ModelReplica,
        deployment_name(config.name, joins),
        ray_actor_options=actor,
        max_ongoing_requests=_MAX_HTTP_REQUESTS,  # the replica keeps its own queue, and its limit
        graceful_shutdown_timeout_s=DRAIN_S,
        max_constructor_retry_count=3 * MOST_REPLICAS,  # Serve also stops at three a replica
        max_surge_percent=_SURGE_PERCENT * _has_room_for_another(model),
        request_router_config={
            "request_router_class": "spectre_ray.deployments.routing.LendingAwareRouter",
            "request_router_kwargs": card.as_router_kwargs(),
            "request_routing_stats_period_s": 1.0,
        },
        **live_options(config, membership.fleet, model.has_gpu_pace),
        **(group if config.replica_ranks > 1 else {}),
    ).bind(model, membership)


def _has_room_for_another(model: Footprint) -> bool:
    """An update builds its model again. With no room, an old replica must stop for a new one."""
    if not ray.is_initialized():
        return False
    needs, ranks = (
        rank_resources(model) | {"CPU": model.config.num_cpus},
        model.config.replica_ranks,
    )
    fitting = (
        min(
            (free.get(name, 0) // amount for name, amount in needs.items() if amount), default=ranks
        )
        for free in available_resources_per_node().values()
    )
    if sum(fitting) < ranks:
        return False
    memory = ranks * model.memory_bytes(model.limits(machine.total_memory_bytes()).kv_blocks)
    return len(ray.nodes()) > 1 or memory <= machine.available_memory_bytes()


def _deployment(kind: type, name: str, **options: Any) -> serve.Deployment:
    defaults: dict[str, Any] = {
        # On the head, they keep no worker node awake, and outlive the loss of any.
        "ray_actor_options": {"num_cpus": 0, "resources": HEAD_NODE},
        "health_check_period_s": 1,
        "health_check_timeout_s": 3,
        "graceful_shutdown_wait_loop_s": 0.2,
        "max_constructor_retry_count": 3,
        "logging_config": {"enable_access_log": False},
    }
    return serve.deployment(kind).options(name=name, **defaults | options)
