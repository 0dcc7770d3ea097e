"""Names of applications and deployments, by which a gateway finds its models, and of replicas."""

import hashlib
from urllib.parse import quote, unquote

GATEWAY, PLACEMENT = "gateway", "placement"
GATEWAY_BUILDER, MODEL_BUILDER = "spectre_ray:build_gateway", "spectre_ray:build_model"
SCALING_POLICY = "spectre_ray.deployments.autoscaling:LendingAwarePolicy"
HEAD_NODE = {"node:__internal_head__": 0.001}  # the resources that put an actor there
_PREFIX = "model:"
_LONGEST = 40  # Serve names a log file after both the application and the deployment


def deployment_name(model: str, joins: str | None) -> str:
    # Quoted, because Serve puts it in file names.
    return _PREFIX + quote(model, safe="") + (f"@{quote(joins, safe='')}" if joins else "")


def own_application(fleet: str, model: str) -> str:
    """That of one of a fleet's own models, where each has one to itself."""
    name = quote(model, safe="")
    if len(name) > _LONGEST:
        name = f"{name[: _LONGEST - 9]}-{hashlib.sha256(model.encode()).hexdigest()[:8]}"
    return f"{fleet}:{name}"


def is_own(application: str, fleet: str, model: str) -> bool:
    return application in (fleet, own_application(fleet, model))


def replica_id(model: str, unique: str) -> str:
    return f"{model}#{unique}"


def model_of_replica(id_: str) -> str:
    return id_.rpartition("#")[0]


def model_of(deployment: str, application: str, fleet: str) -> str | None:
    """The model that a deployment serves for `fleet`, if it does."""
    model, _, joins = deployment.removeprefix(_PREFIX).partition("@")
    belongs = unquote(joins) == fleet if joins else is_own(application, fleet, unquote(model))
    return unquote(model) if belongs and deployment.startswith(_PREFIX) else None
