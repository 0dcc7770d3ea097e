import pytest

from spectre_ray.kernels.gpu import ops
from tests.support.gpu import fast_ops


@pytest.fixture
def reference_kernels(monkeypatch):
    """Where the test is not of Triton, whose interpreter is slow."""
    monkeypatch.setattr(ops, "TRITON", fast_ops())
