"""Says what a new Serve config would change, and waits until it has."""

import re
import textwrap
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from ray.serve._private.deploy_utils import get_app_code_version
from ray.serve.schema import ServeApplicationSchema

from spectre_ray.config.validation import ConfigError
from spectre_ray.deployments.layout import Application, as_range
from spectre_ray.deployments.names import GATEWAY_BUILDER, MODEL_BUILDER
from spectre_ray.deployments.replica import ReplicaStartError
from spectre_ray.deployments.serve_state import ApplicationState

_TIMEOUT_S = 1800
_REMINDER_S = 20
_UNPLACED, _LOADING = "to be scheduled", "to initialize"  # in Serve's messages
_USUAL_CAUSES = "a replica may be loading weights, compiling kernels or draining"
_NO_ROOM = (
    "no node has room for a replica yet; to stop old ones first, give its deployment "
    "`max_surge_percent: 0`"
)
_RESTARTING = {"ray_actor_options", "placement_group_bundles", "max_replicas_per_node"}
_PLUMBING = {"model", "user_config"}  # levels that a fleet's file lacks


def differences(running: list[Application], wanted: list[Application]) -> Iterator[str]:
    """A line for each application that changes, and one below it for each key."""
    old, new = ({each["name"]: each for each in side} for side in (running, wanted))
    for name, application in new.items():
        if name not in old:
            yield f"+ {_title(application)} starts"
        elif old[name]["import_path"] != application["import_path"]:
            yield f"~ {_title(old[name])} restarts, as {_title(application)}"
        elif (before := _settings(old[name])) != (after := _settings(application)):
            keys = [key for key in before | after if before.get(key) != after.get(key)]
            restarts = _version(old[name]) != _version(application) or any(
                key.partition(".")[0] in _RESTARTING for key in keys
            )
            yield f"~ {_title(application)} {'restarts' if restarts else 'changes in place'}"
            for key in keys:
                if "runtime_env" in key:  # it may hold secrets
                    yield f"    {key}"
                elif key.rpartition(".")[2] == "adapters":
                    yield f"    {key}: {_adapter_changes(before.get(key), after.get(key))}"
                else:
                    yield f"    {key}: {before.get(key, 'default')} -> {after.get(key, 'default')}"
    for name in old.keys() - new.keys():
        yield f"- {_title(old[name])} drains and stops"


def _adapter_changes(*sides: list[dict[str, Any]] | None) -> str:
    old, new = ({each["name"]: each for each in side or ()} for side in sides)
    changes = [
        f"{'+' if name not in old else '-' if name not in new else '~'}{name}"
        for name in old | new
        if old.get(name) != new.get(name)
    ]
    return textwrap.shorten(" ".join(changes), 300, placeholder=f" ... ({len(changes)} in all)")


def gateways_of(applications: list[Application]) -> set[str]:
    """The names of the applications that take a fleet's requests."""
    return {each["name"] for each in applications if each["import_path"] == GATEWAY_BUILDER}


def await_running(
    read: Callable[[], Mapping[str, ApplicationState]],
    names: Collection[str],
    is_stopped: Callable[[float], bool],
    say: Callable[[str], None],
) -> bool:
    """Until those applications run, and the others have drained. `is_stopped` waits that long.

    The time in which a replica starts does not count. The hub's client gives up a download that
    stalls, and `EngineClient` a load.
    """
    started, said, said_at = time.monotonic(), "", 0.0
    while not is_stopped(0.5):
        waiting, messages = [], ""
        for name, application in read().items():
            if name in names:
                _raise_failure(name, application)
            if application.status == "DELETING" or (
                name in names and application.status != "RUNNING"
            ):
                unready = [
                    key for key, d in application.deployments.items() if d.status != "HEALTHY"
                ]
                waiting += sorted(unready) or [name]
                messages += "".join(d.message for d in application.deployments.values())
        if not waiting:
            return True
        now, line = time.monotonic(), f"Waiting for {', '.join(waiting)}"
        started = now if _LOADING in messages else started
        if now > started + _TIMEOUT_S:
            raise ConfigError(f"{', '.join(waiting)} did not start within {_TIMEOUT_S} s")
        if line != said:
            say(line)
        elif now > said_at + _REMINDER_S:
            say(f"{line} ({_NO_ROOM if _UNPLACED in messages else _USUAL_CAUSES})")
        else:
            continue
        said, said_at = line, now
    return False


def _raise_failure(name: str, application: ApplicationState) -> None:
    messages = [application.message, *(d.message for d in application.deployments.values())]
    text = "\n".join(filter(None, messages))
    if cause := re.search(rf"{ReplicaStartError.__name__}: (.*)", text):
        raise ConfigError(f"a replica cannot start: {cause[1]}")
    if application.status == "DEPLOY_FAILED":
        cause = re.search(rf"(?s).*{ConfigError.__name__}: (.*)", text)
        raise ConfigError(f"application {name} failed: {(cause[1] if cause else text).strip()}")


def _title(application: Application) -> str:
    if application["import_path"] == MODEL_BUILDER:
        return f"model {application['args']['model']['name']}"
    is_gateway: bool = application["import_path"] == GATEWAY_BUILDER
    return f"application {application['name']}" + " (gateways and router)" * is_gateway


def _version(application: Application) -> str:
    return str(get_app_code_version(ServeApplicationSchema.model_validate(application)))


def _settings(application: Application) -> dict[str, Any]:
    """By dotted key, much as a fleet's file has them."""
    rest = {key: value for key, value in application.items() if key not in ("args", "deployments")}
    found = dict(_flatten(rest)) | dict(_flatten(application.get("args", {})))
    for deployment in application.get("deployments", []):
        is_lone = application["import_path"] == MODEL_BUILDER
        options = {key: value for key, value in deployment.items() if key != "name"}
        if is_lone:
            scaling = options.pop("autoscaling_config", None) or {}
            options["replicas"] = options.pop("num_replicas", None) or as_range(scaling)
        found |= _flatten(options, "" if is_lone else f"{deployment['name']}.")
    return found


def _flatten(section: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if (
            isinstance(value, list)
            and key != "adapters"
            and any(isinstance(item, dict) for item in value)
        ):
            yield from _flatten(dict(enumerate(value)), f"{prefix}{key}.")
        elif isinstance(value, dict):
            yield from _flatten(value, prefix if key in _PLUMBING else f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", value
