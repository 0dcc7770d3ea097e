"""Deployment names, by which a gateway finds its fleet's models among all applications."""

from urllib.parse import quote, unquote

PLACEMENT = "placement"
_PREFIX = "model:"


def deployment_name(model: str, joins: str | None) -> str:
    # Quoted, because Serve puts it in file names.
    return _PREFIX + quote(model, safe="") + (f"@{quote(joins, safe='')}" if joins else "")


def model_of(deployment: str, application: str, fleet: str) -> str | None:
    """The model that a deployment serves for `fleet`, if it does."""
    model, _, joins = deployment.removeprefix(_PREFIX).partition("@")
    belongs = deployment.startswith(_PREFIX) and (unquote(joins) or application) == fleet
    return unquote(model) if belongs else None
