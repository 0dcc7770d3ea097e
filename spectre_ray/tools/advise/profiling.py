"""Times whole models on this machine, for `spectre profile`."""

from collections.abc import Sequence

from spectre_ray.emulation.costs import Costs
from spectre_ray.engine.loading import load_model
from spectre_ray.kernels.cpu import DRAFTING, CpuKernels
from spectre_ray.kernels.interface import EXACT
from spectre_ray.tools.advise.hardware import on_this_machine
from spectre_ray.tools.advise.run import Stage, open_model
from spectre_ray.tools.advise.timing import CONTEXT_TOKENS, Subject, measure
from spectre_ray.tools.sim.profile import Profile


def profile(sources: Sequence[str], threads: int, stage: Stage) -> Profile:
    """Loads every model whole, and the int8 copy of each but the largest, which never drafts."""
    models = {name: open_model("model", name, weights=True) for name in sources}
    kernels, advance = CpuKernels(threads), stage("Loading and timing")
    largest = max(each.outline.parameters for each in models.values())
    subjects = {
        (name, int8): Subject(
            load_model(each, kernels, DRAFTING if int8 else EXACT, max_positions=CONTEXT_TOKENS),
            each.outline,
            each.outline,
        )
        for name, each in models.items()
        for int8 in (False, True)[: 1 + (each.outline.parameters < largest)]
    }
    costs = dict(zip(subjects, measure(list(subjects.values()), advance), strict=True))
    phrase = f"a profile measured {on_this_machine(threads)}"
    return Profile(
        models={
            name: Costs(costs[name, False], phrase, int8=costs.get((name, True))) for name in models
        }
    )
