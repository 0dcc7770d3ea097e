"""Lays a fleet out as Serve applications, so that a change touches only what it names.

Serve restarts all of an application when its `args` change, and none of it for a `user_config` or
a count. So each model gets an application, and what a running replica can take up is not in `args`.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

from spectre_ray.config.schema import FleetConfig, GatewayConfig, ModelConfig, Tuning
from spectre_ray.deployments.names import (
    GATEWAY_BUILDER,
    MODEL_BUILDER,
    SCALING_POLICY,
    deployment_name,
    own_application,
)
from spectre_ray.router.reports import usual_requests
from spectre_ray.router.scaling import LOOK_BACK_S

Application: TypeAlias = dict[str, Any]  # as in a Serve config file

_SCALING_KEYS = {
    "min": "min_replicas",
    "max": "max_replicas",
    "initial": "initial_replicas",
    "target_requests": "target_ongoing_requests",
    "up_delay_s": "upscale_delay_s",
    "down_delay_s": "downscale_delay_s",
}
_SHARED_KEYS = ("runtime_env", "logging_config", "external_scaler_enabled")


def split(
    application: Application, fleet: FleetConfig, gpus: int, shares: Mapping[str, float]
) -> list[Application]:
    """The gateway's application, and each model's. `shares` of the `gpus` are by model."""
    name, models = application["name"], []
    overrides = {each["name"]: each for each in application.get("deployments", [])}
    for model in fleet.models:
        deployment = deployment_name(model.name, None)
        live = live_options(model, name, bool(model.emulate) or model.has_gpu(gpus))
        args = {"version": 1, "fleet": name, "model": _fixed(model, gpus)}
        args |= fleet.model_dump(mode="json", include={"channel_ports"}, exclude_defaults=True)
        if not model.num_gpus and 0 < shares.get(model.name, 1) < 1:
            args["gpu_share"] = shares[model.name]
        override = overrides.pop(deployment, {})
        if override.keys() & {"num_replicas", "autoscaling_config"}:
            live = {"user_config": live["user_config"]}
        models.append(
            {"name": own_application(name, model.name), "route_prefix": None}
            | {"import_path": MODEL_BUILDER, "args": args}
            | {key: application[key] for key in _SHARED_KEYS if key in application}
            | {"deployments": [{"name": deployment} | live | override]}
        )
    keys = set(GatewayConfig.model_fields)
    args = {"version": 1} | fleet.model_dump(mode="json", include=keys, exclude_defaults=True)
    gateway = {"import_path": GATEWAY_BUILDER, "args": args, "deployments": [*overrides.values()]}
    return [application | gateway, *models]


def live_options(model: ModelConfig, fleet: str | None, on_gpu: bool) -> dict[str, Any]:
    """The options of a model's deployment that Serve changes with no restart."""
    options: dict[str, Any] = {"user_config": model.tuning()}
    if isinstance(scaling := model.replicas, int):
        return options | {"num_replicas": scaling, "autoscaling_config": None}
    autoscaling = {theirs: getattr(scaling, ours) for ours, theirs in _SCALING_KEYS.items()} | {
        "target_ongoing_requests": scaling.target_requests or usual_requests(on_gpu),
        "look_back_period_s": LOOK_BACK_S,
        "metrics_interval_s": LOOK_BACK_S / 4,
    }
    if scaling.policy != "stock":
        arguments = {"model": model.name, "fleet": fleet, "policy": scaling.policy}
        autoscaling["policy"] = {"policy_function": SCALING_POLICY, "policy_kwargs": arguments}
    return options | {"autoscaling_config": autoscaling}


def as_range(autoscaling: Mapping[str, Any]) -> str:
    """Serve's `autoscaling_config`, as a fleet's file would have it."""
    keys = {ours: autoscaling.get(theirs) for ours, theirs in _SCALING_KEYS.items()}
    keys["policy"] = policy_of(autoscaling)
    return "{" + ", ".join(f"{key}: {v}" for key, v in keys.items() if v is not None) + "}"


def policy_of(autoscaling: Mapping[str, Any]) -> str:
    policy = autoscaling.get("policy") or {}
    if policy.get("policy_function") != SCALING_POLICY:
        return "stock"
    return str(policy["policy_kwargs"].get("policy", "lending"))


def _fixed(model: ModelConfig, gpus: int) -> dict[str, Any]:
    """The keys that a replica is started with."""
    live = {"replicas", *Tuning.model_fields}
    keys = model.model_dump(mode="json", exclude=live, exclude_defaults=True)
    if model.lora_slots:  # so that the adapters themselves can change
        keys["max_loaded_adapters"] = model.lora_slots
    if model.drafting.int8 is not None:
        keys["drafting"] = {"int8": model.drafting.int8}
    shares_memory = not (model.emulate or model.kv_cache_gib or model.has_gpu(gpus))
    if shares_memory and model.most_replicas > 1:  # its default pool depends on the count
        keys["replicas"] = model.most_replicas
    return keys
