"""Shortens the context that a drafter sees. The target always sees all of it."""

KEPT_SHARE = 0.1  # the paper's p
FLOOR_TOKENS = 512  # enough for the instructions at one end and the question at the other


def compress(tokens: list[int], window: int) -> list[int]:
    """Keeps the two ends, and leaves a quarter of the drafter's window to grow into."""
    kept = min(max(int(KEPT_SHARE * len(tokens)), FLOOR_TOKENS), max(1, window * 3 // 4))
    if kept >= len(tokens):
        return list(tokens)
    return tokens[: kept // 2] + tokens[kept // 2 - kept :]
