"""Shortens the context that a drafter sees. The target always sees all of it."""

KEPT_SHARE = 0.1  # the paper's p
FLOOR_TOKENS = 512  # enough for the instructions at one end and the question at the other


def compressed_length(length: int, window: int) -> int:
    """It leaves a quarter of the drafter's window to grow into."""
    return min(length, max(int(KEPT_SHARE * length), FLOOR_TOKENS), max(1, window * 3 // 4))


def compress(tokens: list[int], window: int) -> list[int]:
    """Keeps the two ends."""
    kept = compressed_length(len(tokens), window)
    if kept == len(tokens):
        return list(tokens)
    return tokens[: kept // 2] + tokens[kept // 2 - kept :]
