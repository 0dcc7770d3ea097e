"""The trial's rounds with this machine's Python and a simulated GPU, whose passes are sleeps.

With no fleet: python -m benchmarks.host_cost
"""

import gc
import time
from collections.abc import Callable

from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from spectre_ray.controller.policy import Policy
from spectre_ray.engine.engine import Engine, Limits
from spectre_ray.engine.plan import Outcome, Pick, Plan
from spectre_ray.engine.setup import GPU_FREE_TOKENS
from spectre_ray.kernels.batch import Batch, Run
from spectre_ray.trial.script import Script, scripted
from spectre_ray.trial.timing import Cell, Timer

VOCAB_SIZE, LIMITS = 151_936, Limits(40_960, 9000, 128, 1024, GPU_FREE_TOKENS)


def engine(read_s: float, kv_token_s: float, outcome_of: Callable[[Pick], Outcome]) -> Engine:
    def step(plan: Plan) -> list[Outcome]:
        batch = Batch.of(
            [Run(row.tokens + row.draft.tokens, row.start, row.blocks) for row in plan]
        )
        batch.flatten(batch.extent)
        weights_s = read_s * max(1, len(batch.tokens) / GPU_FREE_TOKENS)
        time.sleep(weights_s + kv_token_s * sum(row.start for row in plan))
        return []

    tokenizer = Tokenizer(WordLevel({f"t{i}": i for i in range(VOCAB_SIZE)}, "t0"))
    return Engine(scripted(step, outcome_of, LIMITS.kv_blocks), tokenizer, frozenset(), LIMITS)


def main() -> None:
    script = Script(VOCAB_SIZE)
    # Qwen3-32B and -0.6B, read at 3.6 TB/s. The drafter also pays for its many small kernels.
    timer = Timer(engine(0.018, 7e-8, script.verify), engine(0.0012, 3e-8, script.draft), script, 3)
    gc.freeze()
    for batch in (1, 16, 64, 128):
        rates = timer.measure(Cell(batch, 512))
        plain = rates.pop(Policy.OFF).tokens_per_s
        gains = ", ".join(f"{name} {rate.tokens_per_s / plain:.2f}" for name, rate in rates.items())
        print(f"Simulated, batch {batch}: plain {plain:.0f} tokens/s; over that, {gains}")


if __name__ == "__main__":
    main()
