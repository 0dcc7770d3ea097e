"""The ranks of one replica, joined by torch.distributed: NCCL between GPUs, and otherwise gloo."""

import os
import socket
from collections.abc import Sequence
from datetime import timedelta
from functools import reduce
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import psutil
import torch
import torch.distributed as dist
from msgspec import msgpack
from numpy.typing import NDArray
from torch import Tensor

from spectre_ray.engine.listener import listen
from spectre_ray.engine.setup import Rank
from spectre_ray.kernels.interface import Array
from spectre_ray.models.ranks import Ranks

_MEETING_TIMEOUT = timedelta(minutes=5)
_PASS_TIMEOUT = timedelta(days=1)  # a rank may still be loading; the replica watches for faults
_NO_PORT = 1 << 16
_CALLS = msgpack.Decoder(tuple[int, list[tuple[str, tuple[int, ...], bytearray]]])


class Group(Ranks):
    """Only arrays cross between ranks. One process has one group."""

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
        self._control = dist.new_group(backend="gloo", timeout=_PASS_TIMEOUT)
        self._lines = self._connect(rank.meeting[0])

    def all_reduce(self, x: Array) -> Array:
        if isinstance(x, Tensor) and x.is_cuda:
            dist.all_reduce(x)
            return x
        # In order of rank. A ring's order, and so its rounding, would depend on the batch.
        return _like(x, reduce(torch.add, self._gather(x)))

    def all_gather(self, x: Array) -> Array:
        return _like(x, torch.cat(self._gather(x), dim=1)) if len(x) else x

    def least(self, value: int) -> int:
        tensor = torch.tensor([int(value)])
        dist.all_reduce(tensor, dist.ReduceOp.MIN, self._control)
        return int(tensor)

    def announce(self, call: int, arrays: Sequence[NDArray[Any]]) -> None:
        if self.index:
            return
        frame = msgpack.encode([call, [(a.dtype.str, a.shape, a.tobytes()) for a in arrays]])
        for line in self._lines:
            line.send_bytes(frame)

    def hear(self) -> tuple[int, list[NDArray[Any]]]:
        call, arrays = _CALLS.decode(self._lines[0].recv_bytes())
        return call, [np.frombuffer(data, kind).reshape(shape) for kind, shape, data in arrays]

    def _connect(self, host: str) -> list[Connection]:
        """Rank 0 to each other one. It listens only until they have all come."""
        if self.index:
            port = self.least(_NO_PORT)
            return [_line(socket.create_connection((host, port), _MEETING_TIMEOUT.seconds))]
        with listen(host, 0) as listener:
            listener.settimeout(_MEETING_TIMEOUT.seconds)
            self.least(listener.getsockname()[1])
            return [_line(listener.accept()[0]) for _ in range(1, self.count)]

    def _gather(self, x: Array) -> list[Tensor]:
        """Into a list: torch has renamed its gather into one tensor since 2.11."""
        own = torch.as_tensor(x).contiguous()
        parts = list(own.new_empty(self.count, *own.shape))
        dist.all_gather(parts, own)
        return parts


def _line(connected: socket.socket) -> Connection:
    connected.setblocking(True)
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(connected.detach())


def _like(original: Array, result: Tensor) -> Array:
    return result if isinstance(original, Tensor) else result.numpy()


def _interface_of(host: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, each in interfaces if any(a.address == host for a in each)), None)
