from types import SimpleNamespace

import pynvml
import pytest

from spectre_ray.config import machine


class FakeNvml:
    NVMLError = pynvml.NVMLError

    def __init__(self):
        self.users = 0
        self.gpus = [
            SimpleNamespace(gpu=90, used=1, total=4),
            SimpleNamespace(gpu=10, used=3, total=4),
        ]

    def nvmlInit(self):
        self.users += 1

    def nvmlShutdown(self):
        self.users -= 1

    def nvmlDeviceGetHandleByIndex(self, index):
        if index >= len(self.gpus):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_INVALID_ARGUMENT)
        return self.gpus[index]

    def nvmlDeviceGetHandleByUUID(self, uuid):
        return {"GPU-second": self.gpus[1]}[uuid]

    def nvmlDeviceGetMemoryInfo(self, gpu):
        return gpu

    nvmlDeviceGetUtilizationRates = nvmlDeviceGetMemoryInfo


@pytest.mark.parametrize(
    ("devices", "load"),
    [
        ([0], (0.9, 0.25)),
        (["GPU-second"], (0.1, 0.75)),
        (["0", "1"], (0.9, 0.75)),
        ([], None),
        ([7], None),
    ],
)
def test_gpu_load_is_the_highest_among_a_replicas_own_devices(monkeypatch, devices, load):
    monkeypatch.setattr(machine, "pynvml", nvml := FakeNvml())
    assert machine.gpu_load(devices) == load
    assert nvml.users == 0


@pytest.mark.parametrize(
    ("majors", "visible", "has_cuda", "usable"),
    [
        ([9, 8, 7], None, True, 2),
        ([9, 9], "1", True, 1),
        ([9, 9], "", True, 0),
        ([9, 9], None, False, 0),
    ],
)
def test_a_gpu_counts_if_it_is_recent_visible_and_torch_can_use_it(
    monkeypatch, majors, visible, has_cuda, usable
):
    nvml = FakeNvml()
    nvml.nvmlDeviceGetCount = lambda: len(majors)
    nvml.nvmlDeviceGetHandleByIndex = majors.__getitem__
    nvml.nvmlDeviceGetCudaComputeCapability = lambda major: (major, 0)
    monkeypatch.setattr(machine, "pynvml", nvml)
    monkeypatch.setattr(machine, "torch_has_cuda", lambda: has_cuda)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    assert (machine.usable_gpus(), nvml.users) == (usable, 0)


def test_absent_nvml_is_no_error(monkeypatch):
    def absent():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", absent)
    assert machine.gpu_load([0]) is None


@pytest.fixture
def cgroup(monkeypatch, tmp_path):
    """On a host with 8 cores of 2 threads, and 900 of 1,000 bytes available."""
    memory = SimpleNamespace(total=1000, available=900)
    monkeypatch.setattr(machine.psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(machine.psutil, "cpu_count", lambda logical: 16 if logical else 8)
    monkeypatch.setattr(machine.os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    (tmp_path / "memory").mkdir()
    return tmp_path


@pytest.mark.parametrize(
    ("file", "limit", "expected"),
    [
        ("memory.max", "max", (1000, 900)),
        ("memory.max", "500", (500, 500)),
        ("memory/memory.limit_in_bytes", "950", (950, 900)),
    ],
)
def test_a_containers_memory_limit_counts(cgroup, file, limit, expected):
    (cgroup / file).write_text(f"{limit}\n")
    assert (machine.total_memory_bytes(), machine.available_memory_bytes()) == expected


@pytest.mark.parametrize(("quota", "cores"), [("max", 8), ("250000", 3), ("10000", 1)])
def test_cores_are_physical_and_within_the_containers_quota(cgroup, quota, cores):
    (cgroup / "cpu.max").write_text(f"{quota} 100000\n")
    assert machine.usable_cores() == cores
