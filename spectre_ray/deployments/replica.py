"""A model replica: tokenises jobs for its engine process, and streams the answers back."""

import asyncio
import gc
import logging
import time
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from typing import Any, NamedTuple

from msgspec.structs import replace
from ray import serve

from spectre_ray.api.adapter_folders import AdapterFolders
from spectre_ray.api.admission import Occupancy
from spectre_ray.api.backend import Question, ReplicaLostError
from spectre_ray.api.codec import Codec
from spectre_ray.api.errors import ApiError, queue_full
from spectre_ray.api.job import Job, Json, Taken
from spectre_ray.api.relay import PULSE_S, Failure, Sender, Ticket
from spectre_ray.api.resuming import check_resumable
from spectre_ray.config import machine
from spectre_ray.config.footprint import GIB, Footprint
from spectre_ray.config.schema import Tuning
from spectre_ray.config.validation import ConfigError
from spectre_ray.deployments.claims import claim
from spectre_ray.deployments.followers import Followers, Place
from spectre_ray.deployments.leases import LeaseKeeper
from spectre_ray.deployments.logs import log_to_stderr
from spectre_ray.deployments.metrics import Metrics, Refusals
from spectre_ray.deployments.names import replica_id
from spectre_ray.deployments.serve_state import read_applications
from spectre_ray.engine.request import Output, Service, Usage
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.fields import ModelError
from spectre_ray.worker.client import EngineClient, EngineDiedError
from spectre_ray.worker.commands import Configure, EngineSpec

logger = logging.getLogger(__name__)

START_PATIENCE_S = 3600.0
_LONGEST_PAUSE_S = 30.0
_MAX_QUERIES = 256
_INLINE_SCORES = 64  # more are a prompt's, and spelling them all would hold up other streams


class ReplicaStartError(Exception):
    """`spectre serve` and `spectre apply` look for this name in a deployment's status."""


class Membership(NamedTuple):
    """All that a replica knows of its fleet."""

    fleet: str | None  # its name, unless that is the replica's own application
    has_joined: bool
    channel_ports: tuple[int, int]


class ModelReplica:
    _leases: LeaseKeeper  # from its first `reconfigure`

    async def __init__(self, model: Footprint, membership: Membership) -> None:  # type: ignore[misc]
        log_to_stderr()
        self._config = model.config
        self._occupancy, self._queries = Occupancy(), 0
        self._query_thread = ThreadPoolExecutor(1)  # its own, so queries hold up no generation
        try:
            if membership.has_joined:
                application = serve.get_replica_context().app_name
                await asyncio.to_thread(
                    claim, str(membership.fleet), application, [model.config.name]
                )
            await self._start_patiently(model, membership)
        except (ConfigError, ModelError, EngineDiedError) as error:
            raise ReplicaStartError(f"{self._config.name}: {error}") from None
        gc.freeze()

    async def _start_patiently(self, model: Footprint, membership: Membership) -> None:
        """Serve gives a model up after three failed starts, however brief the cause.

        So the first replica fails at once, which shows the cause, and the next ones keep trying.
        """
        deadline, pause_s = time.monotonic() + START_PATIENCE_S, 1.0
        is_patient = await asyncio.to_thread(_should_keep_trying)
        while True:
            try:
                return await self._start(model, membership)
            except (ModelError, EngineDiedError) as error:
                if not is_patient or time.monotonic() > deadline:
                    raise
                logger.warning("Cannot start, and will try again in %g s: %s", pause_s, error)
                self._stop()
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    async def _start(self, model: Footprint, membership: Membership) -> None:
        config, context = model.config, serve.get_replica_context()
        limits = model.limits(machine.total_memory_bytes())
        self._capacity = model.capacity
        needed, available = model.memory_bytes(limits.kv_blocks), machine.available_memory_bytes()
        if needed > available:
            raise ModelError(
                f"too little memory: it needs {needed / GIB:.1f} GiB and this node has "
                f"{available / GIB:.1f} GiB available; lower its kv_cache_gib or max_model_len"
            )
        self._followers = followers = Followers(model)
        checkpoint = Checkpoint.fetch(config.source, config.revision, weights=not model.emulation)
        checkpoint = checkpoint.with_template(config.chat_template)
        if model.emulation:  # on a new node this imports torch, which the engine is then spared
            _ = checkpoint.tokenization
        here, cores = Place.here(), machine.usable_cores()
        spec = EngineSpec(
            checkpoint=str(checkpoint.folder),
            chat_template=config.chat_template,
            limits=limits,
            setup=model.setup(cores),
            rank=await followers.prepare(),
            emulation=model.emulation,
            borrowing=config.speculation.borrowing(),
            lending=config.lending(),
            host=here.host,
            ports=membership.channel_ports,
        )
        self._engine = EngineClient(spec)
        followers.start(spec.setup, limits, fail=self._engine.close)
        await self._engine.start()
        followers.watch(fail=self._engine.close)
        self._window = self._engine.status.max_model_len
        self._codec = Codec(checkpoint, self._window, config.tool_call_parser)
        self._adapters = AdapterFolders(checkpoint, config.max_adapter_rank)

        ranks_here = 1 + sum(place.node == here.node for place in followers.places)
        profile = replace(
            model.profile(),
            id=replica_id(config.name, context.replica_id.unique_id),
            node=here.node,
            pid=self._engine.pid,
            window=self._window,
            core_share=ranks_here * spec.setup.threads / cores,
            gpu=here.gpu,
            followers=tuple((place.node, place.pid) for place in followers.places),
            joined_from=context.app_name if membership.has_joined else None,
        )
        self._id = profile.id
        self._sender, self._refusals = Sender(here.node), Refusals(profile.id)
        self._refusals.count(config.name, False)
        self._metrics = Metrics(config.name, profile.id, profile.is_emulated)
        self._profile, self._fleet = profile, membership.fleet or context.app_name

    async def reconfigure(self, user_config: Json) -> None:
        """Serve calls it after the constructor too."""
        self._tuning = tuning = Tuning.parse(user_config)
        self._engine.send(Configure(tuning.speculation.borrowing(), tuning.lending()))
        self._adapters.keep_only(set(filter(None, tuning.other_names().values())))
        profile = tuning.tuned(self._profile)
        if hasattr(self, "_leases"):
            self._leases.profile = profile
        else:  # only now, or it could be paired before its allow-lists are known
            self._leases = LeaseKeeper(self._engine, profile, self._fleet, self._metrics)

    async def generate(self, job: Job, ticket: Ticket) -> Failure | None:
        if not self._occupancy.has_room(job, self._capacity):
            self._refusals.count(self._config.name, not job.is_admitted)
            return queue_full(self._config.name)
        with self._occupancy.holding(job):
            return await self._sender.send(ticket, self._run(job, ticket.id))

    async def _run(self, job: Job, id_: str) -> AsyncGenerator[Output, None]:
        config, arrived_at = self._config, time.monotonic()
        adapter, stamp = await self._adapters.find(job.adapter) if job.adapter else (None, 0)
        weights = " with ".join(filter(None, (config.revision or config.source, adapter)))
        check_resumable(job, weights)
        interval_s = self._tuning.stream_interval_s if job.stream else PULSE_S
        try:
            self._engine.check()
            request, dialect = await self._codec.request(job)
            yield Taken(
                id_,
                tokens=[],
                text="",
                usage=Usage(len(request.prompt), completion_tokens=len(job.resume)),
                dialect=dialect,
                replica=self._id,
                is_emulated=bool(config.emulate),
                weights=weights,
                hold_s=interval_s if request.has_stops else 0.0,  # an output in every round
            )
            request = replace(
                request, id=id_, interval_s=interval_s, adapter=adapter, adapter_stamp=stamp
            )
            outputs = self._engine.generate(request)
            outputs = self._metrics.timed(outputs, arrived_at, bool(job.resume))
            async with aclosing(outputs):
                async for output in outputs:
                    if service := output.service:
                        drafters = tuple(b.lease.drafter for b in self._engine.status.borrowed)
                        service = Service(service.queue_s, service.preemptions, drafters)
                        output = replace(output, service=service)
                    if len(output.scores) > _INLINE_SCORES:
                        yield await asyncio.to_thread(self._codec.present, job, output)
                    else:
                        yield self._codec.present(job, output)
        except EngineDiedError as error:
            raise ReplicaLostError(str(error)) from None

    async def query(self, question: Question, *arguments: Any) -> Json | ApiError:
        if question == "describe":
            label = {"emulated": True} if self._config.emulate else {}
            return {"root": self._config.source, "max_model_len": self._window} | label
        if self._queries >= _MAX_QUERIES:
            return ApiError(429, f"{self._config.name} has too much to tokenise", code="queue_full")
        prompts, run = self._codec.prompts, asyncio.get_running_loop().run_in_executor
        self._queries += 1
        try:
            if question == "detokenize":
                return {"prompt": await run(self._query_thread, prompts.decode, *arguments)}
            tokens = await run(self._query_thread, prompts.encode, *arguments)
            return {"tokens": tokens, "count": len(tokens), "max_model_len": self._window}
        except ApiError as error:
            return error
        finally:
            self._queries -= 1

    async def check_health(self) -> None:
        self._engine.check()

    async def record_routing_stats(self) -> dict[str, Any]:
        failed = self._engine.failure is not None
        return {"lent": self._leases.is_lent, "failed": failed, "capacity": self._capacity}

    async def __del__(self) -> None:
        if hasattr(self, "_leases"):  # Serve calls this after a failed start too
            await self._leases.hand_back()
            self._sender.close()
        self._stop()

    def _stop(self) -> None:
        if hasattr(self, "_engine"):
            self._engine.close()
        if hasattr(self, "_followers"):
            self._followers.close()


def _should_keep_trying() -> bool:
    """If Serve shows an earlier failure already, or an old replica may still hold the memory."""
    context = serve.get_replica_context()
    application = read_applications().get(context.app_name)
    deployment = application.deployments.get(context.deployment) if application else None
    if deployment is None:
        return False
    return ReplicaStartError.__name__ in deployment.message or deployment.census.stopping > 0
