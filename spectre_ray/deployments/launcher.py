"""`spectre serve`: `serve run` on a local cluster, with progress, failures and a drain."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve._private.constants import RAY_SERVE_ENABLE_DIRECT_INGRESS, RAY_SERVE_ENABLE_HA_PROXY
from ray.serve.context import _get_global_client
from ray.serve.exceptions import RayServeException
from ray.serve.schema import ServeDeploySchema

from spectre_ray.config import machine
from spectre_ray.config.footprint import Footprint
from spectre_ray.config.validation import ConfigError
from spectre_ray.deployments.fleet import DRAIN_S, rank_resources
from spectre_ray.deployments.names import GATEWAY
from spectre_ray.deployments.rollout import await_running
from spectre_ray.deployments.serve_file import ServeFile
from spectre_ray.deployments.serve_state import ApplicationState, read_applications
from spectre_ray.deployments.signals import on_stop
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.fields import ModelError
from spectre_ray.worker import socket_folder

_WATCH_PERIOD_S = 5
_OBJECT_STORE_BYTES = 256 << 20  # only requests and their text pass through it


def serve_until_stopped(path: Path, say: Callable[[str], None]) -> None:
    say(f"Checking {path}")
    file = ServeFile.read(path, default_host="127.0.0.1")
    surveyed = file.check_machine()
    models = [model for fleet in surveyed.values() for model in fleet]
    for model in models:
        config = model.config
        if config.emulate:
            say(f"{config.name} is emulated: it loads no weights, and its text is scripted")
            continue
        say(f"Fetching {config.name} from {config.source}, unless it is here")
        try:
            Checkpoint.fetch(config.source, config.revision, weights=True)
        except ModelError as error:
            raise ConfigError(f"the source of {config.name}: {error}") from None

    for warning in file.warnings():
        say(f"Warning: {warning}")

    say("Starting Ray")
    os.umask(0o077)  # Ray opens its log folder to every user, and a traceback can quote a prompt
    cluster: Any = ray.init(
        "local",
        num_gpus=machine.usable_gpus(),  # so that `spectre apply` counts the same ones
        object_store_memory=_OBJECT_STORE_BYTES,
        logging_level=logging.ERROR,
        log_to_driver=False,
    )
    logging.getLogger("ray.serve").disabled = True
    say(f"Logs are in {cluster.address_info['session_dir']}/logs")
    stop = threading.Event()
    on_stop(lambda *_: stop.set())  # only now, because Ray sets its own
    try:
        _check_resources(models)
        schema = ServeDeploySchema.model_validate(file.laid_out(machine.usable_gpus(), surveyed))
        _deploy(schema)
        if await_running(read_applications, [a.name for a in schema.applications], stop.wait, say):
            http = file.schema.http_options
            host = f"[{http.host}]" if ":" in http.host else http.host
            say(f"Listening on http://{host}:{http.port}/v1")
            for port in _direct_ports():
                say(f"  Direct:        http://{host}:{port}/v1 (one gateway, with no proxy)")
            say(f"  Fleet page:    http://{host}:{http.port}/fleet")
            say(f"  Ray dashboard: http://{cluster.dashboard_url} (token: ~/.ray/auth_token)")
            say(f"  Metrics:       http://127.0.0.1:{ray.nodes()[0]['MetricsExportPort']}/metrics")
            _report_changes(stop, say)
            stop.clear()
            say(f"Draining for up to {DRAIN_S} s; press Ctrl-C again to stop now")
            _drain(stop)
    finally:
        ray.shutdown()
        socket_folder.sweep()
    say("Stopped")


def _direct_ports() -> list[int]:
    client = _get_global_client()
    if not (client and RAY_SERVE_ENABLE_DIRECT_INGRESS) or RAY_SERVE_ENABLE_HA_PROXY:
        return []
    groups = client.get_serve_details()["target_groups"]
    targets = (target for group in groups for target in group["targets"])
    return [target["port"] for target in targets if f"#{GATEWAY}#" in target["name"]]


def _check_resources(models: list[Footprint]) -> None:
    """Ray would wait for a node that has them, and this cluster gets no more nodes."""
    have = ray.cluster_resources()
    for model in models:
        if lacking := [name for name in rank_resources(model) if name not in have]:
            kinds = [name for name in have if name.startswith("accelerator_type")]
            raise ConfigError(
                f"{model.config.name} needs {lacking[0]}, which this machine does not have"
                + f" (it has {', '.join(kinds)})" * bool(kinds)
            )


def _deploy(schema: ServeDeploySchema) -> None:
    serve.start(
        proxy_location=schema.proxy_location,
        http_options=schema.http_options.model_dump(),
        grpc_options=schema.grpc_options.model_dump(),
        logging_config={"log_level": "WARNING"},
    )
    # As `serve run` does. `serve.run` would not leave a config for `spectre apply` to amend.
    client = _get_global_client()
    assert client is not None
    client.deploy_apps(schema)


def _report_changes(stop: threading.Event, say: Callable[[str], None]) -> None:
    """Until it is stopped, says when a deployment loses or gains a replica."""
    known: dict[tuple[str, str], int] = {}
    while True:
        applications: Mapping[str, ApplicationState] = {}
        with contextlib.suppress(RayError, RayServeException):  # the controller may be restarting
            applications = read_applications()
        for owner, application in applications.items():
            for name, deployment in application.deployments.items():
                running = deployment.census.running
                if known.get((owner, name), running) != running:
                    is_fault = deployment.status == "UNHEALTHY"
                    cause = "; one has failed, and is being replaced" * is_fault
                    say(f"{time.strftime('%X')} {name} has {running} replica(s){cause}")
                known[owner, name] = running
        if stop.wait(_WATCH_PERIOD_S):
            return


def _drain(stop: threading.Event) -> None:
    """Deleting an application lets its streams finish, where shutting Serve down cuts them."""
    for name in serve.status().applications:
        serve.delete(name, _blocking=False)
    deadline = time.monotonic() + DRAIN_S + 10
    while serve.status().applications and time.monotonic() < deadline and not stop.wait(0.25):
        pass
