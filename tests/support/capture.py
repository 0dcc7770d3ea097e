"""CUDA's graph capture, for a CPU.

A recording is a list of operations on the very tensors that they had. A replay runs none of the
Python that launched them, so a value that was read on the host, or a tensor that has since been
replaced, stays as it was.
"""

import threading
from functools import wraps

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from spectre_ray.kernels.batch import Batch

_WAITS = {torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default}
_here = threading.local()


class _Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        indices = (
            arguments[1] if operation.name().startswith(("aten::index.", "aten::index_put")) else ()
        )
        if operation in _WAITS or any(getattr(i, "dtype", None) is torch.bool for i in indices):
            raise RuntimeError(f"{operation} waits for the device, which a capture forbids")
        result = operation(*arguments, **options or {})
        if not operation.is_view:
            self.steps.append((operation, arguments, options or {}, result))
        return result

    def replay(self):
        for operation, arguments, options, result in self.steps:
            again = operation(*arguments, **options)
            for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def record(work):
    """Returns the replay."""
    with _Recording() as _here.recording:
        try:
            work()
            return _here.recording.replay
        finally:
            _here.recording = None


def as_kernel(function, has_result=True):
    """One step of a recording, whatever it does inside. It runs meanwhile only for a result."""

    @wraps(function)
    def launch(*arguments, **options):
        if not (recording := getattr(_here, "recording", None)):
            return function(*arguments, **options)
        with _disable_current_modes():
            result = function(*map(_emptied, arguments), **options) if has_result else None
        recording.steps.append((function, arguments, options, result))
        return result

    return launch


def _emptied(argument):
    """While a graph is recorded, its batch holds whatever was left there."""
    if not isinstance(argument, Batch):
        return argument
    zeros = Batch(*map(torch.zeros_like, argument))
    return zeros._replace(slots=zeros.slots - 1)
