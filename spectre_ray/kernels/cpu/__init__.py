"""The Numba backend. A token's logits depend on nothing but the tokens before it."""

from spectre_ray.kernels.cpu.backend import DRAFTING, CpuKernels

__all__ = ["DRAFTING", "CpuKernels"]
