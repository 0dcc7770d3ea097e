"""What Serve says of its applications. Its own schema pickles our router class at each read."""

from collections import Counter
from typing import Any

from msgspec import Struct, convert
from ray.serve.context import _get_global_client


class ReplicaState(Struct):
    state: str
    replica_id: str = ""


class Census(Struct, frozen=True):
    """A deployment's replicas."""

    running: int = 0
    starting: int = 0
    stopping: int = 0
    is_sound: bool = False  # so that having none running is the autoscaler's doing
    draining: tuple[str, ...] = ()  # Serve's ids of those that are stopping

    @property
    def can_answer(self) -> bool:
        return bool(self.running) or self.is_sound

    @property
    def state(self) -> str:
        if self.running:
            return "ready"
        return "asleep" if self.is_sound and not self.starting else "starting"


class DeploymentState(Struct):
    status: str
    message: str = ""
    replicas: list[ReplicaState] = []
    deployment_config: dict[str, Any] = {}

    @property
    def census(self) -> Census:
        counts = Counter(replica.state for replica in self.replicas)
        running = counts["RUNNING"] + counts["PENDING_MIGRATION"] + counts["UPDATING"]
        is_sound = self.status in ("HEALTHY", "UPSCALING", "DOWNSCALING")
        draining = tuple(each.replica_id for each in self.replicas if each.state == "STOPPING")
        starting = counts.total() - running - len(draining)
        return Census(running, starting, len(draining), is_sound, draining)


class ApplicationState(Struct):
    status: str
    message: str = ""
    deployments: dict[str, DeploymentState] = {}
    deployed_app_config: dict[str, Any] | None = None  # none if it was deployed from Python

    @property
    def is_being_built(self) -> bool:
        """Serve lists none of its deployments meanwhile, though the old ones still run."""
        return not self.deployments and self.status in ("DEPLOYING", "DEPLOY_FAILED")


class ServeState(Struct):
    applications: dict[str, ApplicationState] = {}
    http_options: dict[str, Any] | None = None  # none until Serve has started

    @property
    def deployed(self) -> list[dict[str, Any]]:
        """The applications, as a config had them."""
        staying = (each for each in self.applications.values() if each.status != "DELETING")
        return [each.deployed_app_config for each in staying if each.deployed_app_config]

    @classmethod
    def of(cls, details: dict[str, Any]) -> "ServeState":
        return convert(details, cls)


def read_applications() -> dict[str, ApplicationState]:
    """From within the cluster."""
    client = _get_global_client()
    assert client is not None
    return ServeState.of(client.get_serve_details()).applications


def read_unlisted(application: str, deployment: str) -> DeploymentState | None:
    """What is left of a deployment while its application is built again, or after that failed."""
    client = _get_global_client()
    assert client is not None
    try:
        config = client.get_deployment_info(deployment, application)[0].deployment_config
    except KeyError:
        return None
    most = (
        config.autoscaling_config.max_replicas if config.autoscaling_config else config.num_replicas
    )
    return DeploymentState("HEALTHY", "", [ReplicaState("UNKNOWN")] * most, config.model_dump())
