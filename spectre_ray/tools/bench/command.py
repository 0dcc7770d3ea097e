"""The `spectre bench` command: runs a sweep or traffic, or reports on a saved run."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

import msgspec
import typer
from rich.console import Console

from spectre_ray.tools.bench import flags, options, saved
from spectre_ray.tools.bench.client import root_url
from spectre_ray.tools.bench.dataset import load_dataset
from spectre_ray.tools.bench.errors import BenchError
from spectre_ray.tools.bench.files import Outputs
from spectre_ray.tools.bench.modes import Mode, mode_of
from spectre_ray.tools.bench.output import Output
from spectre_ray.tools.bench.prompts import BUILT_IN, Prompt
from spectre_ray.tools.bench.render import say
from spectre_ray.tools.bench.result import Result, Settings
from spectre_ray.tools.bench.run import run
from spectre_ray.tools.bench.text import printable
from spectre_ray.tools.bench.traffic.command import bench_traffic
from spectre_ray.tools.bench.traffic.options import Options


def bench(
    context: typer.Context,
    url: flags.Url = "http://127.0.0.1:8000",
    model: flags.Model = None,
    dataset: flags.Dataset = None,
    temperature: flags.Temperature = None,
    max_tokens: flags.MaxTokens = None,
    seed: flags.Seed = 0,
    api_key_env: flags.ApiKeyEnv = None,
    timeout: flags.Timeout = 600.0,
    policy: flags.Policy = None,
    concurrency: flags.Concurrency = None,
    limit: flags.Limit = None,
    waves: flags.Waves = None,
    repeats: flags.Repeats = 1,
    peer_url: flags.PeerUrl = None,
    peer_model: flags.PeerModel = None,
    rate: flags.Rate = None,
    ramp: flags.Ramp = None,
    trace: flags.Trace = None,
    duration: flags.Duration = None,
    burst: flags.Burst = None,
    models: flags.Models = None,
    zipf: flags.Zipf = None,
    prompt_tokens: flags.PromptTokens = None,
    no_speculation: flags.NoSpeculation = False,
    cooldown: flags.Cooldown = 0.0,
    max_in_flight: flags.MaxInFlight = 256,
    start: flags.Start = 0.0,
    time_scale: flags.TimeScale = 1.0,
    length_scale: flags.LengthScale = 1.0,
    sample: flags.Sample = 1.0,
    target_first_token: flags.TargetFirstToken = None,
    target_per_token: flags.TargetPerToken = None,
    target_share: flags.TargetShare = None,
    price: flags.Price = None,
    label: flags.Label = None,
    against: flags.Against = None,
    json_path: flags.Json = None,
    markdown: flags.Markdown = None,
    plots: flags.Plots = None,
    force: flags.Force = False,
    source: flags.Source = None,
) -> None:
    """Measure a server with speculation on and off, or a fleet under open-loop traffic.

    With --rate, --ramp or --trace it sends traffic; otherwise it runs a sweep.
    """
    values = dict(locals())
    stderr = Console(stderr=True)
    try:
        if mode_of(context, source) not in (Mode.SWEEP, Mode.SAVED_SWEEP):
            bench_traffic(msgspec.convert(values, Options), stderr)
            return
        if source:
            result = saved.load(source)
            outputs = Outputs({source: "the result"}, force)
            output = Output(outputs, json_path, markdown, plots, result.places)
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
                max_tokens=max_tokens or options.MAX_TOKENS,
                seed=seed,
                repeats=repeats,
                timeout_s=timeout,
            )
            options.check(settings)
            outputs = Outputs(dict.fromkeys(paths.values(), "the dataset"), force)
            output = Output(outputs, json_path, markdown, plots, settings.grid)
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
    keys = options.read_keys(api_key_env, bool(settings.policies))
    datasets: dict[str | None, Sequence[Prompt]] = {
        name: (load_dataset(paths[name]) if name else BUILT_IN)[: settings.limit]
        for name in settings.datasets
    }
    # Plain lines, not an animation, which would take processor time from a local server.
    return asyncio.run(
        run(settings, datasets, keys, lambda step: say(stderr, step, "dim"), output.keep)
    )
