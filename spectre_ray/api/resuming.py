"""Carries a job over the loss of its replica.

An answer depends only on the seed and the tokens before, so another replica that is given both
goes on with the very same text, if it has the same weights.
"""

import asyncio
import math
import time
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, aclosing

from msgspec.structs import replace

from spectre_ray.api.backend import Backend, ReplicaLostError
from spectre_ray.api.errors import ApiError
from spectre_ray.api.job import Job, Taken
from spectre_ray.engine.request import SPECULATION_COUNTS, Output, Usage

_RETRY_PAUSE_S = 0.25
_ROOM_TIMEOUT_S = 3600.0
_MAX_LOSSES = 3  # so that a request that kills its replica cannot go through them all
_TRIAL_ROUNDS = 2  # a prefill and a decoding round


class Losses:
    """The replicas that one request has cost, over all its jobs.

    After each loss it starts one job at a time, until a replica has survived one.
    """

    def __init__(self) -> None:
        self.replicas: set[str] = set()
        self._is_suspect = False
        self._trial = asyncio.Lock()

    async def attempt(self, backend: Backend, model: str, job: Job) -> AsyncGenerator[Output, None]:
        replica, rounds = None, 0
        async with AsyncExitStack() as trial:
            await trial.enter_async_context(self._trial)
            if is_on_trial := self._is_suspect:
                job = replace(job, stream=True)  # the others wait for its rounds, so none is merged
            else:
                await trial.aclose()
            _check_losses(len(self.replicas))
            try:
                async with aclosing(backend.attempt(model, job)) as outputs:
                    async for output in outputs:
                        replica = output.replica if isinstance(output, Taken) else replica
                        rounds += bool(output.tokens)
                        if is_on_trial and (rounds >= _TRIAL_ROUNDS or output.finish_reason):
                            self._is_suspect = is_on_trial = False
                            await trial.aclose()
                        yield output
            except ReplicaLostError:
                if replica is not None and replica not in self.replicas:
                    self.replicas.add(replica)
                    self._is_suspect = True
                raise


async def run_job(
    backend: Backend, model: str, timeout_s: float, losses: Losses, job: Job
) -> AsyncGenerator[Output, None]:
    """Gives up once `timeout_s` have passed since a loss without a new token."""
    tokens: list[int] = []
    usage = Usage()
    lost_at, refused_at, times_lost = math.inf, math.inf, 0
    while True:
        earlier, was_taken = usage, False
        is_admitted = job.is_admitted or usage.prompt_tokens > 0
        job = replace(job, resume=list(tokens), is_admitted=is_admitted)
        try:
            async with aclosing(losses.attempt(backend, model, job)) as outputs:
                async for output in outputs:
                    if isinstance(output, Taken):
                        job = replace(job, weights=output.weights)
                    tokens += output.tokens
                    usage, was_taken = _continued(earlier, output.usage), True
                    if output.tokens:
                        lost_at = math.inf
                    yield replace(output, usage=usage)
            return
        except ReplicaLostError as error:
            lost_at, times_lost = min(lost_at, time.monotonic()), times_lost + was_taken
            # A replica that freezes and recovers can be lost more than once.
            _check_losses(max(times_lost, len(losses.replicas)), f": {error}")
            if time.monotonic() - lost_at >= timeout_s:
                message = f"no replica of {model} took the request within {timeout_s:g} s: {error}"
                raise ApiError(503, message, code="replica_unavailable") from error
        except ApiError as error:
            waits = error.status == 429 and is_admitted
            refused_at, lost_at = min(refused_at, time.monotonic()), math.inf
            if not waits or time.monotonic() - refused_at >= _ROOM_TIMEOUT_S:
                raise

        await asyncio.sleep(_RETRY_PAUSE_S)
        if model not in await backend.models():
            raise ApiError(404, f"{model} has left the fleet", "model", "model_not_found")


def check_resumable(job: Job, weights: str) -> None:
    """For a replica with these `weights`, which a redeploy may have changed under the job."""
    if job.resume and job.weights != weights:
        message = (
            f"the model changed from {job.weights} to {weights} in the middle of the answer; "
            "send the request again"
        )
        raise ApiError(503, message, code="model_changed")


def _check_losses(count: int, cause: str = "") -> None:
    if count >= _MAX_LOSSES:
        message = f"{count} replicas failed while they ran the request, so it is given up{cause}"
        raise ApiError(500, message)


def _continued(earlier: Usage, usage: Usage) -> Usage:
    counts = (*SPECULATION_COUNTS, "predicted", "predicted_accepted")
    return replace(
        usage,
        cached_tokens=earlier.cached_tokens if earlier.completion_tokens else usage.cached_tokens,
        **{name: getattr(earlier, name) + getattr(usage, name) for name in counts},
    )
