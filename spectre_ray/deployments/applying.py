"""`spectre apply`: brings a running cluster to a config, through Serve's REST API."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from ray.dashboard.modules.serve.sdk import ServeSubmissionClient
from ray.exceptions import AuthenticationError, RayError
from ray.util.state import list_nodes
from ray.util.state.exception import RayStateApiException

from spectre_ray.config.survey import survey_all
from spectre_ray.config.validation import ConfigError
from spectre_ray.deployments.rollout import await_running, differences, gateways_of
from spectre_ray.deployments.serve_file import ServeFile
from spectre_ray.deployments.serve_state import ServeState


class Cluster:
    def __init__(self, address: str) -> None:
        self._address = address if "://" in address else f"http://{address}"
        try:
            self._client = ServeSubmissionClient(self._address)
        except AuthenticationError as error:
            raise ConfigError(f"Ray's dashboard at {self._address}: {error}") from None
        except (OSError, RuntimeError, ValueError):
            raise ConfigError(
                f"no Ray dashboard answers at {self._address}; start the fleet, or give --address "
                "the dashboard that it printed, which is usually on port 8265"
            ) from None

    def details(self) -> ServeState:
        with self._calling():
            return ServeState.of(self._client.get_serve_details())

    def gpus(self) -> int:
        with self._calling():
            nodes = list_nodes(self._address, filters=[("state", "=", "ALIVE")], limit=10_000)
        return int(sum(node.resources_total.get("GPU", 0) for node in nodes))

    def deploy(self, config: dict[str, Any]) -> None:
        with self._calling():
            self._client.deploy_applications(config)

    @contextmanager
    def _calling(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError, ValueError, RayError, RayStateApiException) as error:
            raise ConfigError(f"Ray's dashboard at {self._address} (--address): {error}") from None


def apply(
    path: Path,
    cluster: Cluster,
    gpus: int | None,
    check: bool,
    dry_run: bool,
    say: Callable[[str], None],
) -> None:
    details = cluster.details()
    host = details.http_options["host"] if details.http_options else "127.0.0.1"
    file = ServeFile.read(path, default_host=host)
    _refuse_moving(file, details)
    config = _laid_out(file, cluster.gpus() if gpus is None else gpus, check)
    running = details.deployed
    old, new = gateways_of(running), gateways_of(config["applications"])
    if old and old.isdisjoint(new):
        raise ConfigError(
            f"the running fleet is named {min(old)!r} and this one {min(new)!r}, so every model "
            "would stop; correct the name, or stop the running fleet first"
        )
    for warning in file.warnings():
        say(f"Warning: {warning}")
    say("\n".join(differences(running, config["applications"])) or "Nothing differs.")
    if dry_run:
        return
    cluster.deploy(config)  # even so, since it builds again what has failed to build
    names = [application["name"] for application in config["applications"]]
    await_running(lambda: cluster.details().applications, names, threading.Event().wait, say)
    say("The fleet is as the file says.")


def printed(path: Path, gpus: int, check: bool) -> str:
    config = _laid_out(ServeFile.read(path), gpus, check)
    return yaml.safe_dump(config, sort_keys=False, allow_unicode=True)


def _laid_out(file: ServeFile, gpus: int, check: bool) -> dict[str, Any]:
    return file.laid_out(gpus, survey_all(file.fleets, gpus) if check else {})


def _refuse_moving(file: ServeFile, details: ServeState) -> None:
    """Serve would go on as it is, and say so only in its own log."""
    wanted, running = file.schema.http_options, details.http_options or {}
    for key in sorted(wanted.model_fields_set & running.keys()):
        if (new := getattr(wanted, key)) != (old := running[key]):
            raise ConfigError(
                f"http_options.{key} is {new!r}, and Serve runs with {old!r}; it reads these only "
                "as it starts, so put it back or start the fleet again"
            )
