"""Runs a plan on a GPU and picks its tokens there, waiting for the device once."""

from collections.abc import Callable

import numpy as np

from spectre_ray.engine.gpu_sampler import GpuSampler, Positions
from spectre_ray.engine.passes import Passes
from spectre_ray.engine.plan import Picks, Plan
from spectre_ray.engine.runner import known_tokens
from spectre_ray.engine.slots import Slots, ranges
from spectre_ray.kernels.gpu.device import Gpu
from spectre_ray.kernels.torch_backend import upload


class GpuRunner:
    is_async = True

    def __init__(self, passes: Passes, gpu: Gpu) -> None:
        self._passes, self._gpu = passes, gpu

    def can_chain(self, slots: Slots, plan: Plan) -> bool:
        """Ranks get their tokens from the host, so they cannot."""
        return self._passes.is_whole and not plan.needs_host(slots)

    def launch(self, slots: Slots, plan: Plan) -> Callable[[], Picks]:
        passes, device = self._passes, self._gpu.device
        logits = passes.run(known_tokens(plan.batch(slots), passes.vocab_size), plan.int8)
        # The device is busy from here on, so the host's work below costs the round nothing.
        sampler = GpuSampler(passes, slots, plan, device)
        sampler.score_prompts(logits)
        at = Positions(
            np.arange(len(plan.slots)).repeat(plan.picks),
            ranges(0 * plan.picks, plan.picks),
            ranges(plan.logits.cumsum() - plan.picks, plan.picks),
        )
        while len(at.rows):
            tokens = sampler.pick(logits, at)
            # A chain's next step runs on the tokens that the device holds.
            if not len(going := (plan.steps[at.rows] > at.depths + 1).nonzero()[0]):
                break
            if len(going) < len(at.rows):
                at, tokens = at.part(going), tokens[upload(device, going)[0]]
            sampler.feed(at, tokens)
            starts, ones = plan.pick_starts[at.rows] + at.depths, np.ones_like(going)
            step = Plan(plan.slots[at.rows], starts, ones, ones, 0 * ones, ones, ones)
            logits = passes.run(step.batch(slots), plan.int8, tokens)
            at = Positions(at.rows, at.depths + 1, np.arange(len(going)))

        def finish() -> Picks:
            self._gpu.wait()
            return sampler.read()

        return finish
