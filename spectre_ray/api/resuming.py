"""Carries a job over the loss of its replica.

An answer depends only on the seed and the tokens before, so another replica that is given both
goes on with the very same text.
"""

import asyncio
import math
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from msgspec.structs import replace

from spectre_ray.api.backend import Backend, ReplicaLostError
from spectre_ray.api.errors import ApiError
from spectre_ray.api.job import Job
from spectre_ray.engine.request import SPECULATION_COUNTS, Output, Usage

_RETRY_PAUSE_S = 0.25
_ROOM_TIMEOUT_S = 3600.0
_MAX_BARREN_LOSSES = 3  # so that a request that kills its replica cannot go through them all


async def run_job(
    backend: Backend, model: str, timeout_s: float, job: Job
) -> AsyncGenerator[Output, None]:
    """Gives up once `timeout_s` have passed since a loss without a new token."""
    tokens: list[int] = []
    usage = Usage()
    lost_at, refused_at, barren_losses = math.inf, math.inf, 0
    while True:
        earlier, was_taken = usage, False
        is_admitted = job.is_admitted or usage.prompt_tokens > 0
        job = replace(job, resume=list(tokens), is_admitted=is_admitted)
        try:
            async with aclosing(backend.attempt(model, job)) as outputs:
                async for output in outputs:
                    tokens += output.tokens
                    usage, was_taken = _continued(earlier, output.usage), True
                    if output.tokens:
                        lost_at, barren_losses = math.inf, 0
                    yield replace(output, usage=usage)
            return
        except ReplicaLostError as error:
            lost_at, barren_losses = min(lost_at, time.monotonic()), barren_losses + was_taken
            if barren_losses >= _MAX_BARREN_LOSSES:
                message = f"{barren_losses} replicas in a row failed on the request: {error}"
                raise ApiError(500, message) from error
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


def _continued(earlier: Usage, usage: Usage) -> Usage:
    return replace(
        usage,
        cached_tokens=earlier.cached_tokens if earlier.completion_tokens else usage.cached_tokens,
        **{name: getattr(earlier, name) + getattr(usage, name) for name in SPECULATION_COUNTS},
    )
