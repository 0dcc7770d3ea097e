"""What each part of `auto` earns: decodes with one of them taken out, on the bare engine.

The arms take turns round by round, so the machine's drift hits them alike.
With no fleet running: python -m benchmarks.ablation PROMPTS.jsonl
"""

import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from unittest.mock import patch

from benchmarks.bare import Decoded, Models, Solo, compare
from spectre_ray.controller.policy import Policy
from spectre_ray.engine import sampling
from spectre_ray.engine.passes import Passes
from spectre_ray.speculation.copying import Copier
from spectre_ray.tools.measurement import this_machine
from spectre_ray.tools.prompts import load_dataset

TOKENS = 48


def main(path: Path) -> None:
    models, forward = Models(), Passes.run
    changes: dict[str, AbstractContextManager[object]] = {
        "auto": nullcontext(),
        "no confidence": patch.object(sampling, "lead", lambda *_: 0.7),
        "no int8": patch.object(
            Passes, "run", lambda self, batch, int8: forward(self, batch, False)
        ),
        "no copying": patch.object(Copier, "propose", lambda *_: {}),
    }
    pairs = {name: Solo(models.target(), models.drafter(), Policy.AUTO) for name in changes}
    pairs["ordinary"] = Solo(models.target(), models.drafter(), Policy.ORDINARY)

    results: dict[str, list[Decoded]] = {name: [] for name in pairs}
    for prompt in load_dataset(path):
        for name, pair in pairs.items():
            with changes.get(name, nullcontext()):
                pair.start(models.encode(prompt), TOKENS)
        while busy := [name for name, pair in pairs.items() if pair.is_busy]:
            name = min(busy, key=lambda name: len(pairs[name].tokens))
            with changes.get(name, nullcontext()):
                pairs[name].advance()
        for name, pair in pairs.items():
            assert pair.tokens == pairs["auto"].tokens
            results[name].append(pair.decoded)

    print(this_machine())
    for name, arm in results.items():
        print(f"{name}: {compare(results['auto'], arm)} of auto")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
