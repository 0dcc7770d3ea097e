"""Every operation, in Triton."""

from spectre_ray.kernels.gpu.attention import attend
from spectre_ray.kernels.gpu.fp8 import fp8_linear
from spectre_ray.kernels.gpu.matmul import int8_linear, mix_experts, route
from spectre_ray.kernels.gpu.rows import gate, normalise, rotate_and_cache
from spectre_ray.kernels.gpu.sampling import penalise, pick
from spectre_ray.kernels.reference import Ops

TRITON = Ops(
    normalise, gate, int8_linear, fp8_linear, rotate_and_cache, attend, route, mix_experts,
    penalise, pick,
)  # fmt: skip
