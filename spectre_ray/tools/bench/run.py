"""Runs a sweep cell by cell, interleaving the arms so that drift in the machine hits them all."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import partial

from msgspec import structs

from spectre_ray.tools.bench.arm import Arm, Sampling
from spectre_ray.tools.bench.client import Server, open_http
from spectre_ray.tools.bench.equation import Rounds, rounds_of, total
from spectre_ray.tools.bench.fleet import Counters
from spectre_ray.tools.bench.machine import this_machine
from spectre_ray.tools.bench.policy import switching
from spectre_ray.tools.bench.prompts import Prompt
from spectre_ray.tools.bench.result import PEER, PLAIN, SPECULATIVE, Cell, Result, Settings, Wave
from spectre_ray.tools.bench.waves import plan_waves, rotated

WARM_UP_TOKENS = 32


@dataclass(frozen=True, repr=False)
class Keys:
    api: str | None
    admin: str | None


async def run(
    settings: Settings,
    datasets: Mapping[str | None, Sequence[Prompt]],
    keys: Keys,
    announce: Callable[[str], None],
    keep: Callable[[Result], None],
) -> Result:
    """Hand `keep` the result so far after every cell."""
    async with open_http() as http, AsyncExitStack() as stack:
        server = Server(http, settings.url, settings.timeout_s, keys.api)
        model = settings.model or await server.first_model()
        settings = structs.replace(settings, model=model)
        arms = [Arm(PLAIN, server, model)]
        if settings.policies:
            admin = replace(server, api_key=keys.admin or keys.api)
            switch = await stack.enter_async_context(switching(admin, model))
            arms += [Arm(name, server, model, partial(switch, name)) for name in settings.policies]
        else:
            arms.append(Arm(SPECULATIVE, server, model))
        if settings.peer_url:
            # The keys belong to the server under test; the peer never sees them.
            peer = Server(http, settings.peer_url, settings.timeout_s)
            peer_model = settings.peer_model or await peer.first_model()
            settings = structs.replace(settings, peer_model=peer_model)
            arms.append(Arm(PEER, peer, peer_model))

        result = Result(settings=settings, client=this_machine(), cells=[])
        for dataset, temperature, concurrency in settings.grid:
            if settings.cells > 1:
                announce(f"cell {len(result.cells) + 1} of {settings.cells}")
            cell = await _measure(
                arms, settings, dataset, datasets[dataset], temperature, concurrency, announce
            )
            result.cells.append(cell)
            keep(result)
    return result


async def _measure(
    arms: Sequence[Arm],
    settings: Settings,
    dataset: str | None,
    prompts: Sequence[Prompt],
    temperature: float,
    concurrency: int,
    announce: Callable[[str], None],
) -> Cell:
    sampling = Sampling(settings.max_tokens, temperature, settings.seed)
    brief = structs.replace(sampling, max_tokens=min(settings.max_tokens, WARM_UP_TOKENS))
    for arm in arms:
        announce(f"warming up: {arm.name}")
        await arm.send([(prompts[0], 0)], brief)
    counters = Counters(arms[0].server, arms[0].model)
    await counters.growth()

    # The policies share the target's counters, so with several each wave's part is read apart.
    reads_each_wave = len(settings.policies) > 1
    waves: dict[str, list[Wave]] = {arm.name: [] for arm in arms}
    rounds: dict[str, Rounds | None] = {}
    plan = plan_waves(prompts, settings.repeats, concurrency, settings.waves)
    for index, jobs in enumerate(plan):
        for arm in rotated(arms, index):
            announce(f"wave {index + 1} of {len(plan)}: {arm.name}")
            waves[arm.name].append(wave := await arm.send(jobs, sampling))
            if arm.speculates and reads_each_wave:
                waves[arm.name][-1] = structs.replace(wave, totals=await counters.growth())
                counted = total(wave.totals for wave in waves[arm.name])
                rounds[arm.name] = rounds_of(counters.replicas, counted)
    if not reads_each_wave:
        counted = total([await counters.growth()])
        rounds = {arm.name: rounds_of(counters.replicas, counted) for arm in arms if arm.speculates}

    by_rejection = any(replica.verification == "rejection" for replica in counters.replicas)
    return Cell(
        dataset=dataset,
        temperature=temperature,
        concurrency=concurrency,
        samples_by_rejection=temperature > 0 and by_rejection,
        on_gpu=any(replica.device == "cuda" for replica in counters.replicas),
        emulated=any(replica.device == "emulated" for replica in counters.replicas),
        rounds={arm: found for arm, found in rounds.items() if found and not counters.trouble},
        notes=[f"No throughput equation: {counters.trouble}."] if counters.trouble else [],
        arms=waves,
    )
