"""The target's own distribution over answers, for tests of rejection sampling."""

from spectre_ray.engine.plan import Pick, Row


def opening_chances(engine, prompt, sampling, tokens):
    """Of each way for an answer's first `tokens` to go."""
    chances, pick = {(): 1.0}, Pick(sampling, 0, propose=True)
    for _ in range(tokens):
        chances = {
            (*start, token): chance * p
            for start, chance in chances.items()
            for q in [engine.step([Row("", 0, [*prompt, *start], [0], pick)])[0].proposal]
            for token, p in zip(q.tokens, q.probabilities, strict=True)
            if p > 0
        }
    return chances
