"""Declares the options of `spectre advise`, and refuses those that cannot work together."""

from collections import Counter
from functools import partial
from pathlib import Path

from msgspec import Struct
from typer import Argument, Option

from spectre_ray.tools import ToolError

_costs = partial(Option, rich_help_panel="Costs (by default, timed on this machine)")


class AdviceOptions(Struct, frozen=True):
    """Typer reads the command's parameters from these fields."""

    logs: list[Path] = Argument(..., help="OpenAI-style JSON Lines, or ShareGPT JSON.")
    target: str = Option(..., help="The model that answered. Its weights are not read.")
    drafters: list[str] = Option(..., "--drafter", help="A hub id or a folder. Repeat it for more.")
    logged_as: list[str] | None = Option(
        None, help="The target's name in a log of several models. May be repeated."
    )
    concurrency: int = Option(1, min=1, max=256, help="Requests on one replica.")
    limit: int = Option(100, min=1, help="Answers to use, drawn at random.")
    json: Path | None = Option(None, help="Write the advice here.")
    force: bool = Option(False, "--force", help="Replace output files that exist.")
    threads: int | None = Option(None, min=1, max=1024, show_default="the cores here")

    gpu: str | None = _costs(None, help="A roofline: A100, H100, H200, L40S, L4...")
    tensor_parallel: int = _costs(1, min=1, max=64, help="The target's GPUs.")
    target_ms: str | None = _costs(None, help="A pass's time by its tokens, as 1:18,8:19,64:25.")
    drafter_ms: list[str] | None = _costs(None, help="The same, once for each drafter.")
    cpu: bool = _costs(False, "--cpu", help="Those timings are not a GPU's.")
    profile: Path | None = _costs(None, help="A file from `spectre profile`.")
    shared: bool | None = _costs(
        None,
        "--shared/--separate",
        help="Whether the drafter takes turns on the target's cores or GPU.",
        show_default="shared on a CPU",
    )

    def check(self) -> None:
        is_typed, drafters = bool(self.target_ms or self.drafter_ms), len(self.drafters)
        if self.profile and (self.gpu or is_typed):
            raise ToolError("--profile has all the costs; drop --gpu and the typed timings")
        if self.tensor_parallel > 1 and not self.gpu:
            raise ToolError(f"--tensor-parallel is {self.tensor_parallel}; it needs --gpu")
        if self.cpu and (self.gpu or not is_typed):
            raise ToolError("--cpu says where typed timings were taken; use it with them alone")
        if is_typed and not self.gpu and not (self.target_ms and self.drafter_ms):
            raise ToolError("give both --target-ms and --drafter-ms, or --gpu for the other")
        if self.drafter_ms and len(self.drafter_ms) != drafters:
            raise ToolError(
                f"{len(self.drafter_ms)} --drafter-ms for {drafters} --drafter; give one for each"
            )
        if repeated := [name for name, count in Counter(self.drafters).items() if count > 1]:
            raise ToolError(f"--drafter {repeated[0]} is given twice; drop one")
