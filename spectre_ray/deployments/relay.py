"""Carries a job's outputs over a Serve handle, with a pulse that tells slow from frozen."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import TypeAlias

from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentResponseGenerator

from spectre_ray.api.backend import ReplicaLostError
from spectre_ray.api.errors import ApiError
from spectre_ray.engine.request import Output, merged

logger = logging.getLogger(__name__)

Relayed: TypeAlias = Output | ApiError | ReplicaLostError | None
"""Errors travel as values, which spares the logs a traceback for every refusal. None is a pulse."""

PULSE_S = 2.0
SILENCE_S = 3 * PULSE_S


async def relay(
    outputs: AsyncGenerator[Output, None], interval_s: float
) -> AsyncGenerator[Relayed, None]:
    """The replica's end. Tokens that come within `interval_s` of the last go out together.

    The engine sees to that itself, except for a request with stop strings, which has an output in
    every round. Outputs that queue behind a slow reader are merged too.
    """
    backlog: list[Output] = []
    due = asyncio.Event()

    async def pump() -> ApiError | ReplicaLostError | None:
        try:
            async with aclosing(outputs):
                async for output in outputs:
                    backlog.append(output)
                    due.set()
        except (ApiError, ReplicaLostError) as error:
            return error
        return None

    pumping = asyncio.create_task(pump())
    pumping.add_done_callback(lambda _: due.set())
    try:
        while backlog or not pumping.done():
            with suppress(TimeoutError):
                async with asyncio.timeout(PULSE_S):
                    await due.wait()
            due.clear()
            parts, backlog[:] = list(backlog), []
            if parts or not pumping.done():
                yield merged(parts) if parts else None
            if interval_s and parts and parts[-1].tokens:
                await asyncio.wait([pumping], timeout=interval_s)
        if error := pumping.result():
            yield error
    finally:
        pumping.cancel()


async def receive(stream: DeploymentResponseGenerator[Relayed]) -> AsyncGenerator[Output, None]:
    """The gateway's end."""
    finished = False
    try:
        while not finished:
            try:
                async with asyncio.timeout(SILENCE_S):
                    item = await anext(stream)
            except TimeoutError:
                raise ReplicaLostError(f"no replica answered for {SILENCE_S:g} s") from None
            except RayTaskError as error:
                logger.error("A replica failed on a request: %s", error)
                raise ApiError(500, "the replica failed; the gateway's log has the cause") from None
            except (RayError, RayServeException) as error:
                raise ReplicaLostError(type(error).__name__) from error
            if isinstance(item, Exception):
                raise item
            if item:
                finished = item.finish_reason is not None
                yield item
    finally:
        if not finished:
            stream.cancel()
