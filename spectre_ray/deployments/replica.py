"""A model replica: tokenises jobs for its engine process, and streams the answers back."""

import asyncio
import time
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from typing import Any

from msgspec.structs import replace
from ray import serve

from spectre_ray.api.backend import Question, ReplicaLostError
from spectre_ray.api.codec import Codec
from spectre_ray.api.errors import ApiError
from spectre_ray.api.job import Job, Json, Taken
from spectre_ray.api.resuming import check_resumable
from spectre_ray.config import machine
from spectre_ray.config.schema import ConfigError, FleetConfig
from spectre_ray.config.sizing import GIB, Footprint
from spectre_ray.deployments.claims import claim
from spectre_ray.deployments.followers import Followers, Place
from spectre_ray.deployments.leases import LeaseKeeper
from spectre_ray.deployments.logs import log_to_stderr
from spectre_ray.deployments.metrics import Metrics
from spectre_ray.deployments.names import replica_id
from spectre_ray.deployments.relay import PULSE_S, Relayed, relay
from spectre_ray.engine.request import Output, Usage
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.fields import ModelError
from spectre_ray.worker.client import EngineClient, EngineDiedError
from spectre_ray.worker.commands import EngineSpec

_MAX_QUERIES = 256
_INLINE_SCORES = 64  # more are a prompt's, and spelling them all would hold up other streams


class ReplicaStartError(Exception):
    """`spectre serve` looks for this name in a deployment's status."""


class ModelReplica:
    async def __init__(self, fleet: FleetConfig, models: list[Footprint], index: int) -> None:  # type: ignore[misc]
        log_to_stderr()
        self._config = models[index].config
        self._admitted = self._queries = 0
        self._query_thread = ThreadPoolExecutor(1)  # its own, so queries hold up no generation
        try:
            await self._start(fleet, models, models[index])
        except (ConfigError, ModelError, EngineDiedError) as error:
            raise ReplicaStartError(f"models[{index}] ({self._config.name}): {error}") from None

    async def _start(self, fleet: FleetConfig, models: list[Footprint], model: Footprint) -> None:
        config, context = model.config, serve.get_replica_context()
        if fleet.join:
            await asyncio.to_thread(claim, fleet.join, context.app_name, [config.name])
        limits = model.limits(machine.total_memory_bytes())
        self._capacity = limits.max_running_requests + config.max_queued_requests
        needed, available = model.memory_bytes(limits.kv_blocks), machine.available_memory_bytes()
        if needed > available:
            raise ModelError(
                f"too little memory: it needs {needed / GIB:.1f} GiB and this node has "
                f"{available / GIB:.1f} GiB available; lower its kv_cache_gib or max_model_len"
            )
        self._followers = followers = Followers(model)
        checkpoint = Checkpoint.fetch(config.source, config.revision, weights=not model.emulation)
        if model.emulation:  # on a new node this imports torch, which the engine is then spared
            _ = checkpoint.tokenization
        here, cores = Place.here(), machine.usable_cores()
        spec = EngineSpec(
            checkpoint=str(checkpoint.folder),
            limits=limits,
            setup=model.setup(cores),
            rank=await followers.prepare(),
            emulation=model.emulation,
            borrowing=config.speculation.borrowing(),
            lending=config.drafting.lending(),
            host=here.host,
            ports=fleet.channel_ports,
        )
        self._engine = EngineClient(spec)
        followers.start(spec.setup, limits, fail=self._engine.close)
        await self._engine.start()
        followers.watch(fail=self._engine.close)
        self._window = self._engine.status.max_model_len
        self._codec = Codec(checkpoint, self._window)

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
            joined_from=context.app_name if fleet.join else None,
        )
        self._id = profile.id
        self._metrics = Metrics(config.name, profile.id, profile.is_emulated)
        self._leases = LeaseKeeper(
            self._engine, profile, fleet.join or context.app_name, self._metrics
        )

    async def generate(self, job: Job) -> AsyncGenerator[Relayed, None]:
        interval_s = self._config.stream_interval_s if job.stream else PULSE_S
        async with aclosing(relay(self._run(job, interval_s), interval_s)) as items:
            async for item in items:
                yield item

    async def _run(self, job: Job, interval_s: float) -> AsyncGenerator[Output, None]:
        config, arrived_at = self._config, time.monotonic()
        check_resumable(job, weights := config.revision or config.source)
        if self._admitted >= self._capacity:
            if not job.is_admitted:  # or else the gateway tries again, and no client is refused
                self._metrics.count_refusal()
            raise ApiError(429, f"the queue of {config.name} is full", code="queue_full")
        self._admitted += 1
        try:
            self._engine.check()
            request, dialect = await self._codec.request(job)
            usage = Usage(len(request.prompt), completion_tokens=len(job.resume))
            taken = Taken(request.id, [], "", usage, dialect=dialect, replica=self._id)
            yield replace(taken, weights=weights, is_emulated=bool(config.emulate))
            outputs = self._engine.generate(replace(request, interval_s=interval_s))
            outputs = self._metrics.timed(outputs, arrived_at, bool(job.resume))
            async with aclosing(outputs):
                async for output in outputs:
                    if len(output.scores) > _INLINE_SCORES:
                        yield await asyncio.to_thread(self._codec.present, job, output)
                    else:
                        yield self._codec.present(job, output)
        except EngineDiedError as error:
            raise ReplicaLostError(str(error)) from None
        finally:
            self._admitted -= 1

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
        if hasattr(self, "_engine"):
            self._engine.close()
        if hasattr(self, "_followers"):
            self._followers.close()
