"""Builds the Serve application that a fleet config describes."""

import os
from typing import Any

import ray
from ray import serve

from spectre_ray.config import machine
from spectre_ray.config.schema import FleetConfig
from spectre_ray.config.sizing import Footprint, survey
from spectre_ray.deployments.gateway import Gateway, refuse_exposure_on_cluster
from spectre_ray.deployments.member import Member
from spectre_ray.deployments.names import HEAD_NODE, PLACEMENT, deployment_name
from spectre_ray.deployments.placement import PlacementRouter
from spectre_ray.deployments.replica import ModelReplica
from spectre_ray.router.scaling import LOOK_BACK_S, Pool, usual_target_requests

DRAIN_S = 300
"""How long a stopping replica may go on with the requests it has."""

_MAX_HTTP_REQUESTS = 8192
_HUB_SETTINGS = ("HF_HOME", "HF_ENDPOINT", "HF_HUB_", "HF_XET_", "HF_ASSETS_CACHE")


def build_fleet(args: dict[str, Any]) -> serve.Application:
    """The application builder: `args` is a fleet config. See docs/configuration.md."""
    config = FleetConfig.parse(args)
    refuse_exposure_on_cluster(config)
    footprints = survey(config, _cluster_gpus())
    models = [_model(config, footprints, index) for index in range(len(footprints))]
    pools = [
        Pool(model.profile(), scaling.max)
        for model in footprints
        if not isinstance(scaling := model.config.replicas, int) and scaling.policy == "lending"
    ]
    names = [model.name for model in config.models]
    if config.join:
        return _deployment(Member, "member").bind(config.join, names, pools, *models)
    placement = _deployment(PlacementRouter, PLACEMENT, max_ongoing_requests=4096)
    router = placement.bind(names, pools, config.pairing_actors)
    gateway = _deployment(
        Gateway,
        "gateway",
        max_ongoing_requests=_MAX_HTTP_REQUESTS,
        max_queued_requests=_MAX_HTTP_REQUESTS,
        graceful_shutdown_timeout_s=DRAIN_S,
        health_check_timeout_s=30,  # replacing it cuts streams, so never for a mere stall
    )
    gpus = {each.config.name: each.gpu_share * each.config.tensor_parallel for each in footprints}
    return gateway.bind(config, gpus, router, *models)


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


def _model(fleet: FleetConfig, footprints: list[Footprint], index: int) -> serve.Application:
    model = fleet.models[index]
    # Secrets stay out: a runtime environment shows in the dashboard. Workers inherit their node's.
    hub = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_HUB_SETTINGS) and "TOKEN" not in name
    }
    actor: dict[str, Any] = {
        "num_cpus": model.num_cpus,
        "num_gpus": footprints[index].gpu_share,
        "resources": model.resources,
        "runtime_env": {"env_vars": hub},
    }
    if model.accelerator_type:
        actor["accelerator_type"] = model.accelerator_type
    bundles = [rank_resources(footprints[index])] * model.replica_ranks
    group = {"placement_group_bundles": bundles, "placement_group_strategy": "PACK"}
    return _deployment(
        ModelReplica,
        deployment_name(model.name, fleet.join),
        ray_actor_options=actor,
        max_ongoing_requests=_MAX_HTTP_REQUESTS,  # the replica keeps its own queue, and its limit
        graceful_shutdown_timeout_s=DRAIN_S,
        request_router_config={
            "request_router_class": "spectre_ray.deployments.routing.LendingAwareRouter",
            "request_routing_stats_period_s": 1.0,
        },
        **_replica_count(footprints[index], fleet.join),
        **(group if model.replica_ranks > 1 else {}),
    ).bind(fleet, footprints, index)


def _replica_count(model: Footprint, joins: str | None) -> dict[str, Any]:
    if isinstance(scaling := model.config.replicas, int):
        return {"num_replicas": scaling}
    autoscaling: dict[str, Any] = {
        "min_replicas": scaling.min,
        "max_replicas": scaling.max,
        "initial_replicas": scaling.initial,
        "target_ongoing_requests": scaling.target_requests
        or usual_target_requests(on_gpu=model.has_gpu_pace),
        "upscale_delay_s": scaling.up_delay_s,
        "downscale_delay_s": scaling.down_delay_s,
        "look_back_period_s": LOOK_BACK_S,
        "metrics_interval_s": LOOK_BACK_S / 4,
    }
    if scaling.policy == "lending":
        autoscaling["policy"] = {
            "policy_function": "spectre_ray.deployments.autoscaling:LendingAwarePolicy",
            "policy_kwargs": {"model": model.config.name, "joins": joins},
        }
    return {"autoscaling_config": autoscaling}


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
