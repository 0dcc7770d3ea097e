"""Shortens the context that a drafter sees. The target always sees all of it."""

from typing import Any

import numpy as np

from spectre_ray.engine.slots import Tokens

KEPT_SHARE = 0.1  # the paper's p
FLOOR_TOKENS = 512  # enough for the instructions at one end and the question at the other


def compressed_length(length: Any, window: int) -> Any:
    """For a length, or an array of them. It leaves a quarter of the window to grow into."""
    kept = np.maximum(np.int64(KEPT_SHARE * length), FLOOR_TOKENS)
    return np.minimum(np.minimum(length, kept), max(1, window * 3 // 4))


def compress(tokens: Tokens, window: int) -> Tokens:
    """Keeps the two ends."""
    kept = int(compressed_length(len(tokens), window))
    return np.concatenate([tokens[: kept // 2], tokens[len(tokens) - (kept - kept // 2) :]])
