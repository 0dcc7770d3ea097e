"""Declares the options of `spectre bench`, with their help, panel by panel."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

_SEVERAL = "Repeat it, or separate values with commas."

_requests = partial(Option, rich_help_panel="Server and requests")
Url = Annotated[str, _requests(help="The server, with or without /v1.")]
Model = Annotated[
    str | None, _requests(help="Default: the first that the server lists; for traffic, all.")
]
Dataset = Annotated[
    list[Path] | None,
    _requests(help="JSON Lines with turns, prompt or messages; up to 64 MiB. May be repeated."),
]
Temperature = Annotated[
    list[str] | None, _requests(help="Default 0, which is greedy. A sweep takes several.")
]
MaxTokens = Annotated[
    int | None,
    _requests(
        min=1,
        help="Most tokens in an answer; default 96. Traffic asks for exactly so many. "
        "With --trace it is a cap, by default none.",
    ),
]
Seed = Annotated[int, _requests(min=0, help="Seeds sampling and the traffic.")]
ApiKeyEnv = Annotated[
    str | None, _requests(help="Name of the environment variable that holds the API key.")
]
Timeout = Annotated[float, _requests(help="Seconds allowed for one whole request.")]

_sweep = partial(Option, rich_help_panel="Sweep: one model, with speculation on and off")
Policy = Annotated[
    list[str] | None, _sweep(help=f"An arm each; default: the model's own. {_SEVERAL}")
]
Concurrency = Annotated[
    list[str] | None, _sweep(help=f"Requests sent together; default 1. {_SEVERAL}")
]
Limit = Annotated[int | None, _sweep(min=1, help="Use only the first N prompts.")]
Waves = Annotated[int | None, _sweep(min=1, help="Most waves in each cell.")]
Repeats = Annotated[int, _sweep(min=1, help="Times each prompt runs on each arm.")]
PeerUrl = Annotated[str | None, _sweep(help="Another server, run as one more arm.")]
PeerModel = Annotated[str | None, _sweep(help="Default: the peer's first model.")]

_traffic = partial(Option, rich_help_panel="Traffic: open loop, over a whole fleet")
Rate = Annotated[float | None, _traffic(help="Poisson arrivals a second.")]
Ramp = Annotated[
    str | None, _traffic(help="Rates at evenly spaced times, like 0,4,0 for up and down.")
]
Trace = Annotated[Path | None, _traffic(help="Replay this CSV or JSON Lines file; up to 64 MiB.")]
Duration = Annotated[
    float | None, _traffic(help="Seconds of arrivals; default 60, or all of a trace.")
]
Burst = Annotated[
    list[str] | None, _traffic(help="START:SECONDS:RATE of more arrivals. May be repeated.")
]
Models = Annotated[
    list[str] | None,
    _traffic(help=f"Most popular first; default: the trace's, or all that are listed. {_SEVERAL}"),
]
Zipf = Annotated[
    float | None, _traffic(help="The model of rank k gets a share as 1/k^ZIPF; default 1.")
]
PromptTokens = Annotated[
    int | None,
    _traffic(min=1, help="About this long a prompt; default 64. With --trace it is a cap."),
]
NoSpeculation = Annotated[
    bool, _traffic("--no-speculation", help='Send "speculation": false with every request.')
]
Cooldown = Annotated[float, _traffic(help="Seconds to watch the fleet after the arrivals end.")]
MaxInFlight = Annotated[
    int, _traffic(min=1, max=4096, help="Beyond so many, an arrival is recorded as unsent.")
]

_replay = partial(Option, rich_help_panel="Traffic: fitting a trace to the fleet")
Start = Annotated[float, _replay(help="Begin at this second of the trace.")]
TimeScale = Annotated[float, _replay(help="Multiplies times: 2 is half the rate.")]
LengthScale = Annotated[float, _replay(help="Multiplies the lengths of prompts and answers.")]
Sample = Annotated[float, _replay(help="Keep this share of the requests, at random.")]

_judging = partial(Option, rich_help_panel="Traffic: latency target, prices and comparison")
TargetFirstToken = Annotated[
    float | None, _judging(help="Most seconds from arrival to the first token; default 2.")
]
TargetPerToken = Annotated[
    float | None, _judging(help="Most seconds a token after the first; default 0.2.")
]
TargetShare = Annotated[
    float | None, _judging(help="The share of requests that must meet both; default 0.9.")
]
Price = Annotated[
    list[str] | None,
    _judging(
        help="Of a million tokens: MODEL=OUTPUT or MODEL=INPUT/OUTPUT. "
        "Without MODEL= it prices all other models. May be repeated."
    ),
]
Label = Annotated[str | None, _judging(help="The run's name; default: that of its --json file.")]
Against = Annotated[
    list[Path] | None,
    _judging(help="Compare with this file from --json. Up to three; the first is the base."),
]

_report = partial(Option, rich_help_panel="Report")
Json = Annotated[Path | None, _report("--json", help="Write the samples and figures here.")]
Markdown = Annotated[Path | None, _report(help="Write the tables here.")]
Plots = Annotated[Path | None, _report(help="Write SVG plots into this folder.")]
Force = Annotated[bool, _report("--force", help="Replace output files that exist.")]
Source = Annotated[
    Path | None, _report("--from", help="Report on a file from --json instead of running.")
]
