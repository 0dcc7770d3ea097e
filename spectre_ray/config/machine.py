"""What this machine, or this container's share of it, has to offer."""

import contextlib
import importlib.util
import math
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil
import pynvml

_CGROUP = Path("/sys/fs/cgroup")


def _cgroup_numbers(name: str) -> list[int]:
    """Empty where there is no such limit."""
    try:
        return [int(word) for word in (_CGROUP / name).read_text().split()]
    except (OSError, ValueError):
        return []


def total_memory_bytes() -> int:
    limits = _cgroup_numbers("memory.max") + _cgroup_numbers("memory/memory.limit_in_bytes")
    return min([psutil.virtual_memory().total, *limits])


def available_memory_bytes() -> int:
    return min(psutil.virtual_memory().available, total_memory_bytes())


def usable_cores() -> int:
    """Physical ones: a second thread on a core adds neither bandwidth nor multipliers."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if sys.platform == "linux":
        limits.append(len(os.sched_getaffinity(0)))
    if quota := _cgroup_numbers("cpu.max"):
        limits.append(math.ceil(quota[0] / quota[1]))
    return min(limits)


def torch_has_cuda() -> bool:
    """Without importing it."""
    spec = importlib.util.find_spec("torch")
    return bool(spec and spec.origin and any(Path(spec.origin).parent.glob("lib/*torch_cuda*")))


def usable_gpus() -> int:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return capable_gpus()
    return min(capable_gpus(), sum(name.strip() not in ("", "-1") for name in visible.split(",")))


@contextlib.contextmanager
def _nvml() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def capable_gpus() -> int:
    """Those from Ampere on, whether or not this process may see them."""
    if not torch_has_cuda():
        return 0
    with contextlib.suppress(pynvml.NVMLError), _nvml():
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return sum(pynvml.nvmlDeviceGetCudaComputeCapability(gpu)[0] >= 8 for gpu in handles)
    return 0


def gpu_load(devices: Sequence[int | str]) -> tuple[float, float] | None:
    """The highest utilisation and memory share among GPUs, by index or UUID. None without NVML."""
    if not devices:
        return None
    with contextlib.suppress(pynvml.NVMLError), _nvml():
        handles = [
            pynvml.nvmlDeviceGetHandleByIndex(int(device))
            if str(device).isdigit()
            else pynvml.nvmlDeviceGetHandleByUUID(device)
            for device in devices
        ]
        busy = max(pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100 for gpu in handles)
        full = max(m.used / m.total for m in map(pynvml.nvmlDeviceGetMemoryInfo, handles))
        return busy, full
    return None
