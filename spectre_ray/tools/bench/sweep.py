"""Runs a sweep cell by cell, interleaving the arms so that drift in the machine hits them all."""

import asyncio
import math
import os
import shlex
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from itertools import count, islice, zip_longest

from msgspec import structs

from spectre_ray.fleet_client import ADMIN_KEY_ENV
from spectre_ray.speculation.ledger import Totals
from spectre_ray.terminal import announce
from spectre_ray.tools import ToolError
from spectre_ray.tools.bench.equation import Rounds, rounds_of, totals_between
from spectre_ray.tools.bench.record import (
    PEER,
    PLAIN,
    SPECULATIVE,
    CellKey,
    Sweep,
    SweepCell,
    SweepRequest,
    SweepSettings,
    Wave,
)
from spectre_ray.tools.client import Server, connect, read_key
from spectre_ray.tools.measurement import grouped, rotated, summed, this_machine
from spectre_ray.tools.prompts import Prompt
from spectre_ray.tools.status import ReplicaStatus

STALE_S = 1.0
_MAX_READS = 10
_WARM_UP_TOKENS = 32

_Repeat = tuple[Prompt, int]  # a prompt, and how often it has been sent before


@dataclass(frozen=True)
class Arm:
    """One way of answering that the sweep compares."""

    name: str
    server: Server
    model: str
    admin: Server | None = None  # sets the policy of its name before each wave, untimed

    async def send(self, prompts: Sequence[_Repeat], **sampling: object) -> Wave:
        if self.admin:
            await self.admin.set_policy(self.model, self.name)
        started_s = time.perf_counter()
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._ask(*each, sampling)) for each in prompts]
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return Wave(wall_s=time.perf_counter() - started_s, requests=[t.result() for t in tasks])

    async def _ask(self, prompt: Prompt, repeat: int, sampling: dict[str, object]) -> SweepRequest:
        body = {"model": self.model, "messages": prompt.messages, **sampling}
        if self.name == PLAIN:
            body["speculation"] = False
        try:
            reply = structs.asdict(await self.server.chat(body))
        except ToolError as error:
            raise ToolError(f"{self.name} request for prompt '{prompt.name}': {error}") from error
        return SweepRequest(prompt=prompt.name, category=prompt.category, repeat=repeat, **reply)


async def run_sweep(
    settings: SweepSettings,
    datasets: Mapping[str | None, Sequence[Prompt]],
    api_key: str | None,
    keep: Callable[[Sweep], None],
) -> Sweep:
    """Hands `keep` the sweep so far after every cell."""
    async with (
        connect(settings.url, settings.timeout_s, api_key) as server,
        AsyncExitStack() as stack,
    ):
        model, peer_model = settings.model or (await server.models())[0], None
        arms, base = [Arm(PLAIN, server, model)], await server.base_of(model)
        if settings.policies and base != model:
            raise ToolError(f"{model} has no policy of its own; give --policy with --model {base}")
        if settings.policies:
            admin = await stack.enter_async_context(_as_admin(server, model))
            arms += [Arm(policy, server, model, admin) for policy in settings.policies]
        else:
            arms.append(Arm(SPECULATIVE, server, model))
        if settings.peer_url:
            peer = replace(server, url=settings.peer_url, api_key=None)  # the key is not its own
            peer_model = settings.peer_model or (await peer.models())[0]
            arms.append(Arm(PEER, peer, peer_model))

        settings = structs.replace(settings, model=model, peer_model=peer_model)
        sweep = Sweep(settings=settings, client=this_machine(), cells=[])
        for number, key in enumerate(grid := settings.grid, start=1):
            if len(grid) > 1:
                announce(f"cell {number} of {len(grid)}")
            prompts = datasets[key[0]][: settings.limit]
            sweep.cells.append(await _measure(arms, base, settings, key, prompts))
            keep(sweep)
    return sweep


async def _measure(
    arms: Sequence[Arm], base: str, settings: SweepSettings, key: CellKey, prompts: Sequence[Prompt]
) -> SweepCell:
    dataset, temperature, concurrency = key
    sampling, max_tokens = {"temperature": temperature, "seed": settings.seed}, settings.max_tokens
    for arm in arms:
        announce(f"warming up: {arm.name}")
        await arm.send([(prompts[0], 0)], max_tokens=min(max_tokens, _WARM_UP_TOKENS), **sampling)
    counters = _Counters(arms[0].server, base)
    await counters.read()

    # The policies share the target's counters, so with several each wave's part is read apart.
    reads_each_wave = len(settings.policies) > 1
    waves: dict[str, list[Wave]] = {arm.name: [] for arm in arms}
    plan = _plan_waves(prompts, settings.repeats, concurrency, settings.waves)
    for index, together in enumerate(plan):
        for arm in rotated(arms, index):
            announce(f"wave {index + 1} of {len(plan)}: {arm.name}")
            wave = await arm.send(together, max_tokens=max_tokens, **sampling)
            totals = await counters.read(arm.name) if arm.admin and reads_each_wave else None
            waves[arm.name].append(structs.replace(wave, totals=totals))
    if not reads_each_wave:
        await counters.read(arms[1].name)

    by_rejection = any(replica.verification == "rejection" for replica in counters.replicas)
    return SweepCell(
        dataset=dataset,
        temperature=temperature,
        concurrency=concurrency,
        samples_by_rejection=temperature > 0 and by_rejection,
        on_gpu=any(replica.device == "cuda" for replica in counters.replicas),
        emulated=any(replica.device == "emulated" for replica in counters.replicas),
        rounds={} if counters.trouble else counters.rounds,
        notes=[f"No throughput equation: {counters.trouble}."] if counters.trouble else [],
        arms=waves,
    )


def _plan_waves(
    prompts: Sequence[Prompt], repeats: int, concurrency: int, most: int | None
) -> list[list[_Repeat]]:
    """Further repeats fill the last wave, so that each has the concurrency."""
    if most is not None:  # datasets come sorted by task, so their start would measure one task
        tasks = grouped(prompts, lambda prompt: prompt.category).values()
        prompts = [prompt for turn in zip_longest(*tasks) for prompt in turn if prompt]
    waves = math.ceil(len(prompts) * repeats / concurrency)
    repeated = ((prompt, repeat) for repeat in count() for prompt in prompts)
    return [list(islice(repeated, concurrency)) for _ in range(min(waves, most or waves))]


@asynccontextmanager
async def _as_admin(server: Server, model: str) -> AsyncIterator[Server]:
    """For changing the model's policy. It puts the earlier one back."""
    if os.environ.get(ADMIN_KEY_ENV, "").strip():
        server = replace(server, api_key=read_key(ADMIN_KEY_ENV))
    overrides = (await server.status()).overrides
    if overrides.paused or model in overrides.paused_models:
        raise ToolError(f"speculation is paused for {model}; run `spectre resume` first")
    earlier = overrides.policies.get(model)  # None is the config's
    try:
        await server.set_policy(model, earlier)  # changes nothing, and proves the way back
    except ToolError as error:
        hint = f"--policy takes the admin key, if the fleet has one, from {ADMIN_KEY_ENV}"
        raise ToolError(f"{error} ({hint})") from error

    cause = ""
    try:
        yield server
    except ToolError as error:
        cause = f"{error}; then "
        raise
    finally:
        try:
            await server.set_policy(model, earlier)
        except ToolError as error:
            command = ["spectre", "policy", model, earlier or "configured", "--url", server.url]
            raise ToolError(
                f"{cause}the policy was not restored: {error}; run `{shlex.join(command)}`"
            ) from error


class _Counters:
    """Credits the growth of a model's counters to the arm that ran since the last reading."""

    def __init__(self, server: Server, model: str) -> None:
        self._server, self._model = server, model
        self._totals: dict[str, Totals] = {}
        self.rounds: dict[str, Rounds] = {}
        self.replicas: list[ReplicaStatus] = []  # as last seen
        self.trouble: str | None = None

    async def read(self, arm: str = "") -> Totals | None:
        """The growth; None for a server with no such status, and from the first trouble on."""
        if self.trouble:
            return None
        before, after = self.replicas, await self._settled()
        self.replicas = after or before
        if (growth := totals_between(before, after)) is None:
            self.trouble = self.trouble or "a replica left or restarted during the run"
        if self.trouble or not (arm and after):
            return None
        self._totals[arm] = summed(Totals, [self._totals.get(arm), growth])
        if rounds := rounds_of(after, self._totals[arm]):
            self.rounds[arm] = rounds
        return growth

    async def _settled(self) -> list[ReplicaStatus]:
        replicas: list[ReplicaStatus] = []
        for _ in range(_MAX_READS):
            await asyncio.sleep(STALE_S if replicas else 0)
            try:
                previous, status = replicas, await self._server.status()
            except ToolError:
                return []
            replicas = [replica for replica in status.replicas if replica.model == self._model]
            is_still = previous and totals_between(previous, replicas) == Totals()
            if not replicas or (is_still and not any(replica.running for replica in replicas)):
                return replicas
        self.trouble = "the model never went idle, so it has other users"
        return replicas
