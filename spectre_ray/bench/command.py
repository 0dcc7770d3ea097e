"""The `spectre bench` command: declares its options, runs the sweep and sets the exit status."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from typer import Option

from spectre_ray.bench import options, saved
from spectre_ray.bench.client import root_url
from spectre_ray.bench.dataset import load_dataset
from spectre_ray.bench.errors import BenchError
from spectre_ray.bench.output import Output
from spectre_ray.bench.prompts import BUILT_IN, Prompt
from spectre_ray.bench.render import say
from spectre_ray.bench.result import Result, Settings
from spectre_ray.bench.run import run
from spectre_ray.bench.text import printable

_SEVERAL = "Repeat it, or separate values with commas."
_NEED_NO_RUN = ("source", "json_path", "markdown", "plots")


def bench(
    context: typer.Context,
    url: Annotated[str, Option(help="The server, with or without /v1.")] = "http://127.0.0.1:8000",
    model: Annotated[str | None, Option(help="Default: the first that the server lists.")] = None,
    policy: Annotated[
        list[str] | None, Option(help=f"An arm each; default: the model's own. {_SEVERAL}")
    ] = None,
    dataset: Annotated[
        list[Path] | None,
        Option(help="JSON Lines with turns, prompt or messages; up to 64 MiB. May be repeated."),
    ] = None,
    concurrency: Annotated[
        list[str] | None, Option(help=f"Requests sent together; default 1. {_SEVERAL}")
    ] = None,
    temperature: Annotated[
        list[str] | None, Option(help=f"Default 0, which is greedy. {_SEVERAL}")
    ] = None,
    limit: Annotated[int | None, Option(min=1, help="Use only the first N prompts.")] = None,
    waves: Annotated[int | None, Option(min=1, help="Most waves in each cell.")] = None,
    max_tokens: Annotated[int, Option(min=1, help="Most tokens in an answer.")] = 96,
    seed: Annotated[int, Option(min=0, help="Seeds sampling and the bootstrap.")] = 0,
    repeats: Annotated[int, Option(min=1, help="Times each prompt runs on each arm.")] = 1,
    json_path: Annotated[
        Path | None, Option("--json", help="Write the samples here after every cell.")
    ] = None,
    markdown: Annotated[Path | None, Option(help="Write the tables here.")] = None,
    plots: Annotated[Path | None, Option(help="Write SVG plots into this folder.")] = None,
    source: Annotated[
        Path | None, Option("--from", help="Report on a file from --json instead of running.")
    ] = None,
    api_key_env: Annotated[
        str | None, Option(help="Name of the environment variable that holds the API key.")
    ] = None,
    timeout: Annotated[float, Option(help="Seconds allowed for one whole request.")] = 600.0,
    peer_url: Annotated[str | None, Option(help="Another server, run as one more arm.")] = None,
    peer_model: Annotated[str | None, Option(help="Default: the peer's first model.")] = None,
) -> None:
    """Measure a server with speculation on and off, and check that the texts match."""
    stderr, output = Console(stderr=True), Output(json_path, markdown, plots)
    try:
        if source:
            _refuse_run_options(context)
            result = saved.load(source)
            output.check({source: "the result"})
            output.keep(result)
        else:
            paths = {printable(str(path)): path for path in dataset or []}
            settings = Settings(
                url=root_url(url, "--url"),
                model=model,
                peer_url=root_url(peer_url, "--peer-url") if peer_url is not None else None,
                peer_model=peer_model,
                policies=options.words(policy),
                datasets=list(paths) or [None],
                temperatures=options.numbers("--temperature", temperature, float, 0.0),
                concurrencies=options.numbers("--concurrency", concurrency, int, 1),
                limit=limit,
                waves=waves,
                max_tokens=max_tokens,
                seed=seed,
                repeats=repeats,
                timeout_s=timeout,
            )
            result = _sweep(settings, paths, api_key_env, output, stderr)
        output.finish(result)
    except BenchError as error:
        say(stderr, f"error: {error}", "red")
        raise typer.Exit(1) from None


def _sweep(
    settings: Settings,
    paths: dict[str, Path],
    api_key_env: str | None,
    output: Output,
    stderr: Console,
) -> Result:
    options.check(settings)
    keys = options.read_keys(api_key_env, bool(settings.policies))
    datasets: dict[str | None, Sequence[Prompt]] = {
        name: (load_dataset(paths[name]) if name else BUILT_IN)[: settings.limit]
        for name in settings.datasets
    }
    output.check(dict.fromkeys(paths.values(), "the dataset"))
    # Plain lines, not an animation, which would take processor time from a local server.
    return asyncio.run(
        run(settings, datasets, keys, lambda step: say(stderr, step, "dim"), output.keep)
    )


def _refuse_run_options(context: typer.Context) -> None:
    for parameter in context.command.params:
        origin = context.get_parameter_source(parameter.name or "")
        if origin and origin.name == "COMMANDLINE" and parameter.name not in _NEED_NO_RUN:
            raise BenchError(f"--from runs nothing, so {parameter.opts[0]} has no effect; drop it")
