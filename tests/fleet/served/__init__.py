"""Tests that share one fleet under `spectre serve`. Each leaves it as it found it, but the last."""

LARGE, SMALL = "org/large", "small"  # with real weights, for what depends on logits
TARGET, DRAFTER = '<img src=x onerror="hit()"> [b]é', "tail"  # emulated
HEAD, OURS, STOCK = "head", "ours", "stock"  # emulated, and scaled
MODELS = [LARGE, SMALL, TARGET, DRAFTER, HEAD, OURS, STOCK]
