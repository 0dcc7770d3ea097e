"""What `spectre profile` does: loads models whole, and times their passes."""

from collections.abc import Sequence
from pathlib import Path

from spectre_ray.config.machine import usable_cores
from spectre_ray.emulation.costs import Costs
from spectre_ray.engine.loading import load_model
from spectre_ray.engine.plan import Shape
from spectre_ray.kernels.cpu import DRAFTING, CpuKernels
from spectre_ray.kernels.interface import EXACT
from spectre_ray.tools.advise.pricing import open_model
from spectre_ray.tools.advise.progress import tracked
from spectre_ray.tools.advise.timing import CONTEXT_TOKENS, Subject, measure, on_this_machine
from spectre_ray.tools.costs import CostProfile
from spectre_ray.tools.files import OutputFiles
from spectre_ray.tools.report import ReportWriter, Table

_SHOWN_TOKENS = (1, 4, 6, 8, 12, 24, 96)


def run_profile(sources: Sequence[str], threads: int | None, path: Path, force: bool) -> None:
    """With the int8 copy of each but the largest, which never drafts."""
    files, threads = OutputFiles(force), threads or usable_cores()
    files.claim("--json", path)
    models = {name: open_model("model", name, weights=True) for name in sources}
    kernels, largest = CpuKernels(threads), max(m.outline.parameters for m in models.values())
    subjects = {}
    for name, each in tracked("Loading", list(models.items())):
        for rounding in [EXACT, DRAFTING] if each.outline.parameters < largest else [EXACT]:
            model = load_model(each, kernels, rounding, max_positions=CONTEXT_TOKENS)
            subjects[name, rounding] = Subject(model, each.outline, each.outline)
    timed = dict(zip(subjects, measure(list(subjects.values())), strict=True))
    phrase = f"a profile measured {on_this_machine(threads)}"
    costs = {m: Costs(timed[m, EXACT], phrase, int8=timed.get((m, DRAFTING))) for m in models}
    files.write(path, CostProfile(models=costs).encode())

    rows = [["Model", *map(str, _SHOWN_TOKENS)]]
    for (name, rounding), passes in timed.items():
        times = (f"{1e3 * passes.seconds(Shape(tokens)):.1f}" for tokens in _SHOWN_TOKENS)
        rows.append([name + ", int8 copy" * (rounding is DRAFTING), *times])
    ReportWriter().show(Table("A pass in ms, by its tokens", rows))
