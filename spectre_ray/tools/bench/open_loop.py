"""The traffic side of `spectre bench`: plans a run or judges a saved one, and reports on it."""

import asyncio
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from msgspec import structs

from spectre_ray.terminal import announce, printable
from spectre_ray.tools import ToolError
from spectre_ray.tools.bench.options import (
    LARGEST,
    MAX_TOKENS,
    BenchOptions,
    split_numbers,
    split_words,
)
from spectre_ray.tools.client import connect, read_key, root_url
from spectre_ray.tools.prompts import BUILT_IN, load_dataset
from spectre_ray.tools.report import ReportWriter, listed
from spectre_ray.tools.traffic.driver import OpenLoopDriver
from spectre_ray.tools.traffic.figures import encode_run
from spectre_ray.tools.traffic.plots import TRAFFIC_PLOT, draw_traffic
from spectre_ray.tools.traffic.prompt_maker import MAX_PROMPT_TOKENS, PromptMaker
from spectre_ray.tools.traffic.record import (
    ANY_MODEL,
    Outcome,
    RunSettings,
    TokenPrice,
    TrafficRun,
    load_run,
)
from spectre_ray.tools.traffic.schedule import (
    Arrival,
    Burst,
    Poisson,
    TraceReplay,
    Traffic,
    duration_of,
    fitted,
    schedule,
)
from spectre_ray.tools.traffic.tables import (
    compare_runs,
    describe_run,
    economics_table,
    model_table,
    service_table,
)
from spectre_ray.tools.traffic.trace import load_trace

_DURATION_S, _PROMPT_TOKENS = 60.0, 64


def bench_traffic(options: BenchOptions, saved: TrafficRun | None) -> None:
    others = [load_run(path) for path in options.against or []]
    files = options.claim_outputs([TRAFFIC_PLOT])
    if saved:
        _check_prices(options, [model for each in (saved, *others) for model in each.models])
        run = structs.replace(saved, settings=_judged(saved.settings, options))
    else:
        run = asyncio.run(_send_traffic(options))
    columns, report = compare_runs([*others, run]), ReportWriter()
    try:
        if options.json:
            files.write(options.json, encode_run(run))
    finally:
        report.say(map(describe_run, columns), "bold")
        report.show(service_table(columns), economics_table(columns), *map(model_table, columns))
        if options.markdown:
            files.write(options.markdown, report.markdown())
        if options.plots:
            files.write(options.plots / TRAFFIC_PLOT, draw_traffic(columns))
    if not saved and run.cut:
        raise KeyboardInterrupt
    if not (saved or any(request.outcome is Outcome.OK for request in run.requests)):
        raise ToolError("no request was answered; see the failures above")


async def _send_traffic(options: BenchOptions) -> TrafficRun:
    settings, key = _run_settings(options), read_key(options.api_key_env)
    trace = load_trace(options.trace, options.time_scale) if options.trace else []
    prompts = [prompt for path in options.dataset or [] for prompt in load_dataset(path)]
    maker = PromptMaker(prompts or BUILT_IN, options.seed)
    async with connect(settings.url or "", options.timeout, key) as server:
        settings, arrivals = _plan(options, settings, trace, await server.models())
        duration_s = duration_of(settings.traffic, arrivals)
        announce(f"sending {len(arrivals)} requests over {duration_s:.4g} s")
        return await OpenLoopDriver(server, settings, maker).run(arrivals)


def _plan(
    options: BenchOptions, settings: RunSettings, trace: Sequence[Arrival], served: list[str]
) -> tuple[RunSettings, list[Arrival]]:
    traffic = fitted(settings.traffic, trace)
    _check_served("the list of models", traffic.models, served, "use those")
    _check_prices(options, served)
    if not traffic.models and not (trace and trace[0].model):
        traffic = structs.replace(traffic, models=served)
    if options.zipf is not None and len(traffic.models) < 2:
        raise ToolError("--zipf has no effect unless --models lists two or more; drop it")
    arrivals = schedule(traffic, trace)
    way_out = "give --models to spread its requests over those"
    _check_served("the trace", (arrival.model for arrival in arrivals), served, way_out)
    if (longest := max(arrival.prompt_tokens for arrival in arrivals)) > MAX_PROMPT_TOKENS:
        raise ToolError(
            f"a prompt has {longest:,} tokens; set --prompt-tokens to {MAX_PROMPT_TOKENS} or less"
        )
    return structs.replace(settings, traffic=traffic), arrivals


def _check_prices(options: BenchOptions, models: list[str]) -> None:
    priced = _parse_prices(options.price or []).keys() - {ANY_MODEL}
    _check_served("--price", priced, dict.fromkeys(models), "price those")


def _check_served(what: str, names: Iterable[str], served: Collection[str], way_out: str) -> None:
    if unknown := set(names).difference(served):
        raise ToolError(
            f"{what} names {min(unknown)!r}, but the fleet has {listed(served)}; {way_out}"
        )


def _run_settings(options: BenchOptions) -> RunSettings:
    """The models are still to be resolved against the trace and the server."""
    temperature, *more = split_numbers("--temperature", options.temperature, float, 0.0)
    if more:
        raise ToolError("traffic has one --temperature; give a single number from 0 up")
    settings = RunSettings(
        label=printable(options.json.stem) if options.json else "this run",
        traffic=Traffic(
            source=_replay(options, options.trace) if options.trace else _poisson(options),
            models=[options.model] if options.model else split_words(options.models),
            zipf=1.0 if options.zipf is None else options.zipf,
            seed=options.seed,
        ),
        url=root_url(options.url, "--url"),
        datasets=[printable(str(path)) for path in options.dataset or []],
        temperature=temperature,
        speculation=not options.no_speculation,
        timeout_s=options.timeout,
        cooldown_s=options.cooldown,
        max_in_flight=options.max_in_flight,
    )
    return _judged(settings, options)


def _judged(settings: RunSettings, options: BenchOptions) -> RunSettings:
    """Apply the options that can also change after a run: its label, target and prices."""
    changes = {
        "first_token_s": options.target_first_token,
        "per_token_s": options.target_per_token,
        "share": options.target_share,
    }
    return structs.replace(
        settings,
        label=printable(options.label or settings.label),
        target=structs.replace(settings.target, **{k: v for k, v in changes.items() if v}),
        prices=settings.prices | _parse_prices(options.price or []),
    )


def _parse_prices(values: Sequence[str]) -> dict[str, TokenPrice]:
    prices = {}
    for value in values:
        model, _, amounts = value.rpartition("=")
        match _amounts(amounts, "/"):
            case [output]:
                price = TokenPrice(output=output)
            case [input_, output]:
                price = TokenPrice(input=input_, output=output)
            case _:
                raise ToolError(
                    f"--price is {value!r}; give the price of a million tokens "
                    "as MODEL=OUTPUT or MODEL=INPUT/OUTPUT, like big=0.5/3"
                )
        prices[model.strip() or ANY_MODEL] = price
    return prices


def _poisson(options: BenchOptions) -> Poisson:
    duration_s, rates = options.duration or _DURATION_S, [options.rate or 0.0]
    if options.ramp is not None and len(rates := _amounts(options.ramp, ",")) < 2:
        raise ToolError(f"--ramp is {options.ramp!r}; give two rates or more, like 0,4,0")
    return Poisson(
        rates=rates,
        duration_s=duration_s,
        bursts=[_burst(text, duration_s) for text in options.burst or []],
        prompt_tokens=options.prompt_tokens or _PROMPT_TOKENS,
        answer_tokens=options.max_tokens or MAX_TOKENS,
    )


def _replay(options: BenchOptions, trace: Path) -> TraceReplay:
    return TraceReplay(
        trace=printable(str(trace)),
        start_s=options.start,
        duration_s=options.duration,
        time_scale=options.time_scale,
        length_scale=options.length_scale,
        sample=options.sample,
        max_prompt_tokens=options.prompt_tokens,
        max_answer_tokens=options.max_tokens,
    )


def _burst(text: str, duration_s: float) -> Burst:
    numbers = _amounts(text, ":")
    if len(numbers) != 3 or not all(numbers[1:]):
        raise ToolError(f"--burst is {text!r}; give START:SECONDS:RATE, like 20:5:10")
    if numbers[0] >= duration_s:
        raise ToolError(f"--burst {text} starts after the {duration_s:g} s; raise --duration")
    return Burst(*numbers)


def _amounts(text: str, separator: str) -> list[float]:
    """Empty unless all are numbers from 0 up."""
    try:
        numbers = [float(word) for word in text.split(separator)]
    except ValueError:
        return []
    return numbers if all(0 <= number <= LARGEST for number in numbers) else []
