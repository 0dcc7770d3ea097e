"""Switches a model's policy for the arms of a sweep, and puts the earlier one back."""

import shlex
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from spectre_ray.tools.bench.client import Server
from spectre_ray.tools.bench.errors import BenchError
from spectre_ray.tools.bench.fleet import read_status

ADMIN_KEY_ENV = "SPECTRE_ADMIN_KEY"

Switch = Callable[[str], Awaitable[None]]


@asynccontextmanager
async def switching(admin: Server, model: str) -> AsyncIterator[Switch]:
    status = await read_status(admin)
    if status.overrides.paused or model in status.overrides.paused_models:
        raise BenchError(f"speculation is paused for {model}; run `spectre resume` first")
    earlier = status.overrides.policies.get(model)  # None is the config's

    async def switch(policy: str | None) -> None:
        await admin.post("/fleet/policy", {"model": model, "policy": policy})

    try:
        await switch(earlier)  # Changes nothing, and proves that the way back is open.
    except BenchError as error:
        hint = f"--policy takes the admin key, if the fleet has one, from {ADMIN_KEY_ENV}"
        raise BenchError(f"{error} ({hint})") from error

    cause = ""
    try:
        yield switch
    except BenchError as error:
        cause = f"{error}; then "
        raise
    finally:
        try:
            await switch(earlier)
        except BenchError as error:
            command = ["spectre", "policy", model, earlier or "configured", "--url", admin.url]
            raise BenchError(
                f"{cause}the policy was not restored: {error}; run `{shlex.join(command)}`"
            ) from error
