"""The ranks of one replica, joined by torch.distributed: NCCL between GPUs, and otherwise gloo."""

import os
from datetime import timedelta
from functools import reduce

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from spectre_ray.engine.listener import listen
from spectre_ray.engine.setup import Rank
from spectre_ray.kernels.batch import Batch, Extent
from spectre_ray.kernels.interface import Array
from spectre_ray.models.ranks import Ranks

_MEETING_TIMEOUT = timedelta(minutes=5)
_PASS_TIMEOUT = timedelta(minutes=30)  # a rank may still be loading; the replica watches for faults
_IDLE_TIMEOUT = timedelta(days=3650)


class Group(Ranks):
    """Only tensors cross between ranks. One process has one group."""

    def __init__(self, rank: Rank, device: torch.device) -> None:
        self.index, self.count = rank.index, rank.count
        if interface := _interface_of(rank.host):
            # The environment may choose the interface between nodes, but not leave loopback.
            choose = os.environ.__setitem__ if rank.host == "127.0.0.1" else os.environ.setdefault
            choose("GLOO_SOCKET_IFNAME", interface)
            choose("NCCL_SOCKET_IFNAME", f"={interface}")
        # Left to itself, the store would listen on every interface.
        listener = None if rank.index else listen(*rank.meeting).detach()
        store = dist.TCPStore(  # type: ignore[attr-defined]
            *rank.meeting, rank.count, not rank.index, _MEETING_TIMEOUT, master_listen_fd=listener
        )
        is_cuda = device.type == "cuda"
        dist.init_process_group(
            "nccl" if is_cuda else "gloo",
            store=store,
            rank=rank.index,
            world_size=rank.count,
            timeout=_PASS_TIMEOUT,
            device_id=device if is_cuda else None,
        )
        self._control = dist.new_group(backend="gloo", timeout=_IDLE_TIMEOUT)

    def all_reduce(self, x: Array) -> Array:
        if isinstance(x, Tensor) and x.is_cuda:
            dist.all_reduce(x)
            return x
        # In order of rank. A ring's order, and so its rounding, would depend on the batch.
        return _like(x, reduce(torch.add, self._gather(x)))

    def all_gather(self, x: Array) -> Array:
        return _like(x, torch.cat(list(self._gather(x)), dim=1)) if len(x) else x

    def least(self, value: int) -> int:
        tensor = torch.tensor([int(value)])
        dist.all_reduce(tensor, dist.ReduceOp.MIN, self._control)
        return int(tensor)

    def announce(self, batch: Batch, int8: bool) -> None:
        dist.broadcast(torch.tensor([int8, *batch.extent]), 0, self._control)
        dist.broadcast(torch.from_numpy(batch.flatten(batch.extent)), 0, self._control)

    def hear(self) -> tuple[Batch, bool]:
        header = torch.empty(1 + len(Extent._fields), dtype=torch.int64)
        dist.broadcast(header, 0, self._control)
        int8, *sizes = header.tolist()
        flat = torch.empty(Extent(*sizes).offsets[-1], dtype=torch.int32)
        dist.broadcast(flat, 0, self._control)
        return Batch.view(flat.numpy(), Extent(*sizes)), bool(int8)

    def _gather(self, x: Array) -> Tensor:
        own = torch.as_tensor(x).contiguous()
        parts = own.new_empty(self.count * len(own), own.shape[1])
        dist.all_gather_into_tensor(parts, own)
        return parts.view(self.count, *own.shape)


def _like(original: Array, result: Tensor) -> Array:
    return result if isinstance(original, Tensor) else result.numpy()


def _interface_of(host: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, each in interfaces if any(a.address == host for a in each)), None)
