"""Names of deployments, by which a gateway finds its models, and of replicas."""

from urllib.parse import quote, unquote

PLACEMENT = "placement"
HEAD_NODE = {"node:__internal_head__": 0.001}  # the resources that put an actor there
_PREFIX = "model:"


def deployment_name(model: str, joins: str | None) -> str:
    # Quoted, because Serve puts it in file names.
    return _PREFIX + quote(model, safe="") + (f"@{quote(joins, safe='')}" if joins else "")


def replica_id(model: str, unique: str) -> str:
    return f"{model}#{unique}"


def model_of_replica(id_: str) -> str:
    return id_.rpartition("#")[0]


def model_of(deployment: str, application: str, fleet: str) -> str | None:
    """The model that a deployment serves for `fleet`, if it does."""
    model, _, joins = deployment.removeprefix(_PREFIX).partition("@")
    belongs = deployment.startswith(_PREFIX) and (unquote(joins) or application) == fleet
    return unquote(model) if belongs else None
