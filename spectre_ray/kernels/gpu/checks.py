"""Lets a Triton operation be used only once it has matched the reference on this very device."""

import logging
import os
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor

from spectre_ray.kernels.gpu.samples import Arguments, Samples
from spectre_ray.kernels.interface import LayerCache
from spectre_ray.kernels.reference import REFERENCE, Ops

logger = logging.getLogger(__name__)

GRAPHS = "graphs"
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_CAUSE_CHARS = 300


class Vetting:
    """Records what was tried and what fell back to torch. All ranks reach the same verdicts."""

    def __init__(self, least_of_ranks: Callable[[int], int] = lambda value: value) -> None:
        self.fallbacks: dict[str, str] = {}  # the cause for each
        self._least_of_ranks = least_of_ranks
        self._banned = set(os.environ.get("SPECTRE_TORCH_PATH", "").replace(",", " ").split())
        if unknown := self._banned - {*Ops._fields, GRAPHS}:
            raise ValueError(
                f"SPECTRE_TORCH_PATH has {min(unknown)!r}; use {', '.join(Ops._fields)} or {GRAPHS}"
            )

    def passes(
        self, name: str, check: Callable[[], object], survivable: type[Exception] = Exception
    ) -> bool:
        is_allowed = self._least_of_ranks(name not in self._banned)
        cause = _failure_of(check, survivable) if is_allowed else "SPECTRE_TORCH_PATH names it"
        if self._least_of_ranks(not cause):
            return True
        self.fallbacks[name] = cause = cause or "it failed on another rank"
        logger.warning("Using plain torch in place of %s: %s", name, cause)
        return False


def vetted_ops(samples: Samples, vetting: Vetting) -> Ops:
    def check(name: str) -> None:
        operation = _triton(name)
        for arguments in getattr(samples, name)():
            compare(operation, getattr(REFERENCE, name), arguments)

    sound = [name for name in Ops._fields if vetting.passes(name, partial(check, name))]
    return Ops(**{name: _triton(name) for name in sound})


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


def _failure_of(check: Callable[[], object], survivable: type[Exception]) -> str | None:
    try:
        check()
    except survivable as error:  # from Triton's compiler, the driver, or a comparison
        logger.debug("A check failed", exc_info=True)
        return " ".join(f"{type(error).__name__}: {error}".split())[:_CAUSE_CHARS]
    return None
