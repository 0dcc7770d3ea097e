"""What each part of `auto` earns: decodes with one of them taken out, on the bare engine.

With no fleet running: python -m benchmarks.ablation PROMPTS.jsonl
"""

import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from unittest.mock import patch

from benchmarks.bare import Decoded, Models, Pair, compare
from spectre_ray.bench.dataset import load_dataset
from spectre_ray.bench.machine import this_machine
from spectre_ray.bench.waves import rotated
from spectre_ray.controller.controller import Policy
from spectre_ray.engine import sampler
from spectre_ray.speculation import auto
from spectre_ray.speculation.borrower import Terms
from spectre_ray.speculation.copying import Copier
from spectre_ray.speculation.settings import Borrowing

TOKENS = 48


def main(path: Path) -> None:
    models = Models()
    changes: dict[str, AbstractContextManager[object]] = {
        "auto": nullcontext(),
        "no confidence": patch.object(sampler, "lead", lambda *_: 0.7),
        "no int8": patch.object(auto, "Terms", lambda compress, int8: Terms(compress)),
        "no copying": patch.object(Copier, "continuation", lambda *_: ([], [])),
    }
    pairs = {name: Pair(models.target, models.drafter, Borrowing()) for name in changes}
    pairs["no drafter"] = Pair(models.target, None, Borrowing())
    pairs["plain"] = Pair(models.target, None, Borrowing(Policy.OFF))

    results: dict[str, list[Decoded]] = {name: [] for name in pairs}
    for index, prompt in enumerate(load_dataset(path)):
        answers = set()
        for name in rotated(list(pairs), index):
            with changes.get(name, nullcontext()):
                tokens, decoded = pairs[name].decode(models.encode(prompt), TOKENS)
            answers.add(tuple(tokens))
            results[name].append(decoded)
        assert len(answers) == 1

    print(this_machine())
    for name, arm in results.items():
        print(f"{name}: {compare(results['auto'], arm)} of auto")
    print(f"no drafter: {compare(results['plain'], results['no drafter'])} of plain")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
