"""All that is asked of CUDA itself."""

import os
from collections.abc import Callable
from typing import NamedTuple

import torch


class NoGpuError(Exception):
    pass


class Memory(NamedTuple):
    """In bytes."""

    total: int
    free: int
    held: int  # by this process's tensors


class Gpu:
    def __init__(self, index: int = 0, has_peers: bool = False) -> None:
        # Loading leaves gaps between the weights, which the KV pool could not otherwise use.
        # Among ranks, whose memory NCCL may share, the allocator is left as it is.
        if not has_peers and "PYTORCH_ALLOC_CONF" not in os.environ:
            os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
        if not torch.cuda.is_available():
            needs = ", and needs driver 580 or later" * (torch.version.cuda or "").startswith("13.")
            raise NoGpuError(f"torch {torch.__version__} finds no GPU here{needs}")
        self.device = torch.device("cuda", index)
        torch.cuda.set_device(self.device)
        capability = torch.cuda.get_device_capability(self.device)
        self.has_fp8 = capability >= (8, 9)  # Ada, or newer
        self.has_fp8_groups = (
            capability[0] == 9
        )  # torch takes a scale for each group on Hopper only

    @property
    def bandwidth(self) -> float:
        """As it is rated, in bytes a second."""
        card = torch.cuda.get_device_properties(self.device)
        return float(2 * card.memory_clock_rate * 1e3 * card.memory_bus_width / 8)

    def memory(self) -> Memory:
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(self.device)
        return Memory(total, free, torch.cuda.memory_reserved(self.device))

    def wait(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()

    def recorder(self) -> Callable[[Callable[[], object]], Callable[[], None]]:
        """Returns `record(work) -> replay`. Its graphs share memory, so run one at a time."""
        pool = torch.cuda.graph_pool_handle()

        def record(work: Callable[[], object]) -> Callable[[], None]:
            graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
            # NCCL's watchdog thread makes CUDA calls of its own meanwhile.
            capture = torch.cuda.graph(graph, pool, capture_error_mode="thread_local")
            try:
                with capture:
                    work()
            finally:
                torch.cuda.set_stream(stream)  # which a capture that fails does not restore
            return graph.replay

        return record
