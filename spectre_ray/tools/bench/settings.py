"""Turns the options of `spectre bench` into the settings of a sweep or of traffic."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

import typer
from msgspec import structs

from spectre_ray.controller.policy import Policy
from spectre_ray.terminal import printable
from spectre_ray.tools import ToolError
from spectre_ray.tools.bench.options import LARGEST, BenchOptions
from spectre_ray.tools.bench.record import SweepSettings
from spectre_ray.tools.client import root_url
from spectre_ray.tools.report import listed
from spectre_ray.tools.traffic.prompt_maker import MAX_PROMPT_TOKENS
from spectre_ray.tools.traffic.record import ANY_MODEL, RunSettings, Slo, TokenPrice
from spectre_ray.tools.traffic.schedule import (
    Arrival,
    Burst,
    Poisson,
    TraceReplay,
    Traffic,
    fitted,
    schedule,
)

_DURATION_S, _PROMPT_TOKENS, _MAX_TOKENS = 60.0, 64, 96

_Number = TypeVar("_Number", int, float)


def dataset_paths(options: BenchOptions) -> dict[str, Path]:
    """By their names in a report."""
    return {printable(str(path)): path for path in options.dataset or []}


def sweep_settings(options: BenchOptions) -> SweepSettings:
    usable = [policy for policy in Policy if policy is not Policy.OFF]
    for policy in _words(options.policy):
        if policy == Policy.OFF:
            raise ToolError(
                "--policy off would drop the model's leases; leave it out, "
                'as the plain arm always runs, with "speculation": false'
            )
        if policy not in usable:
            raise ToolError(f"--policy is {policy!r}; use any of {', '.join(usable)}")
    return SweepSettings(
        url=root_url(options.url, "--url"),
        model=options.model,
        peer_url=None if options.peer_url is None else root_url(options.peer_url, "--peer-url"),
        peer_model=options.peer_model,
        policies=_words(options.policy),
        datasets=[*dataset_paths(options)] or [None],
        temperatures=_numbers("--temperature", options.temperature, float, 0.0),
        concurrencies=_numbers("--concurrency", options.concurrency, int, 1),
        limit=options.limit,
        waves=options.waves,
        max_tokens=options.max_tokens or _MAX_TOKENS,
        seed=options.seed,
        repeats=options.repeats,
        timeout_s=options.timeout,
    )


def run_settings(options: BenchOptions) -> RunSettings:
    """Its models are still to be resolved against the trace and the server, by `plan`."""
    temperature, *more = _numbers("--temperature", options.temperature, float, 0.0)
    if more:
        raise ToolError("traffic has one --temperature; give a single number from 0 up")
    settings = RunSettings(
        label=options.json.stem if options.json else "this run",
        traffic=Traffic(
            source=_replay(options) if options.trace else _poisson(options),
            models=[options.model] if options.model else _words(options.models),
            zipf=1.0 if options.zipf is None else options.zipf,
            seed=options.seed,
        ),
        url=root_url(options.url, "--url"),
        datasets=list(dataset_paths(options)),
        temperature=temperature,
        speculation=not options.no_speculation,
        timeout_s=options.timeout,
        cooldown_s=options.cooldown,
        max_in_flight=options.max_in_flight,
    )
    return judged(settings, options)


def judged(settings: RunSettings, options: BenchOptions) -> RunSettings:
    """With the options that can also change after a run: its label, target and prices."""
    target = Slo(
        first_token_s=options.target_first_token or settings.target.first_token_s,
        per_token_s=options.target_per_token or settings.target.per_token_s,
        share=options.target_share or settings.target.share,
    )
    label, prices = printable(options.label or settings.label), settings.prices | _prices(options)
    return structs.replace(settings, label=label, target=target, prices=prices)


def plan(
    options: BenchOptions, settings: RunSettings, trace: Sequence[Arrival], served: list[str]
) -> tuple[RunSettings, list[Arrival]]:
    traffic = fitted(settings.traffic, trace)
    _check_served("the list of models", traffic.models, served, "use those")
    check_prices(options, served)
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


def check_prices(options: BenchOptions, models: Collection[str]) -> None:
    _check_served("--price", _prices(options).keys() - {ANY_MODEL}, models, "price those")


def _check_served(what: str, names: Iterable[str], served: Collection[str], way_out: str) -> None:
    if unknown := set(names).difference(served):
        raise ToolError(
            f"{what} names {min(unknown)!r}, but the fleet has {listed(served)}; {way_out}"
        )


def _prices(options: BenchOptions) -> dict[str, TokenPrice]:
    prices = {}
    for value in options.price or []:
        model, _, text = value.rpartition("=")
        if len(amounts := _amounts(text, "/")) not in (1, 2):
            raise ToolError(
                f"--price is {value!r}; give the price of a million tokens "
                "as MODEL=OUTPUT or MODEL=INPUT/OUTPUT, like big=0.5/3"
            )
        input_, output = amounts if len(amounts) == 2 else (0.0, amounts[0])
        prices[model.strip() or ANY_MODEL] = TokenPrice(input=input_, output=output)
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
        answer_tokens=options.max_tokens or _MAX_TOKENS,
    )


def _replay(options: BenchOptions) -> TraceReplay:
    return TraceReplay(
        trace=printable(str(options.trace)),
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


def _words(values: Sequence[str] | None) -> list[str]:
    """The values of a repeated, comma-separated option, each once."""
    return list(dict.fromkeys(word.strip() for value in values or [] for word in value.split(",")))


def _numbers(
    option: str, values: Sequence[str] | None, parse: Callable[[str], _Number], least: _Number
) -> list[_Number]:
    """The least value is also the default."""
    wanted = f"use {'whole ' * (parse is int)}numbers from {least:g} up, separated by commas"
    try:
        numbers = list(dict.fromkeys(map(parse, _words(values))))
    except ValueError:
        raise typer.BadParameter(f"{_words(values)}; {wanted}", param_hint=option) from None
    for number in numbers:
        if number < least:
            raise typer.BadParameter(f"{number}; {wanted}", param_hint=option)
        if not number < math.inf:
            raise ToolError(f"{option} is {number}; {wanted}")
    return numbers or [least]
