"""Finds a fleet's models at run time. It asks Serve, so requests never need the router."""

import asyncio
import logging
import math
import time
from collections import Counter
from typing import Any, NamedTuple

from ray import serve
from ray.serve.handle import DeploymentHandle
from ray.serve.schema import DeploymentStatusOverview

from spectre_ray.api.backend import ReplicaLostError
from spectre_ray.deployments.claims import claimants, holder_among
from spectre_ray.deployments.names import deployment_name

logger = logging.getLogger(__name__)

_FRESH_S = 0.5
_PATIENCE_S = 1.0


class Census(NamedTuple):
    """A model's replicas, as Serve counts them."""

    running: int = 0
    starting: int = 0
    stopping: int = 0
    is_sound: bool = False  # so that having none running is the autoscaler's doing

    @classmethod
    def of(cls, deployment: DeploymentStatusOverview) -> "Census":
        counts: Counter[str] = Counter(dict[Any, int](deployment.replica_states))
        running, stopping = counts["RUNNING"] + counts["PENDING_MIGRATION"], counts["STOPPING"]
        is_sound = deployment.status in ("HEALTHY", "UPSCALING", "DOWNSCALING")
        return cls(running, counts.total() - running - stopping, stopping, is_sound)

    @property
    def can_answer(self) -> bool:
        return bool(self.running) or self.is_sound

    @property
    def state(self) -> str:
        if self.running:
            return "ready"
        return "asleep" if self.is_sound and not self.starting else "starting"


class _Entry(NamedTuple):
    application: str
    handle: DeploymentHandle[Any]
    census: Census


class Directory:
    def __init__(self, fleet: str, own_models: list[str]) -> None:
        self._fleet = fleet
        self._own_models = own_models
        self._entries: dict[str, _Entry] = {}
        self._read_at = -math.inf
        self._reading: asyncio.Task[None] | None = None

    async def readiness(self, unless_known: str | None) -> dict[str, bool]:
        """Waits for news over half a second old, but never long for Serve's controller."""
        now = time.monotonic()
        if not self._reading or (self._reading.done() and now > self._read_at + _FRESH_S):
            self._reading, self._read_at = asyncio.create_task(asyncio.to_thread(self._read)), now
        if not self._reading.done() and unless_known not in self._entries:
            await asyncio.wait([self._reading], timeout=max(0, self._read_at + _PATIENCE_S - now))
        return {model: census.can_answer for model, census in self._censuses().items()}

    def census(self) -> list[dict[str, Any]]:
        counts = ("running", "starting", "stopping")
        return [
            {"name": model, "state": census.state} | {key: getattr(census, key) for key in counts}
            for model, census in self._censuses().items()
        ]

    def is_awake(self, model: str) -> bool:
        return model in self._entries and self._entries[model].census.running > 0

    def handle(self, model: str) -> DeploymentHandle[Any]:
        if model not in self._entries:
            raise ReplicaLostError("the model has no deployment")
        return self._entries[model].handle

    def _censuses(self) -> dict[str, Census]:
        found = {model: entry.census for model, entry in self._entries.items()}
        return dict.fromkeys(self._own_models, Census()) | found

    def _read(self) -> None:
        try:
            applications = serve.status().applications
            entries: dict[str, _Entry] = {}
            for model, rivals in claimants(applications, self._fleet).items():
                holder = holder_among(rivals, self._fleet, model)
                is_own = holder == self._fleet
                # Serve lists none of the fleet's own models while it builds a new version of it.
                if holder is not None and (is_own or model not in self._own_models):
                    deployment = deployment_name(model, None if is_own else self._fleet)
                    census = Census.of(applications[holder].deployments[deployment])
                    entries[model] = _Entry(holder, self._find(model, deployment, holder), census)
            self._entries = entries
        except Exception as error:  # whatever Ray raises, the last answer is still the best
            logger.warning("Cannot read Serve's status: %s", error)

    def _find(self, model: str, deployment: str, application: str) -> DeploymentHandle[Any]:
        known = self._entries.get(model)
        if known and known.application == application:
            return known.handle
        handle: DeploymentHandle[Any] = serve.get_deployment_handle(deployment, application)
        return handle
