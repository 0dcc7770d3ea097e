"""The `spectre bench` command: checks its options, runs the benchmark and sets the exit status."""

import asyncio
import math
import os
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from rich.console import Console
from typer import Option

from spectre_ray.bench.client import root_url
from spectre_ray.bench.dataset import load_dataset
from spectre_ray.bench.errors import BenchError
from spectre_ray.bench.machine import this_machine
from spectre_ray.bench.prompts import BUILT_IN
from spectre_ray.bench.render import describe, say, show
from spectre_ray.bench.report import Report, build_report
from spectre_ray.bench.run import Settings, run


def bench(
    url: Annotated[str, Option(help="The server, with or without /v1.")] = "http://127.0.0.1:8000",
    model: Annotated[str | None, Option(help="Default: the first that the server lists.")] = None,
    dataset: Annotated[
        Path | None, Option(help="JSON Lines with turns, prompt or messages; up to 64 MiB.")
    ] = None,
    limit: Annotated[int | None, Option(min=1, help="Use only the first N prompts.")] = None,
    max_tokens: Annotated[int, Option(min=1, help="Most tokens in an answer.")] = 96,
    concurrency: Annotated[int, Option(min=1, help="Requests sent together.")] = 1,
    temperature: Annotated[float, Option(min=0, help="0 is greedy.")] = 0.0,
    seed: Annotated[int, Option(min=0, help="Seeds sampling and the bootstrap.")] = 0,
    repeats: Annotated[int, Option(min=1, help="Times each prompt runs on each arm.")] = 1,
    json_path: Annotated[Path | None, Option("--json", help="Write the full report here.")] = None,
    api_key_env: Annotated[
        str | None, Option(help="Name of the environment variable that holds the API key.")
    ] = None,
    timeout: Annotated[float, Option(help="Seconds allowed for one whole request.")] = 600.0,
    peer_url: Annotated[str | None, Option(help="Another server, run as a third arm.")] = None,
    peer_model: Annotated[str | None, Option(help="Default: the peer's first model.")] = None,
) -> None:
    """Measure a server with speculation on and off, and check that the texts match."""
    stderr = Console(stderr=True)
    try:
        settings = Settings(
            url=root_url(url, "--url"),
            model=model,
            peer_url=root_url(peer_url, "--peer-url") if peer_url is not None else None,
            peer_model=peer_model,
            dataset=str(dataset) if dataset else None,
            limit=limit,
            max_tokens=max_tokens,
            concurrency=concurrency,
            temperature=temperature,
            seed=seed,
            repeats=repeats,
            timeout_s=timeout,
        )
        _check_settings(settings)
        api_key = _api_key(api_key_env) if api_key_env is not None else None
        prompts = (load_dataset(dataset) if dataset else BUILT_IN)[:limit]
        if json_path:
            _check_writable(json_path, dataset)
        # Plain lines, not an animation, which would take processor time from a local server.
        result = asyncio.run(run(settings, prompts, api_key, lambda step: say(stderr, step, "dim")))
        report = build_report(result, this_machine())
        show(Console(), report)
        if json_path:
            _write(json_path, report)
        _check_texts(report)
    except BenchError as error:
        say(stderr, f"error: {error}", "red")
        raise typer.Exit(1) from None


def _check_settings(settings: Settings) -> None:
    if not math.isfinite(settings.temperature):
        raise BenchError(f"--temperature is {settings.temperature}; use a number from 0 up")
    if not 0 < settings.timeout_s < math.inf:
        raise BenchError(f"--timeout is {settings.timeout_s:g}; use a positive number of seconds")
    if settings.peer_model and not settings.peer_url:
        raise BenchError("--peer-model needs --peer-url")


def _api_key(variable: str) -> str:
    # Neither message repeats the option's value, in case it was the key itself.
    key = os.environ.get(variable, "").strip()
    if not key:
        raise BenchError("--api-key-env names no variable that is set; give its name, not the key")
    if not (key.isascii() and key.isprintable()):
        raise BenchError("the key that --api-key-env names must be printable ASCII")
    return key


def _check_writable(path: Path, dataset: Path | None) -> None:
    """Fail before the run rather than after it, leaving the path as it was."""
    try:
        existed = os.path.lexists(path)
        if dataset and path.exists() and path.samefile(dataset):
            raise BenchError(f"--json would overwrite the dataset {path}; choose another file")
        path.open("ab").close()
        if not existed:
            path.unlink()
    except OSError as error:
        raise BenchError(f"cannot write {path}: {error.strerror}") from error


def _write(path: Path, report: Report) -> None:
    try:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
    except OSError as error:
        raise BenchError(f"cannot write {path}: {error.strerror}") from error


def _check_texts(report: Report) -> None:
    for arm, comparison in report.versus_plain.items():
        if comparison.must_match and comparison.mismatches:
            raise BenchError(
                f"speculation changed {len(comparison.mismatches)} of "
                f"{report.arms[arm].requests} texts; {describe(arm, comparison.mismatches[0])}"
            )
