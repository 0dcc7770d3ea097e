"""The default pair against llama.cpp's server at one width, each with the machine to itself.

With no fleet: python -m benchmarks.peer FOLDER WIDTH TUNING.jsonl PROMPTS.jsonl BRIEF.jsonl

FOLDER has `llama-server`, and SmolLM2 as 1.7B.gguf, 1.7B-Q8_0.gguf, 1.7B-Q4_0.gguf and
135M-Q8_0.gguf. The peer's fastest setting is found on TUNING. One request at a time asks PROMPTS,
and larger waves BRIEF. The servers take turns in the order ours, theirs, theirs, ours.
"""

import argparse
import asyncio
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import httpx2
import yaml

from benchmarks.driver import TAIL, TARGET, URL, Driver, decode_speed
from spectre_ray.config.machine import usable_cores
from spectre_ray.tools.bench.record import PEER, PLAIN, Wave
from spectre_ray.tools.bench.sweep import Arm
from spectre_ray.tools.client import Server
from spectre_ray.tools.completions import decode_work
from spectre_ray.tools.measurement import rotated, speed_up_interval, spell
from spectre_ray.tools.prompts import Prompt, load_dataset

WIDTHS = {"F16": ("none", "1.7B"), "Q8_0": ("w8a8", "1.7B-Q8_0"), "Q4_0": ("w4a8", "1.7B-Q4_0")}
DRAFTS = [(2, 0.0), (3, 0.0), (7, 0.3), (7, 0.6)]  # the peer's longest draft, and least confidence
WAVES = {1: (10, 48), 4: (4, 32), 16: (2, 32)}  # by requests: how many, and an answer's tokens
TUNING_PROMPTS, TUNING_TOKENS = 3, 40

Waves = dict[int, list[list[Prompt]]]
Results = dict[tuple[str, int], list[Wave]]


@asynccontextmanager
async def running(command: Sequence[object], server: Server, model: str) -> AsyncIterator[None]:
    """From its first answer."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = await asyncio.create_subprocess_exec(*map(str, command), **quiet)  # type: ignore[arg-type]
    body = {"model": model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8}
    try:
        while True:
            assert process.returncode is None, f"{command[0]} has stopped"
            with suppress(httpx2.HTTPError):
                (await server.http.post(f"{URL}/v1/chat/completions", json=body)).raise_for_status()
                break
            await asyncio.sleep(1)
        yield
    finally:
        process.terminate()
        await process.wait()


def peer_command(
    options: argparse.Namespace, requests: int, draft: tuple[int, float] | None
) -> list[object]:
    folder, address = options.folder, httpx2.URL(URL)
    command = [
        folder / "llama-server",
        "-m",
        folder / f"{WIDTHS[options.width][1]}.gguf",
        "-t",
        usable_cores(),
    ]
    command += ["--offline", "--host", address.host, "--port", address.port]
    command += ["-np", requests, "-c", 512 * requests]
    if draft:
        command += ["-md", folder / "135M-Q8_0.gguf", "--spec-type", "ngram-simple,draft-simple"]
        command += ["--spec-draft-n-max", draft[0], "--spec-draft-p-min", draft[1]]
    return command


async def send(arm: Arm, prompts: Sequence[Prompt], tokens: int) -> Wave:
    return await arm.send([(each, 0) for each in prompts], max_tokens=tokens, temperature=0, seed=0)


async def tune(options: argparse.Namespace, server: Server) -> tuple[int, float] | None:
    prompts, speeds = load_dataset(options.tuning), {}
    prompts = sorted(prompts, key=lambda each: len(str(each.messages)))[: 2 * TUNING_PROMPTS : 2]
    for draft in (None, *DRAFTS):
        async with running(peer_command(options, 1, draft), server, PEER):
            waves = [await send(Arm(PEER, server, PEER), [each], TUNING_TOKENS) for each in prompts]
        speeds[draft] = decode_speed([reply for wave in waves for reply in wave.requests])
    print("The peer's decode tokens/s by its draft:", {k: round(v, 1) for k, v in speeds.items()})
    return max(speeds, key=speeds.__getitem__)


async def our_turn(
    options: argparse.Namespace, driver: Driver, waves: Waves, results: Results
) -> None:
    models = [
        {"name": name, "source": f"HuggingFaceTB/SmolLM2-{size}-Instruct", "quantization": rounding}
        for name, size, rounding in (
            (TARGET, "1.7B", WIDTHS[options.width][0]),
            (TAIL, "135M", "none"),
        )
    ]
    application = {"import_path": "spectre_ray:build_fleet", "args": {"models": models}}
    arms = [Arm(name, driver.server, TARGET) for name in ("auto", PLAIN)]
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        yaml.safe_dump({"http_options": {"host": "127.0.0.1"}, "applications": [application]}, file)
        async with running(
            [sys.executable, "-m", "spectre_ray.cli", "serve", file.name], driver.server, TARGET
        ):
            await driver.set_policy(TARGET, "auto")
            await send(
                arms[0], load_dataset(options.tuning)[:1], TUNING_TOKENS
            )  # to learn its costs
            for requests, each in waves.items():
                for index, prompts in enumerate(each):
                    for arm in rotated(arms, index):
                        results[arm.name, requests].append(
                            await send(arm, prompts, WAVES[requests][1])
                        )


async def main(options: argparse.Namespace) -> None:
    driver, results = Driver(), defaultdict[tuple[str, int], list[Wave]](list)
    server, halves = driver.server, [_half(options, half) for half in (0, 1)]
    best = await tune(options, server)
    await our_turn(options, driver, halves[0], results)
    for requests in options.requests:
        _, tokens = WAVES[requests]
        # It runs without its drafter too, and for each figure the faster counts.
        for draft in dict.fromkeys([best, None]):
            async with running(peer_command(options, requests, draft), server, PEER):
                for prompts in (wave for half in halves for wave in half[requests]):
                    results[f"peer {draft}", requests].append(
                        await send(Arm(PEER, server, PEER), prompts, tokens)
                    )
    await our_turn(options, driver, halves[1], results)
    report(results)


def _half(options: argparse.Namespace, half: int) -> Waves:
    waves: Waves = {}
    for requests in options.requests:
        count, _ = WAVES[requests]
        prompts = load_dataset(options.prompts if requests == 1 else options.brief)
        spread = prompts[:: len(prompts) // (count * requests)]
        waves[requests] = [spread[wave::count][:requests] for wave in range(half, count, 2)]
    return waves


MEASURES: dict[str, Callable[[Wave], tuple[int, float]]] = {
    "decode": lambda wave: decode_work(wave.requests),
    "prefill": lambda wave: (wave.requests[0].prompt_tokens or 0, wave.requests[0].ttft_s or 0),
    "end to end": lambda wave: (sum(r.completion_tokens for r in wave.requests), wave.wall_s),
}


def report(results: Results) -> None:
    for requests in sorted({count for _, count in results}):
        arms = {name: waves for (name, count), waves in results.items() if count == requests}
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
    asyncio.run(main(parser.parse_args()))
