"""Finds a fleet's models at run time. It asks Serve, so requests never need the router."""

import asyncio
import logging
import math
import time
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from msgspec import Struct, json
from ray import serve
from ray.serve.handle import DeploymentHandle

from spectre_ray.api.backend import Listing, ReplicaLostError
from spectre_ray.api.job import AdapterSource
from spectre_ray.config.schema import Tuning
from spectre_ray.deployments.claims import claimants, holder_among
from spectre_ray.deployments.layout import policy_of
from spectre_ray.deployments.names import (
    MODEL_BUILDER,
    deployment_name,
    is_own,
    own_application,
    replica_id,
)
from spectre_ray.deployments.serve_state import (
    ApplicationState,
    Census,
    DeploymentState,
    read_applications,
    read_unlisted,
)
from spectre_ray.router.reports import Profile
from spectre_ray.router.scaling import Pool

logger = logging.getLogger(__name__)

_PATIENCE_S = 1.0


class Card(Struct, frozen=True):
    """What the builder found out about a model. It is known even while no replica runs."""

    profile: Profile
    capacity: int  # of each replica, in jobs
    gpus: float  # of each replica

    def as_router_kwargs(self) -> dict[str, str]:
        """The one place in a deployment's details where Serve keeps what a builder gives it."""
        return {"card": json.encode(self).decode()}


class _Entry(NamedTuple):
    application: str
    handle: DeploymentHandle[Any]
    card: Card
    census: Census
    config: dict[str, Any]  # Serve's, of its deployment
    other_names: dict[str, AdapterSource | None]


class Directory:
    def __init__(self, fleet: str, own_models: Iterable[str], fresh_s: float = 0.5) -> None:
        """`own_models` are those in the fleet's own application."""
        self.own_models = self._bound_models = list(own_models)
        self._fleet, self._fresh_s = fleet, fresh_s
        self._entries: dict[str, _Entry] = {}
        self.listings = self._list()
        self._read_at = self._listed_at = -math.inf
        self._reading: asyncio.Task[None] | None = None

    async def refresh(self, unless_known: str | None = None) -> None:
        """Waits for news if what it has is stale, but never long for Serve's controller."""
        now = time.monotonic()
        if not self._reading or (self._reading.done() and now > self._read_at + self._fresh_s):
            self._reading, self._read_at = asyncio.create_task(asyncio.to_thread(self._read)), now
        if not self._reading.done() and not self._knows(unless_known):
            await asyncio.wait([self._reading], timeout=max(0, self._read_at + _PATIENCE_S - now))

    def census(self) -> list[dict[str, Any]]:
        counts, entries = ("running", "starting", "stopping"), self._entries
        return [
            {"name": model, "state": census.state}
            | {key: getattr(census, key) for key in counts}
            | {"gpus": entries[model].card.gpus if model in entries else 0}
            for model, census in self._censuses().items()
        ]

    def pools(self) -> list[Pool]:
        pools = []
        for entry in self._entries.values():
            if scaling := entry.config.get("autoscaling_config"):
                pool = Pool(
                    Tuning.parse(entry.config["user_config"]).tuned(entry.card.profile),
                    most=scaling["max_replicas"],
                    least=scaling["min_replicas"],
                    target_requests=scaling["target_ongoing_requests"],
                    policy=policy_of(scaling),
                    count=entry.census.running + entry.census.starting,
                    down_delay_s=scaling["downscale_delay_s"],
                )
                pools.append(pool)
        return pools

    def draining(self) -> set[str]:
        entries = self._entries.items()
        return {replica_id(model, id_) for model, each in entries for id_ in each.census.draining}

    def is_awake(self, model: str) -> bool:
        return model in self._entries and self._entries[model].census.running > 0

    def is_emulated(self, model: str) -> bool:
        return model in self._entries and self._entries[model].card.profile.is_emulated

    def capacity(self, model: str) -> int:
        """The most jobs that its replicas can hold, those that start or drain included."""
        entry = self._entry(model)
        census = entry.census
        return entry.card.capacity * max(1, census.running + census.starting + census.stopping)

    def handle(self, model: str) -> DeploymentHandle[Any]:
        return self._entry(model).handle

    def _entry(self, model: str) -> _Entry:
        if not (entry := self._entries.get(model)):
            raise ReplicaLostError("the model has no deployment")
        return entry

    def _knows(self, name: str | None) -> bool:
        """An alias or adapter may have gone since an old answer, while its model still serves."""
        is_recent = time.monotonic() < self._listed_at + _PATIENCE_S
        return name in self._entries or (is_recent and name in self.listings)

    def _list(self) -> dict[str, Listing]:
        """A model keeps its name from any alias or adapter, and so do the fleet's own of those."""
        listings = {name: Listing(name, each.can_answer) for name, each in self._censuses().items()}
        for model in [each for each in listings if each in self._entries]:
            for name, adapter in self._entries[model].other_names.items():
                listings.setdefault(name, listings[model]._replace(adapter=adapter))
        return listings

    def _censuses(self) -> dict[str, Census]:
        found = {model: entry.census for model, entry in self._entries.items()}
        return dict.fromkeys(self.own_models, Census()) | found

    def _read(self) -> None:
        try:
            applications = read_applications()
            own_models = [*self._bound_models, *_lone_models(applications, self._fleet)]
            building = {name for name, each in applications.items() if each.is_being_built}
            entries = {m: each for m, each in self._entries.items() if each.application in building}
            for model, rivals in claimants(applications, self._fleet).items():
                holder = holder_among(rivals, self._fleet, model)
                joins = None if holder and is_own(holder, self._fleet, model) else self._fleet
                if holder and not (joins and model in own_models):
                    name = deployment_name(model, joins)
                    entries |= self._find(
                        model, holder, name, applications[holder].deployments[name]
                    )
            for model in set(own_models) - entries.keys():
                application, name = (
                    own_application(self._fleet, model),
                    deployment_name(model, None),
                )
                if application in building and (old := read_unlisted(application, name)):
                    entries |= self._find(model, application, name, old)
            self.own_models, self._entries = own_models, entries
            self.listings, self._listed_at = self._list(), time.monotonic()
        except Exception as error:  # whatever Ray raises, the last answer is still the best
            logger.warning("Cannot read Serve's status: %s", error)

    def _find(
        self, model: str, application: str, name: str, deployment: DeploymentState
    ) -> dict[str, _Entry]:
        config, known = deployment.deployment_config, self._entries.get(model)
        if not (
            card := config["request_router_config"].get("request_router_kwargs", {}).get("card")
        ):
            logger.warning(
                "Leaving %s out: it is of another release, or has another request router", name
            )
            return {}
        if known and known.application == application:
            handle = known.handle
        else:
            handle = serve.get_deployment_handle(name, application)
        found = json.decode(card, type=Card)
        if known and known.config.get("user_config") == config.get("user_config"):
            names = known.other_names
        else:
            names = Tuning.parse(config.get("user_config") or {}).other_names()
        return {model: _Entry(application, handle, found, deployment.census, config, names)}


def _lone_models(applications: Mapping[str, ApplicationState], fleet: str) -> list[str]:
    """The fleet's own models that have an application each, built or not."""
    configs = (a.deployed_app_config for a in applications.values() if a.status != "DELETING")
    return [
        config["args"]["model"]["name"]
        for config in configs
        if config and config["import_path"] == MODEL_BUILDER and config["args"]["fleet"] == fleet
    ]
