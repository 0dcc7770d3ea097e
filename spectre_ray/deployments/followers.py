"""A replica's ranks after the first: a Ray actor in each further bundle of its placement group."""

import asyncio
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from spectre_ray.config.footprint import Footprint
from spectre_ray.deployments.logs import log_to_stderr
from spectre_ray.engine.engine import Limits
from spectre_ray.engine.listener import listen
from spectre_ray.engine.setup import Rank, Setup
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.fields import ModelError, first_line

_PING_PERIOD_S = 2.0
_PING_TIMEOUT_S = 10.0


class Place(NamedTuple):
    node: str
    host: str
    gpu: str | None
    pid: int

    @classmethod
    def here(cls) -> "Place":
        context = ray.get_runtime_context()
        gpu = next(iter(context.get_accelerator_ids().get("GPU", [])), None)
        return cls(context.get_node_id(), ray.util.get_node_ip_address(), gpu, os.getpid())


def addresses(places: list[Place]) -> list[str]:
    """Where each rank listens. Ranks have no authentication, so on one node that is loopback."""
    is_spread = len({place.node for place in places}) > 1
    return [place.host if is_spread else "127.0.0.1" for place in places]


def ranks_at(places: list[Place], port: int) -> list[Rank]:
    """Ray shows an actor only its own GPU, but NCCL is fast between GPUs that both ends see."""
    ranks, hosts = [], addresses(places)
    for index, place in enumerate(places):
        rank = Rank(index, len(places), (hosts[0], port), hosts[index])
        if place.gpu is not None:
            gpus = [str(other.gpu) for other in places if other.node == place.node]
            rank = replace(rank, visible_gpus=",".join(gpus), gpu=gpus.index(str(place.gpu)))
        ranks.append(rank)
    return ranks


class Follower:
    def prepare(self, source: str, revision: str | None) -> Place:
        log_to_stderr()
        self._checkpoint = Checkpoint.fetch(source, revision, weights=True)
        return Place.here()

    def follow(self, setup: Setup, limits: Limits, rank: Rank) -> None:
        os.environ.update(rank.environment)
        from spectre_ray.engine.loading import follow  # only now, as torch reads the environment

        follow(self._checkpoint, setup, limits, rank)

    def ping(self) -> None:
        pass


class Followers:
    """They end with the replica, which owns them."""

    def __init__(self, model: Footprint) -> None:
        self.places: list[Place] = []
        self._config = model.config
        self._tasks: list[asyncio.Task[None]] = []
        actor: Any = ray.remote(Follower)
        group: Any = ray.util.get_current_placement_group()
        self._actors = [
            actor.options(
                num_cpus=model.config.num_cpus,
                num_gpus=model.gpu_share,
                max_concurrency=2,
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, index),
            ).remote()
            for index in range(1, model.config.replica_ranks)
        ]

    async def prepare(self) -> Rank | None:
        """Returns rank 0's part, if there are others."""
        if not self._actors:
            return None
        source = self._config.source, self._config.revision
        try:
            self.places = await asyncio.gather(*(a.prepare.remote(*source) for a in self._actors))
        except ray.exceptions.RayError as error:
            raise ModelError(f"a rank cannot start: {_cause(error)}") from None
        places = [Place.here(), *self.places]
        with listen(addresses(places)[0], 0) as probe:
            self._ranks = ranks_at(places, probe.getsockname()[1])
        return self._ranks[0]

    def start(self, setup: Setup, limits: Limits, fail: Callable[[str], None]) -> None:
        """`fail` is told of a rank that raises or dies."""

        async def follow(index: int, actor: Any) -> None:
            try:
                await actor.follow.remote(setup, limits, self._ranks[index])
            except ray.exceptions.RayError as error:
                fail(f"rank {index} failed: {_cause(error)}")

        self._tasks += [asyncio.create_task(follow(*each)) for each in enumerate(self._actors, 1)]

    def watch(self, fail: Callable[[str], None]) -> None:
        """`fail` is told of one that freezes. Call it after loading, which can hold the GIL."""

        async def watch(index: int, actor: Any) -> None:
            try:
                while True:
                    await asyncio.wait_for(actor.ping.remote(), _PING_TIMEOUT_S)
                    await asyncio.sleep(_PING_PERIOD_S)
            except TimeoutError:
                fail(f"rank {index} has not answered for {_PING_TIMEOUT_S:.0f} s")
            except ray.exceptions.RayError:
                return  # `start` reports it

        self._tasks += [asyncio.create_task(watch(*each)) for each in enumerate(self._actors, 1)]

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        for actor in self._actors:
            ray.kill(actor)


def _cause(error: Exception) -> str:
    return first_line(getattr(error, "cause", None) or error)
