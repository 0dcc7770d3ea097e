"""Runs the jobs of one request side by side, and merges their outputs."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing

from msgspec.structs import replace

from spectre_ray.api.job import Job
from spectre_ray.engine.request import Output

MAX_JOBS_AT_ONCE = 16
"""So that one request cannot fill a model's queue, however many choices it has."""

RunJob = Callable[[Job], AsyncGenerator[Output, None]]


async def run_choices(jobs: Sequence[Job], run: RunJob) -> AsyncGenerator[tuple[int, Output], None]:
    """Yields (choice index, output).

    The first job stands for the request at admission: the rest wait for room rather than fail.
    They start once it is taken or, if they have its prompt, once that is in the prefix cache.
    Any job's failure ends them all.
    """
    if len(jobs) == 1:  # as most are, and it needs no task or queue
        async with aclosing(run(jobs[0])) as outputs:
            async for output in outputs:
                yield 0, output
        return

    arrivals: asyncio.Queue[tuple[int, Output] | Exception] = asyncio.Queue(MAX_JOBS_AT_ONCE)
    todo, workers = iter(enumerate(jobs)), list[asyncio.Task[None]]()

    async def work() -> None:
        try:
            for index, job in todo:
                async with aclosing(run(replace(job, is_admitted=index > 0))) as outputs:
                    async for output in outputs:
                        await arrivals.put((index, output))
        except Exception as error:
            await arrivals.put(error)

    unfinished = len(jobs)
    try:
        workers.append(asyncio.create_task(work()))
        while unfinished:
            arrival = await arrivals.get()
            if isinstance(arrival, Exception):
                raise arrival
            output = arrival[1]
            if output.tokens or output.finish_reason or not _have_one_prompt(jobs):
                while len(workers) < min(len(jobs), MAX_JOBS_AT_ONCE):
                    workers.append(asyncio.create_task(work()))
            unfinished -= output.finish_reason is not None
            yield arrival
    finally:
        for worker in workers:
            worker.cancel()


async def until_admitted(
    jobs: Sequence[Job], arrivals: AsyncGenerator[tuple[int, Output], None]
) -> list[tuple[int, Output]]:
    """What arrives until a replica has taken each of the first prompts, or has refused one."""
    untaken = set(range(1 if _have_one_prompt(jobs) else min(len(jobs), MAX_JOBS_AT_ONCE)))
    early = []
    while untaken:
        early.append(await anext(arrivals))
        untaken.discard(early[-1][0])
    return early


def _have_one_prompt(jobs: Sequence[Job]) -> bool:
    return jobs[0].prompt is jobs[-1].prompt
