"""Chooses each operation's fastest implementation that matches the reference on this device."""

import logging
import os
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spectre_ray.kernels.gpu import library
from spectre_ray.kernels.gpu.samples import Arguments, Samples
from spectre_ray.kernels.interface import LayerCache
from spectre_ray.kernels.reference import REFERENCE, Ops

logger = logging.getLogger(__name__)

GRAPHS = "graphs"
BANNED = "SPECTRE_TORCH_PATH names it"
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_CAUSE_CHARS = 300
_FAST_IN_PLAIN_TORCH = {"normalise", "gate", "route"}
_WAITING_IN_PLAIN_TORCH = {"rotate_and_cache", "attend", "mix_experts"}  # within a pass


class Implementation(NamedTuple):
    title: str
    load: Callable[[], Any]
    needs_triton: bool = True
    fits_graphs: bool = True


def implementations(name: str) -> list[Implementation]:
    """The fastest first. Plain torch stands behind them all."""
    own = partial(_triton, name)
    if name == "fp8_linear":
        widening = Implementation("Triton", partial(_triton, "int8_linear"))
        return [Implementation("torch's FP8 product", own), widening]
    ours, torchs = Implementation("Triton", own), partial(Implementation, needs_triton=False)
    if name == "attend":
        both = Implementation(
            "torch's FlashAttention with Triton", lambda: partial(library.attend_to_prompts, own())
        )
        alone = torchs("torch's FlashAttention", lambda: library.attend, fits_graphs=False)
        return [both, ours, alone]
    if name == "mix_experts":
        return [ours, torchs("torch's grouped product", lambda: library.mix_experts)]
    return [ours]


class Vetting:
    """Records what was tried and what took its place. All ranks reach the same verdicts."""

    def __init__(self, least_of_ranks: Callable[[int], int] = lambda value: value) -> None:
        self.fallbacks: dict[str, str] = {}  # what runs in place of each part, and why
        self.slow: list[str] = []  # those of them that make a replica many times slower
        self.unrecordable: list[str] = []  # and those that a graph cannot hold
        self._least_of_ranks = least_of_ranks
        named = set(os.environ.get("SPECTRE_TORCH_PATH", "").replace(",", " ").split())
        if unknown := named - {*Ops._fields, GRAPHS}:
            raise ValueError(
                f"SPECTRE_TORCH_PATH has {min(unknown)!r}; use {', '.join(Ops._fields)} or {GRAPHS}"
            )
        self.banned = {n for n in (*Ops._fields, GRAPHS) if not least_of_ranks(n not in named)}

    def failure_of(
        self, check: Callable[[], object], survivable: type[Exception] = Exception
    ) -> str | None:
        cause = failure_of(check, survivable)
        return None if self._least_of_ranks(not cause) else cause or "it failed on another rank"

    def fall_back(self, name: str, instead: str, cause: str, is_slow: bool) -> None:
        self.fallbacks[name] = f"{instead}, because {cause}"
        self.slow += [name] * is_slow
        logger.warning("In place of %s: %s", name, self.fallbacks[name])


def vetted_ops(samples: Samples, vetting: Vetting) -> Ops:
    """Of those that the model uses."""
    cases = {name: list(getattr(samples, name)()) for name in Ops._fields}
    return Ops(**{name: _choose(name, each, vetting) for name, each in cases.items() if each})


def _choose(name: str, cases: list[Arguments], vetting: Vetting) -> Any:
    causes: list[str] = []
    for each in implementations(name):
        if each.needs_triton and name in vetting.banned:
            causes = [BANNED]
        elif cause := vetting.failure_of(partial(check, name, each, cases)):
            causes.append(f"{each.title} failed ({cause})")
        else:
            if causes:
                vetting.fall_back(name, each.title, " and ".join(causes), is_slow=False)
            vetting.unrecordable += [name] * (not each.fits_graphs)
            return each.load()
    is_slow = name not in _FAST_IN_PLAIN_TORCH | vetting.banned
    vetting.unrecordable += [name] * (name in _WAITING_IN_PLAIN_TORCH)
    vetting.fall_back(name, "plain torch", " and ".join(causes), is_slow)
    return getattr(REFERENCE, name)


def check(name: str, implementation: Implementation, cases: list[Arguments]) -> None:
    operation = implementation.load()
    for arguments in cases:
        compare(operation, getattr(REFERENCE, name), arguments)


def compare(
    operation: Callable[..., Any], reference: Callable[..., Any], arguments: Arguments
) -> None:
    """Of the results, and of what each leaves in the KV cache."""
    actual, expected = (_effects(each, deepcopy(arguments)) for each in (operation, reference))
    for ours, theirs in zip(actual, expected, strict=True):
        tolerance = _TOLERANCES.get(theirs.dtype, 0)
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


def _effects(operation: Callable[..., Any], arguments: Arguments) -> list[Tensor]:
    result = operation(*arguments)
    caches = [each for each in arguments if isinstance(each, LayerCache)]
    returned = [result] if isinstance(result, Tensor) else list(result)
    return returned + [part for cache in caches for part in (cache.keys, cache.values)]


def _triton(name: str) -> Any:
    from spectre_ray.kernels.gpu.ops import TRITON  # here, where a missing Triton is a fallback

    return getattr(TRITON, name)


def failure_of(check: Callable[[], object], survivable: type[Exception] = Exception) -> str | None:
    try:
        check()
    except survivable as error:  # from Triton's compiler, the driver, or a comparison
        logger.debug("A check failed", exc_info=True)
        return " ".join(f"{type(error).__name__}: {error}".split())[:_CAUSE_CHARS]
    return None
