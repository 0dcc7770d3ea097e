"""What serving costs against the bare engine: the request's path, and Ray's idle work.

Serve serve_configs/fleet.yaml, then: python -m benchmarks.overhead PROMPTS.jsonl PID
PID is that `spectre serve`. It and its children are suspended for a second or two at a time.
"""

import asyncio
import contextlib
import sys
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

import psutil

from benchmarks.bare import Decoded, Models, Solo, compare
from benchmarks.driver import TARGET, Driver
from spectre_ray.controller.policy import Policy
from spectre_ray.tools.measurement import rotated
from spectre_ray.tools.prompts import load_dataset

PROMPTS, TOKENS = 8, 24
BURSTS, BURST_TOKENS = 12, 6  # short, or health checks would take the fleet for dead


@contextlib.contextmanager
def suspended(root: psutil.Process) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for process in (root, *root.children(recursive=True)):
            process.suspend()
            stack.callback(process.resume)
        yield


async def main(path: Path, fleet: psutil.Process) -> None:
    driver, models, prompts = Driver(), Models(), load_dataset(path)
    pairs = {
        True: Solo(models.target(), models.drafter(), Policy.AUTO),
        False: Solo(models.target(), None, Policy.OFF),
    }
    results: dict[object, list[Decoded]] = defaultdict(list)
    arms = [(speculates, served) for speculates in pairs for served in (False, True)]
    for index, prompt in enumerate(prompts[:PROMPTS]):
        for speculates, served in rotated(arms, index):
            if served:
                reply = await driver.ask(TARGET, prompt, TOKENS, speculation=speculates)
                decoded = Decoded(reply.decode_tokens, reply.decode_s)
            else:
                decoded = pairs[speculates].decode(models.encode(prompt), TOKENS)
            results[speculates, served].append(decoded)
    for speculates, name in ((False, "plain"), (True, "auto")):
        ratio = compare(results[speculates, False], results[speculates, True])
        print(f"Over HTTP, {name}: {ratio} of the bare engine beside an idle fleet")

    async def bare() -> Decoded:
        return pairs[False].decode([1], BURST_TOKENS)

    print(f"Bare, beside an idle fleet: {await beside(fleet, bare)} of alone")


async def beside(fleet: psutil.Process, decode: Callable[[], Awaitable[Decoded]]) -> str:
    results: dict[bool, list[Decoded]] = {False: [], True: []}
    for index in range(BURSTS):
        for is_alone in rotated([False, True], index):
            await asyncio.sleep(1)  # for Ray to work off what a suspension held back
            with suspended(fleet) if is_alone else contextlib.nullcontext():
                results[is_alone].append(await decode())
    return compare(results[True], results[False])


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]), psutil.Process(int(sys.argv[2]))))
