"""How long a target gives a drafter."""

_SLACK_S = 0.1
GRACE_S = 0.2


def patience_s(tokens: int, token_latency_s: float | None, pass_s: float) -> float:
    """A few times the measured latency, but never much more than a pass.

    A round waits at most twice, once behind the pass before it. So a silent drafter stretches the
    gap between two tokens to two passes and twice the grace, at worst.
    """
    ceiling_s = pass_s + GRACE_S
    if token_latency_s is None:
        return ceiling_s
    return min(ceiling_s, 4 * tokens * token_latency_s + _SLACK_S)
