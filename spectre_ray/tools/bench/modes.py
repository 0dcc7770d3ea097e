"""Tells from its options what the command is to do, and refuses those without effect there."""

from enum import Enum
from pathlib import Path

import typer

from spectre_ray.tools.bench.errors import BenchError
from spectre_ray.tools.bench.traffic.saved import is_traffic


class Mode(Enum):
    """Each value says why an option of another mode does nothing."""

    SWEEP = "without --rate, --ramp or --trace this is a sweep"
    POISSON = "--rate and --ramp send Poisson traffic"
    REPLAY = "--trace replays a trace"
    SAVED_SWEEP = "--from runs nothing and reports on a sweep"
    SAVED_TRAFFIC = "--from runs nothing"


_REPORT = {"--json", "--markdown", "--plots", "--force", "--from"}
_REQUESTS = {
    *("--url", "--model", "--dataset", "--temperature", "--max-tokens", "--seed"),
    *("--api-key-env", "--timeout"),
}
_SWEEP = {
    *("--policy", "--concurrency", "--limit", "--waves", "--repeats", "--peer-url", "--peer-model")
}
_JUDGING = {
    *("--target-first-token", "--target-per-token", "--target-share"),
    *("--price", "--label", "--against"),
}
_TRAFFIC = {
    *("--duration", "--models", "--zipf", "--prompt-tokens", "--no-speculation", "--cooldown"),
    *("--max-in-flight", *_REQUESTS, *_JUDGING),
}
_TAKES = {
    Mode.SWEEP: _REQUESTS | _SWEEP,
    Mode.POISSON: _TRAFFIC | {"--rate", "--ramp", "--burst"},
    Mode.REPLAY: _TRAFFIC | {"--trace", "--start", "--time-scale", "--length-scale", "--sample"},
    Mode.SAVED_SWEEP: set(),
    Mode.SAVED_TRAFFIC: _JUDGING,
}


def mode_of(context: typer.Context, source: Path | None) -> Mode:
    given = [
        parameter.opts[0]
        for parameter in context.command.params
        if (origin := context.get_parameter_source(parameter.name or ""))
        and origin.name == "COMMANDLINE"
    ]
    if source:
        # A file that cannot be read gets that error, whatever was to be done with it.
        judged = not source.exists() and _JUDGING.intersection(given)
        mode = Mode.SAVED_TRAFFIC if judged or is_traffic(source) else Mode.SAVED_SWEEP
    elif "--trace" in given:
        mode = Mode.REPLAY
    else:
        mode = Mode.POISSON if "--rate" in given or "--ramp" in given else Mode.SWEEP
    for option in given:
        if option not in _TAKES[mode] | _REPORT:
            raise BenchError(f"{mode.value}, so {option} has no effect; drop it")
    return mode
