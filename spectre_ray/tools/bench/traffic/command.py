"""The traffic side of `spectre bench`: plans a run or opens a saved one, and reports on it."""

import asyncio
import signal
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

import typer
from msgspec import structs
from rich.console import Console

from spectre_ray.tools.bench.client import Server, open_http
from spectre_ray.tools.bench.dataset import load_dataset
from spectre_ray.tools.bench.errors import BenchError
from spectre_ray.tools.bench.files import Outputs
from spectre_ray.tools.bench.options import read_keys
from spectre_ray.tools.bench.prompts import BUILT_IN
from spectre_ray.tools.bench.render import say
from spectre_ray.tools.bench.traffic import saved
from spectre_ray.tools.bench.traffic.driver import Driver
from spectre_ray.tools.bench.traffic.figures import models_of
from spectre_ray.tools.bench.traffic.options import (
    Options,
    check,
    judged,
    parse_prices,
    settings_of,
)
from spectre_ray.tools.bench.traffic.output import PLOT_NAME, report
from spectre_ray.tools.bench.traffic.result import ANY_MODEL, Outcome, Run, Settings
from spectre_ray.tools.bench.traffic.schedule import Arrival, duration_of, fitted, schedule
from spectre_ray.tools.bench.traffic.texts import MAX_PROMPT_TOKENS, Texts
from spectre_ray.tools.bench.traffic.trace import Entry, load_trace

INTERRUPTED = 130
NAMES_SHOWN = 10


def bench_traffic(options: Options, stderr: Console) -> None:
    check(options)
    others = [saved.load(path) for path in options.against or []]
    inputs = [options.source, options.trace, *(options.dataset or []), *(options.against or [])]
    outputs = Outputs({path: "the input" for path in inputs if path}, options.force)
    if options.plots:
        outputs.claim_in("--plots", options.plots, [PLOT_NAME])
    outputs.claim("--json", options.json_path)
    outputs.claim("--markdown", options.markdown)
    if options.source:
        run = saved.load(options.source)
        _check_prices(options, [model for each in (run, *others) for model in models_of(each)])
        run = structs.replace(run, settings=judged(run.settings, options))
    else:
        run = asyncio.run(_measure(options, stderr))
    try:
        if options.json_path:
            outputs.write(options.json_path, saved.encode(run))
    finally:
        report([*others, run], outputs, options.markdown, options.plots)
    if run.cut and not options.source:
        raise typer.Exit(INTERRUPTED)
    if not (options.source or any(request.outcome is Outcome.OK for request in run.requests)):
        raise BenchError("no request was answered; see the failures above")


async def _measure(options: Options, stderr: Console) -> Run:
    settings, key = settings_of(options), read_keys(options.api_key_env, False).api
    trace = load_trace(options.trace, options.time_scale) if options.trace else []
    prompts = [prompt for path in options.dataset or [] for prompt in load_dataset(path)]
    texts = Texts(prompts or BUILT_IN, options.seed)
    async with open_http() as http:
        server = Server(http, settings.url or "", options.timeout, key)
        settings, arrivals = _plan(options, settings, trace, await server.models())
        duration_s = duration_of(settings.traffic, arrivals)
        say(stderr, f"sending {len(arrivals)} requests over {duration_s:.4g} s", "dim")
        _stop_on_sigterm()
        return await Driver(server, settings, texts, lambda s: say(stderr, s, "dim")).run(arrivals)


def _plan(
    options: Options, settings: Settings, trace: Sequence[Entry], listed: list[str]
) -> tuple[Settings, list[Arrival]]:
    traffic = fitted(settings.traffic, trace)
    _check_served("the list of models", traffic.models, listed, "use those")
    _check_prices(options, listed)
    if not traffic.models and not (trace and trace[0].model):
        traffic = structs.replace(traffic, models=listed)
    if options.zipf is not None and len(traffic.models) < 2:
        raise BenchError("--zipf has no effect unless --models lists two or more; drop it")
    arrivals = schedule(traffic, trace)
    way_out = "give --models to spread its requests over those"
    _check_served("the trace", (arrival.model for arrival in arrivals), listed, way_out)
    if (longest := max(arrival.prompt_tokens for arrival in arrivals)) > MAX_PROMPT_TOKENS:
        raise BenchError(
            f"a prompt has {longest:,} tokens; set --prompt-tokens to {MAX_PROMPT_TOKENS} or less"
        )
    return structs.replace(settings, traffic=traffic), arrivals


def _check_prices(options: Options, models: list[str]) -> None:
    priced = parse_prices(options.price or []).keys() - {ANY_MODEL}
    _check_served("--price", priced, dict.fromkeys(models), "price those")


def _check_served(what: str, names: Iterable[str], served: Collection[str], way_out: str) -> None:
    if unknown := set(names).difference(served):
        some = ", ".join(list(served)[:NAMES_SHOWN]) + (", ..." * (len(served) > NAMES_SHOWN))
        raise BenchError(f"{what} names {min(unknown)!r}, but the fleet has {some}; {way_out}")


def _stop_on_sigterm() -> None:
    """As Ctrl-C does, so that an evicted pod keeps its report. Only a main thread on Unix can."""
    if task := asyncio.current_task():
        with suppress(NotImplementedError, RuntimeError):
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
