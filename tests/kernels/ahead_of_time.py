"""`ahead_of_time CAPABILITY [DTYPE [HEAD_DIM]]` compiles, with no GPU, all that a replica launches.

The operations are called as they would be, under a driver that names a GPU and launches nothing.
"""

import sys

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from spectre_ray.kernels.gpu.ops import TRITON
from spectre_ray.kernels.gpu.samples import Proportions, Samples
from spectre_ray.kernels.interface import Fp8Scheme

LEAST_SHARED_MEMORY = 99 << 10  # of any GPU from sm_80 on


class Driver:
    def __init__(self, capability):
        self._target = GPUTarget("cuda", capability, 32)

    def get_current_target(self):
        return self._target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def main(capability, dtype="bfloat16", head_dim=128):
    driver.set_active(Driver(int(capability)))
    run = JITFunction.run

    def compile_only(self, *arguments, **options):
        kernel = run(self, *arguments, **options | {"warmup": True})
        assert kernel.asm["cubin"]
        assert f"sm_{capability}" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= LEAST_SHARED_MEMORY, (kernel.name, kernel.metadata.shared)
        print(kernel.name, kernel.metadata.shared)

    JITFunction.run = compile_only
    torch._scaled_mm = lambda x, *_, **__: x  # which is no kernel of ours
    fp8 = Fp8Scheme(is_grouped=True, rounds_activations=True) if int(capability) >= 89 else None
    model = Proportions(5120, 64, 8, int(head_dim), 151_936, True, True, True, True, fp8, 128, 8)
    samples = Samples(model, torch.device("cpu"), getattr(torch, dtype))
    for name, operation in TRITON._asdict().items():
        for arguments in getattr(samples, name)():
            operation(*arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
