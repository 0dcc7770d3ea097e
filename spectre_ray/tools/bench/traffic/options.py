"""Turns the command's options into the settings of a run of traffic, and checks them."""

import math
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct, structs

from spectre_ray.tools.bench import options as common
from spectre_ray.tools.bench.client import root_url
from spectre_ray.tools.bench.errors import BenchError
from spectre_ray.tools.bench.text import printable
from spectre_ray.tools.bench.traffic.result import ANY_MODEL, Price, Settings
from spectre_ray.tools.bench.traffic.schedule import Burst, Poisson, Replay, Traffic

DURATION_S = 60.0
PROMPT_TOKENS = 64
MAX_AGAINST = 3
LARGEST = 1e9


class Options(Struct, frozen=True, kw_only=True):
    """The options of `spectre bench` that traffic reads, as they were given."""

    url: str
    model: str | None
    dataset: list[Path] | None
    temperature: list[str] | None
    max_tokens: int | None
    seed: int
    api_key_env: str | None
    timeout: float
    rate: float | None
    ramp: str | None
    trace: Path | None
    duration: float | None
    burst: list[str] | None
    models: list[str] | None
    zipf: float | None
    prompt_tokens: int | None
    no_speculation: bool
    cooldown: float
    max_in_flight: int
    start: float
    time_scale: float
    length_scale: float
    sample: float
    target_first_token: float | None
    target_per_token: float | None
    target_share: float | None
    price: list[str] | None
    label: str | None
    against: list[Path] | None
    json_path: Path | None
    markdown: Path | None
    plots: Path | None
    force: bool
    source: Path | None


def check(options: Options) -> None:
    positive = ("timeout", "duration", "time_scale", "length_scale")
    for name in (*positive, "target_first_token", "target_per_token"):
        _check(options, name, math.ulp(0), LARGEST, "a positive number")
    for name in ("rate", "zipf", "cooldown", "start"):
        _check(options, name, 0, LARGEST, "a number from 0 up")
    for name in ("sample", "target_share"):
        _check(options, name, math.ulp(0), 1, "a share above 0 and up to 1")
    if options.rate is not None and options.ramp is not None:
        raise BenchError("--rate and --ramp both set the rate; drop one")
    if options.model and options.models:
        raise BenchError("--model and --models both name the models; drop one")
    if len(options.against or []) > MAX_AGAINST:
        raise BenchError(f"--against names {len(options.against or [])} runs; use {MAX_AGAINST}")


def settings_of(options: Options) -> Settings:
    """The models are still to be resolved against the trace and the server."""
    temperature, *more = common.numbers("--temperature", options.temperature, float, 0.0)
    if more or not math.isfinite(temperature):
        raise BenchError("traffic has one --temperature; give a single number from 0 up")
    settings = Settings(
        label=printable(options.json_path.stem) if options.json_path else "this run",
        traffic=Traffic(
            source=_replay(options, options.trace) if options.trace else _poisson(options),
            models=[options.model] if options.model else common.words(options.models),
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
    return judged(settings, options)


def judged(settings: Settings, options: Options) -> Settings:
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
        prices=settings.prices | parse_prices(options.price or []),
    )


def parse_prices(values: Sequence[str]) -> dict[str, Price]:
    prices = {}
    for value in values:
        model, _, amounts = value.rpartition("=")
        match _numbers(amounts, "/"):
            case [output]:
                price = Price(output=output)
            case [input_, output]:
                price = Price(input=input_, output=output)
            case _:
                raise BenchError(
                    f"--price is {value!r}; give the price of a million tokens "
                    "as MODEL=OUTPUT or MODEL=INPUT/OUTPUT, like big=0.5/3"
                )
        prices[model.strip() or ANY_MODEL] = price
    return prices


def _poisson(options: Options) -> Poisson:
    duration_s, rates = options.duration or DURATION_S, [options.rate or 0.0]
    if options.ramp is not None and len(rates := _numbers(options.ramp, ",")) < 2:
        raise BenchError(f"--ramp is {options.ramp!r}; give two rates or more, like 0,4,0")
    return Poisson(
        rates=rates,
        duration_s=duration_s,
        bursts=[_burst(text, duration_s) for text in options.burst or []],
        prompt_tokens=options.prompt_tokens or PROMPT_TOKENS,
        answer_tokens=options.max_tokens or common.MAX_TOKENS,
    )


def _replay(options: Options, trace: Path) -> Replay:
    return Replay(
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
    numbers = _numbers(text, ":")
    if len(numbers) != 3 or not all(numbers[1:]):
        raise BenchError(f"--burst is {text!r}; give START:SECONDS:RATE, like 20:5:10")
    if numbers[0] >= duration_s:
        raise BenchError(f"--burst {text} starts after the {duration_s:g} s; raise --duration")
    return Burst(*numbers)


def _numbers(text: str, separator: str) -> list[float]:
    """Empty unless all are numbers from 0 up."""
    try:
        numbers = [float(word) for word in text.split(separator)]
    except ValueError:
        return []
    return numbers if all(0 <= number <= LARGEST for number in numbers) else []


def _check(options: Options, name: str, least: float, most: float, wanted: str) -> None:
    value = getattr(options, name)
    if value is not None and not least <= value <= most:
        raise BenchError(f"--{name.replace('_', '-')} is {value:g}; use {wanted}")
