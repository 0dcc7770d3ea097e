"""`spectre advise` and `spectre profile`."""

from pathlib import Path
from typing import Annotated

import msgspec
from rich.console import Console
from typer import Argument, Option

from spectre_ray.cli.failing import failing_plainly
from spectre_ray.tools.bench.errors import BenchError
from spectre_ray.tools.bench.files import Outputs
from spectre_ray.tools.bench.flags import Force
from spectre_ray.tools.bench.render import open_stdout

_COSTS = "Costs (by default, timed on this machine)"

Threads = Annotated[int | None, Option(min=1, max=1024, show_default="the cores here")]


def advise(
    logs: Annotated[list[Path], Argument(help="OpenAI-style JSON Lines, or ShareGPT JSON.")],
    target: Annotated[str, Option(help="The model that answered. Its weights are not read.")],
    drafter: Annotated[list[str], Option(help="A hub id or a folder. Repeat it for more.")],
    logged_as: Annotated[
        list[str] | None,
        Option(help="The target's name in a log of several models. May be repeated."),
    ] = None,
    concurrency: Annotated[int, Option(min=1, max=256, help="Requests on one replica.")] = 1,
    limit: Annotated[int, Option(min=1, help="Answers to use, drawn at random.")] = 100,
    json_path: Annotated[Path | None, Option("--json", help="Write the advice here.")] = None,
    force: Force = False,
    threads: Threads = None,
    gpu: Annotated[
        str | None, Option(help="A roofline: A100, H100, H200, L40S, L4...", rich_help_panel=_COSTS)
    ] = None,
    tensor_parallel: Annotated[
        int, Option(min=1, max=64, help="The target's GPUs.", rich_help_panel=_COSTS)
    ] = 1,
    target_ms: Annotated[
        str | None,
        Option(help="A pass's time by its tokens, as 1:18,8:19,64:25.", rich_help_panel=_COSTS),
    ] = None,
    drafter_ms: Annotated[
        list[str] | None, Option(help="The same, once for each drafter.", rich_help_panel=_COSTS)
    ] = None,
    cpu: Annotated[
        bool, Option("--cpu", help="Those timings are not a GPU's.", rich_help_panel=_COSTS)
    ] = False,
    profile: Annotated[
        Path | None, Option(help="A file from `spectre profile`.", rich_help_panel=_COSTS)
    ] = None,
    shared: Annotated[
        bool | None,
        Option(
            "--shared/--separate",
            help="Whether the drafter takes turns on the target's cores or GPU.",
            show_default="shared on a CPU",
            rich_help_panel=_COSTS,
        ),
    ] = None,
) -> None:
    """Say from your own logs whether a drafter would pay. Needs no fleet and no GPU."""
    with failing_plainly(*_plain_errors()):
        inputs = dict.fromkeys(logs, "the log") | ({profile: "the profile"} if profile else {})
        outputs = Outputs(inputs, force)
        outputs.claim("--json", json_path)
        # Here, so that the other commands start without torch.
        from spectre_ray.config.machine import usable_cores
        from spectre_ray.tools.advise import report, run
        from spectre_ray.tools.advise.hardware import Hardware

        hardware = Hardware(gpu, tensor_parallel, target_ms, drafter_ms or (), cpu, profile, shared)
        threads = threads or usable_cores()
        question = run.Question(
            logs, target, logged_as or (), drafter, hardware, concurrency, limit, threads
        )
        with report.progress(Console(stderr=True)) as stage:
            advice = run.advise(question, stage)
        report.show_advice(open_stdout(), advice)
        if json_path:
            outputs.write(json_path, msgspec.json.format(msgspec.json.encode(advice)) + b"\n")


def profile(
    models: Annotated[list[str], Argument(help="Hub ids or folders.")],
    json_path: Annotated[Path, Option("--json", help="Write the profile here.")],
    force: Force = False,
    threads: Threads = None,
) -> None:
    """Load models and time their passes on this machine's CPU, for `advise` and `simulate`."""
    with failing_plainly(*_plain_errors()):
        outputs = Outputs({}, force)
        outputs.claim("--json", json_path)
        from spectre_ray.config.machine import usable_cores
        from spectre_ray.tools.advise import profiling, report

        with report.progress(Console(stderr=True)) as stage:
            result = profiling.profile(models, threads or usable_cores(), stage)
        outputs.write(json_path, result.encode())
        report.show_profile(open_stdout(), result)


def _plain_errors() -> tuple[type[Exception], ...]:
    from spectre_ray.emulation.costs import CostError
    from spectre_ray.kernels.interface import KernelCacheError
    from spectre_ray.models.fields import ModelError

    return BenchError, CostError, KernelCacheError, ModelError
