"""Builds an engine whose device is emulated. It reads a tokenizer, and imports no torch."""

import time

import numpy as np
from msgspec import Struct
from tokenizers import Tokenizer

from spectre_ray.emulation.costs import Costs
from spectre_ray.emulation.runners import PacedRunner, ScriptedRunner
from spectre_ray.emulation.script import RandomScript
from spectre_ray.engine.engine import Engine, Limits
from spectre_ray.engine.slots import Tokens
from spectre_ray.models.fields import ModelError


class Emulation(Struct, frozen=True):
    costs: Costs
    acceptance: float = RandomScript.acceptance  # of its drafts, by any emulated target


def emulated_engine(
    tokenizer: Tokenizer, end_tokens: frozenset[int], emulation: Emulation, limits: Limits
) -> Engine:
    script = RandomScript(_words(tokenizer), emulation.acceptance)
    runner = PacedRunner(
        ScriptedRunner(script), emulation.costs.seconds, time.monotonic, time.sleep
    )
    return Engine(runner, tokenizer, end_tokens, limits)


def _words(tokenizer: Tokenizer) -> Tokens:
    """The tokens that are plain letters, and so no marker and no part of a character."""
    tokens = sorted(
        set(tokenizer.get_vocab().values()) - tokenizer.get_added_tokens_decoder().keys()
    )
    texts = tokenizer.decode_batch([[token] for token in tokens])
    words = [
        t
        for t, text in zip(tokens, texts, strict=True)
        if text.isascii() and text.strip().isalpha()
    ]
    if len(words) < 2:
        raise ModelError("its tokenizer has no words to emulate an answer with; use another source")
    return np.array(words, np.int32)
