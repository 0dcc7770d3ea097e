"""The default pair against llama.cpp's server at one width, each with the machine to itself.

With no fleet: python -m benchmarks.peer FOLDER WIDTH TUNING.jsonl PROMPTS.jsonl BRIEF.jsonl

FOLDER has `llama-server`, and SmolLM2 as 1.7B.gguf, 1.7B-Q8_0.gguf, 1.7B-Q4_0.gguf and
135M-Q8_0.gguf. The peer's fastest setting is found on TUNING. One request at a time asks PROMPTS,
and larger waves BRIEF. The servers take turns wave by wave, since a shared host's memory speed
drifts within minutes. Every process of ours is frozen during the peer's turns.
"""

import argparse
import asyncio
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path

import httpx2
import psutil
import yaml

from benchmarks.driver import TAIL, TARGET, Driver, decode_speed, drafters
from spectre_ray.config.machine import usable_cores
from spectre_ray.tools.bench.record import PEER, PLAIN, Wave
from spectre_ray.tools.bench.sweep import Arm
from spectre_ray.tools.client import Server
from spectre_ray.tools.completions import Completion, decode_work
from spectre_ray.tools.measurement import rotated, speed_up_interval, spell
from spectre_ray.tools.prompts import Prompt, load_dataset

WIDTHS = {"F16": ("none", "1.7B"), "Q8_0": ("w8a8", "1.7B-Q8_0"), "Q4_0": ("w4a8", "1.7B-Q4_0")}
DRAFTS = [(2, 0.0), (3, 0.0), (7, 0.3), (7, 0.6)]  # the peer's longest draft, and least confidence
WAVES = {1: (10, 48), 4: (4, 32), 16: (2, 32)}  # by requests: how many, and an answer's tokens
TUNING_PROMPTS, TUNING_TOKENS = 3, 40

PEER_PORT = 8090
THAW_S = 3.0  # for Ray's overdue work, and for the router to hear from its replicas

Draft = tuple[float, ...] | None


@asynccontextmanager
async def running(
    command: Sequence[object], server: Server, model: str
) -> AsyncIterator[psutil.Process]:
    """From its first answer."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = await asyncio.create_subprocess_exec(*map(str, command), **quiet)  # type: ignore[arg-type]
    body = {"model": model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8}
    try:
        while True:
            assert process.returncode is None, f"{command[0]} has stopped"
            with suppress(httpx2.HTTPError):
                (
                    await server.http.post(f"{server.url}/v1/chat/completions", json=body)
                ).raise_for_status()
                break
            await asyncio.sleep(1)
        yield psutil.Process(process.pid)
    finally:
        process.terminate()
        await process.wait()


@contextmanager
def frozen(fleet: psutil.Process) -> Iterator[None]:
    family = [fleet, *fleet.children(recursive=True)]
    try:
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        yield
    finally:
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.resume()


@asynccontextmanager
async def peer(
    options: argparse.Namespace, requests: int, draft: Draft, port: int
) -> AsyncIterator[Arm]:
    """It takes no processor time while it is idle."""
    folder, server = options.folder, Driver(f"http://127.0.0.1:{port}").server
    command = [
        folder / "llama-server",
        "-m",
        folder / f"{WIDTHS[options.width][1]}.gguf",
        "-t",
        usable_cores(),
    ]
    command += ["--offline", "--host", "127.0.0.1", "--port", port]
    command += ["-np", requests, "-c", 512 * requests]
    if draft:
        command += ["-md", folder / "135M-Q8_0.gguf", "--spec-type", "ngram-simple,draft-simple"]
        command += ["--spec-draft-n-max", int(draft[0]), "--spec-draft-p-min", draft[1]]
    async with running(command, server, PEER):
        yield Arm(PEER, server, PEER)


async def send(arm: Arm, prompts: Sequence[Prompt], tokens: int) -> Wave:
    return await arm.send([(each, 0) for each in prompts], max_tokens=tokens, temperature=0, seed=0)


async def tune(options: argparse.Namespace) -> Draft:
    prompts = sorted(load_dataset(options.tuning), key=lambda each: len(str(each.messages)))
    replies = defaultdict[Draft, list[Completion]](list)
    async with AsyncExitStack() as stack:
        arms = [
            (draft, await stack.enter_async_context(peer(options, 1, draft, port)))
            for port, draft in enumerate(DRAFTS, PEER_PORT)
        ]
        for index, prompt in enumerate(prompts[: 2 * TUNING_PROMPTS : 2]):
            for draft, arm in rotated(arms, index):
                replies[draft] += (await send(arm, [prompt], TUNING_TOKENS)).requests
    speeds = {draft: decode_speed(each) for draft, each in replies.items()}
    print("The peer's decode tokens/s by its draft:", {k: round(v, 1) for k, v in speeds.items()})
    return max(speeds, key=speeds.__getitem__)


@asynccontextmanager
async def our_fleet(options: argparse.Namespace, driver: Driver) -> AsyncIterator[psutil.Process]:
    models = [
        {"name": name, "source": f"HuggingFaceTB/SmolLM2-{size}-Instruct", "quantization": rounding}
        for name, size, rounding in (
            (TARGET, "1.7B", WIDTHS[options.width][0]),
            (TAIL, "135M", "none"),
        )
    ]
    application = {"import_path": "spectre_ray:build_fleet", "args": {"models": models}}
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        yaml.safe_dump({"http_options": {"host": "127.0.0.1"}, "applications": [application]}, file)
        command = [sys.executable, "-m", "spectre_ray.cli", "serve", file.name]
        async with running(command, driver.server, TARGET) as fleet:
            await driver.set_policy(TARGET, "auto")
            yield fleet


async def main(options: argparse.Namespace) -> None:
    driver, best = Driver(), tuple(options.draft) if options.draft else await tune(options)
    ours = [(name, Arm(name, driver.server, TARGET)) for name in ("auto", PLAIN)]
    async with our_fleet(options, driver) as fleet:
        await send(ours[0][1], load_dataset(options.tuning)[:1], TUNING_TOKENS)  # to learn costs
        for requests in options.requests:
            results, (count, tokens) = defaultdict[str, list[Wave]](list), WAVES[requests]
            prompts = load_dataset(options.prompts if requests == 1 else options.brief)
            spread = prompts[:: len(prompts) // (count * requests)]
            async with AsyncExitStack() as stack:
                # It runs without its drafter too, and for each figure the faster counts.
                theirs = [
                    (f"peer {d}", await stack.enter_async_context(peer(options, requests, d, port)))
                    for port, d in enumerate([best, None], PEER_PORT)
                ]
                for index in range(count):
                    wave = spread[index::count][:requests]
                    with frozen(fleet):
                        for name, arm in rotated(theirs, index):
                            results[name].append(await send(arm, wave, tokens))
                    await asyncio.sleep(THAW_S)
                    await driver.until(lambda status: drafters(status, TARGET))
                    for name, arm in rotated(ours, index):
                        results[name].append(await send(arm, wave, tokens))
            report(requests, results)


MEASURES: dict[str, Callable[[Wave], tuple[int, float]]] = {
    "decode": lambda wave: decode_work(wave.requests),
    "prefill": lambda wave: (wave.requests[0].prompt_tokens or 0, wave.requests[0].ttft_s or 0),
    "end to end": lambda wave: (sum(r.completion_tokens for r in wave.requests), wave.wall_s),
}


def report(requests: int, arms: dict[str, list[Wave]]) -> None:
    texts = [[r.text for wave in arms[name] for r in wave.requests] for name in ("auto", PLAIN)]
    assert texts[0] == texts[1], "speculation changed an answer"
    for title, measure in MEASURES.items():
        if title == "prefill" and requests > 1:
            continue
        work = {name: list(map(measure, waves)) for name, waves in arms.items()}
        speeds = {k: sum(n for n, _ in v) / sum(s for _, s in v) for k, v in work.items()}
        peer = max((name for name in work if name.startswith("peer")), key=speeds.__getitem__)
        ratios = (
            f"over {base} {speeds['auto'] / speeds[base]:.2f} "
            + spell(speed_up_interval(work[base], work["auto"]), ".2f")
            for base in (PLAIN, peer)
        )
        listed = ", ".join(f"{name} {speed:.1f}" for name, speed in speeds.items())
        print(f"{requests} at once, {title} tokens/s: {listed}; auto {', '.join(ratios)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("width", choices=WIDTHS)
    for name in ("tuning", "prompts", "brief"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--requests", type=int, nargs="+", choices=WAVES, default=list(WAVES))
    parser.add_argument("--draft", type=float, nargs=2, help="the peer's setting, if it is known")
    asyncio.run(main(parser.parse_args()))
