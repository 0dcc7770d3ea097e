"""Declares the options of `spectre bench`, and refuses those that cannot work together."""

import math
from functools import partial
from pathlib import Path

import typer
from msgspec import Struct

from spectre_ray.fleet_client import DEFAULT_URL
from spectre_ray.tools import ToolError

# An option's panel in the help also says in which kinds of run it has an effect.
_REQUESTS = "Server and requests"
_SWEEP = "Sweep: one model, with speculation on and off"
_POISSON = "Traffic: Poisson arrivals"
_REPLAY = "Traffic: a trace, fitted to the fleet"
_TRAFFIC = "Traffic: open loop, over a whole fleet"
_JUDGING = "Traffic: latency target, prices and comparison"
_REPORT = "Report"
_requests, _sweep, _poisson, _replay, _traffic, _judging, _report = (
    partial(typer.Option, rich_help_panel=panel)
    for panel in (_REQUESTS, _SWEEP, _POISSON, _REPLAY, _TRAFFIC, _JUDGING, _REPORT)
)

_SEVERAL = "Repeat it, or separate values with commas."
_MAX_AGAINST = 3
LARGEST = 1e9
_RANGES = {
    "a positive number": (math.ulp(0), LARGEST),
    "a number from 0 up": (0, LARGEST),
    "a share above 0 and up to 1": (math.ulp(0), 1),
}


class BenchOptions(Struct, frozen=True):
    """Typer reads the command's parameters from these fields."""

    context: typer.Context

    url: str = _requests(DEFAULT_URL, help="The server, with or without /v1.")
    model: str | None = _requests(None, help="Default: the first that is listed; for traffic, all.")
    dataset: list[Path] | None = _requests(
        None, help="JSON Lines with turns, prompt or messages; up to 64 MiB. May be repeated."
    )
    temperature: list[str] | None = _requests(
        None, help="Default 0, which is greedy. A sweep takes several."
    )
    max_tokens: int | None = _requests(
        None,
        min=1,
        help="Most tokens in an answer; default 96. Traffic asks for exactly so many. "
        "With --trace it is a cap, by default none.",
    )
    seed: int = _requests(0, min=0, help="Seeds sampling and the traffic.")
    api_key_env: str | None = _requests(None, help="Name of the variable that holds the API key.")
    timeout: float = _requests(600.0, help="Seconds allowed for one whole request.")

    policy: list[str] | None = _sweep(
        None, help=f"An arm each; default: the model's own. {_SEVERAL}"
    )
    concurrency: list[str] | None = _sweep(
        None, help=f"Requests sent together; default 1. {_SEVERAL}"
    )
    limit: int | None = _sweep(None, min=1, help="Use only the first N prompts.")
    waves: int | None = _sweep(None, min=1, help="Most waves in each cell.")
    repeats: int = _sweep(1, min=1, help="Times each prompt runs on each arm.")
    peer_url: str | None = _sweep(None, help="Another server, run as one more arm.")
    peer_model: str | None = _sweep(None, help="Default: the peer's first model.")

    rate: float | None = _poisson(None, help="Arrivals a second.")
    ramp: str | None = _poisson(None, help="Rates at evenly spaced times, like 0,4,0.")
    burst: list[str] | None = _poisson(None, help="START:SECONDS:RATE on top. May be repeated.")

    trace: Path | None = _replay(None, help="Replay this CSV or JSON Lines file; up to 64 MiB.")
    start: float = _replay(0.0, help="Begin at this second of the trace.")
    time_scale: float = _replay(1.0, help="Multiplies times: 2 is half the rate.")
    length_scale: float = _replay(1.0, help="Multiplies the lengths of prompts and answers.")
    sample: float = _replay(1.0, help="Keep this share of the requests, at random.")

    duration: float | None = _traffic(None, help="Seconds of arrivals; default 60, or a trace's.")
    models: list[str] | None = _traffic(
        None, help=f"Most popular first; default: the trace's, or all that are listed. {_SEVERAL}"
    )
    zipf: float | None = _traffic(None, help="Rank k gets a share as 1/k^ZIPF; default 1.")
    prompt_tokens: int | None = _traffic(
        None, min=1, help="About this long a prompt; default 64. With --trace it is a cap."
    )
    no_speculation: bool = _traffic(False, "--no-speculation", help='Send "speculation": false.')
    cooldown: float = _traffic(0.0, help="Seconds to watch the fleet after the arrivals end.")
    max_in_flight: int = _traffic(
        256, min=1, max=4096, help="Beyond so many, an arrival is recorded as unsent."
    )

    target_first_token: float | None = _judging(
        None, help="Most seconds from arrival to the first token; default 2."
    )
    target_per_token: float | None = _judging(
        None, help="Most seconds a token after the first; default 0.2."
    )
    target_share: float | None = _judging(None, help="The share that must meet both; default 0.9.")
    price: list[str] | None = _judging(
        None,
        help="Of a million tokens: MODEL=OUTPUT or MODEL=INPUT/OUTPUT. "
        "Without MODEL= it prices all other models. May be repeated.",
    )
    label: str | None = _judging(None, help="The run's name; default: that of its --json file.")
    against: list[Path] | None = _judging(
        None, help="Compare with this file from --json. Up to three; the first is the base."
    )

    json: Path | None = _report(None, help="Write the samples and figures here.")
    markdown: Path | None = _report(None, help="Write the tables here.")
    plots: Path | None = _report(None, help="Write SVG plots into this folder.")
    force: bool = _report(False, "--force", help="Replace output files that exist.")
    source: Path | None = _report(None, "--from", help="Report on a file from --json; run nothing.")

    @property
    def sends_traffic(self) -> bool:
        return any(each is not None for each in (self.trace, self.rate, self.ramp))

    def allow_only(self, *panels: str, because: str) -> None:
        for parameter in self.context.command.params:
            origin = self.context.get_parameter_source(parameter.name or "")
            is_given = origin and origin.name == "COMMANDLINE"
            if is_given and getattr(parameter, "rich_help_panel", None) not in (*panels, _REPORT):
                raise ToolError(f"{because}, so {parameter.opts[0]} has no effect; drop it")

    def check(self) -> None:
        traffic = _REQUESTS, _TRAFFIC, _JUDGING
        if self.source:
            self.allow_only(_JUDGING, because="--from runs nothing")
        elif self.trace:
            self.allow_only(_REPLAY, *traffic, because="--trace replays a trace")
        elif self.sends_traffic:
            self.allow_only(_POISSON, *traffic, because="--rate and --ramp send Poisson traffic")
        else:
            because = "without --rate, --ramp or --trace this is a sweep"
            self.allow_only(_REQUESTS, _SWEEP, because=because)
        self._check_range("a positive number", "timeout", "duration", "time_scale", "length_scale")
        self._check_range("a positive number", "target_first_token", "target_per_token")
        self._check_range("a number from 0 up", "rate", "zipf", "cooldown", "start")
        self._check_range("a share above 0 and up to 1", "sample", "target_share")
        if self.rate is not None and self.ramp is not None:
            raise ToolError("--rate and --ramp both set the rate; drop one")
        if self.model and self.models:
            raise ToolError("--model and --models both name the models; drop one")
        if self.peer_model and not self.peer_url:
            raise ToolError("--peer-model needs --peer-url")
        if self.against and len(self.against) > _MAX_AGAINST:
            raise ToolError(f"--against names {len(self.against)} runs; use {_MAX_AGAINST}")

    def _check_range(self, wanted: str, *names: str) -> None:
        least, most = _RANGES[wanted]
        for name in names:
            if (value := getattr(self, name)) is not None and not least <= value <= most:
                raise ToolError(f"--{name.replace('_', '-')} is {value:g}; use {wanted}")
