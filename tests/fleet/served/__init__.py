"""Tests that share one fleet under `spectre serve`. Each leaves it as it found it, but the last."""

LARGE, SMALL = "org/large", "small"  # with real weights, for what depends on logits
TARGET, DRAFTER = '<img src=x onerror="hit()"> [b]é', "tail"  # emulated
HEAD, OURS, STOCK = "head", "ours", "stock"  # emulated, and scaled
SEARCH, BATCH = "search-0123456789abcdef", "batch-0123456789abcdef"  # the named keys' secrets
LENDING = "lending-0123456789abcdef"  # that of a key with which a vLLM server borrows
MODELS = [LARGE, SMALL, TARGET, DRAFTER, HEAD, OURS, STOCK]
