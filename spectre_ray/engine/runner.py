"""Runs a plan on a model whose logits come to the host."""

from collections.abc import Callable

import numpy as np

from spectre_ray.engine.passes import Passes
from spectre_ray.engine.plan import Picks, Plan, Runner
from spectre_ray.engine.request import Sampling
from spectre_ray.engine.sampler import sample
from spectre_ray.engine.slots import Slots
from spectre_ray.kernels.batch import Batch
from spectre_ray.kernels.jit import compile_lock
from spectre_ray.kernels.noise import uniform


class CpuRunner:
    """The host is the device, so the whole pass happens as it is finished."""

    is_async = False

    def __init__(self, passes: Passes) -> None:
        self._passes = passes

    def can_chain(self, slots: Slots, plan: Plan) -> bool:
        return False  # there is no wait to save, and a draft can stop between its steps

    def launch(self, slots: Slots, plan: Plan) -> Callable[[], Picks]:
        passes = self._passes
        batch = known_tokens(plan.batch(slots), passes.vocab_size)
        return lambda: sample(slots, plan, np.asarray(passes.gather(passes.run(batch, plan.int8))))


def known_tokens(batch: Batch, vocab_size: int) -> Batch:
    """A partner with a larger embedding table can send ids beyond ours. Such a draft is rejected
    and such a context only makes for poor drafts, so any stand-in will do."""
    batch.tokens[batch.tokens >= vocab_size] = 0
    return batch


def warm_up(runner: Runner) -> None:
    """Compiles or loads every kernel. Call it before any KV block is in use."""
    slots, session = Slots(requests=0, window=1), np.zeros(1, np.int64)
    slots.block_count[session] = 1
    with compile_lock():
        for int8 in (False, True):
            for sampling in (Sampling(1.0, top_p=0.9), Sampling(1.0, repetition_penalty=2.0)):
                slots.occupy(0, [0], sampling)
                slots.adapter[0] = sampling.penalises and not int8  # an empty LoRA slot, if any
                plan = Plan.of(slots, session, slots.length[session])
                runner.launch(slots, plan._replace(int8=int8, with_confidence=int8))()
        uniform(np.uint64(0), 0)
