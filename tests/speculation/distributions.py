"""The target's own distribution over answers, for tests of rejection sampling."""

import numpy as np

from spectre_ray.engine.plan import Plan


def propose(engine, tokens, sampling):
    """The picks of a pass in which an idle engine drafts one token after these, as for a target."""
    slots, rows = engine.slots, np.array([engine.slots.requests])
    slots.occupy(rows[0], tokens, sampling, proposes=True)
    assert engine.pool.admit(rows[0], b"", reusable=0)
    plan = Plan.of(slots, rows, slots.length[rows])._replace(with_confidence=True)
    picks = engine.runner.launch(slots, plan)()
    engine.pool.release(rows[0])
    return picks


def opening_chances(engine, prompt, sampling, tokens):
    """Of each way for an answer's first `tokens` to go."""
    chances = {(): 1.0}
    for _ in range(tokens):
        chances = {
            (*start, token): chance * p
            for start, chance in chances.items()
            for q in [propose(engine, [*prompt, *start], sampling).proposals]
            for token, p in zip(q.tokens[0, 0].tolist(), q.chances[0, 0].tolist(), strict=True)
            if p > 0
        }
    return chances
