import re
import subprocess
import sys
from types import SimpleNamespace

from spectre_ray.engine.setup import Device, Dtype, gpu_working_bytes, kv_block_bytes
from spectre_ray.kernels.gpu import ops
from spectre_ray.kernels.gpu.device import Memory
from spectre_ray.kernels.reference import REFERENCE, Ops
from spectre_ray.models.architecture import Architecture
from spectre_ray.trial import engines, run, timing
from spectre_ray.trial.shapes import TINY
from tests.support.gpu import DEVICE, GIB, FakeGpu

WITHOUT_RAY = """
import runpy, sys
sys.modules.update(dict.fromkeys(["ray", "zmq", "fastapi", "pydantic"]))
runpy.run_module("spectre_ray.trial", run_name="__main__")
"""


def test_a_trial_on_a_cpu_checks_every_kernel_and_times_every_policy():
    command = [sys.executable, "-c", WITHOUT_RAY, "--device", "cpu", "--turns", "1"]
    result = subprocess.run(command, capture_output=True, text=True)

    assert result.returncode == 0, result.stdout + result.stderr
    for phrase in ("Random weights", "75% of draft tokens are right", "cannot show the overlap"):
        assert phrase in result.stdout
    assert re.findall(r"(\w+) +ok$", result.stdout, re.MULTILINE) == list(Ops._fields)
    rows = [
        re.findall(r"x \[(.*?)\]", line) for line in result.stdout.splitlines() if "x [" in line
    ]
    assert [len(row) for row in rows] == [4, 4, 4]
    assert 2.5 < float(rows[1][0]) < 3.6  # under `ordinary`, 3.05 is expected
    assert (
        len(re.findall(r"\d+ +[\d.]+x$", result.stdout.partition("generate")[2], re.MULTILINE)) == 3
    )


def test_on_a_gpu_short_of_memory_a_batch_shares_its_kv_and_is_marked(monkeypatch, capsys):
    if DEVICE.type == "cpu":
        monkeypatch.setattr(ops, "TRITON", REFERENCE)  # the interpreter is too slow for this
    monkeypatch.setattr(engines, "_BATCH_TOKENS", 16)
    monkeypatch.setattr(timing, "_TIMED_ROUNDS", 2)
    monkeypatch.setattr(run, "Peer", lambda *_: SimpleNamespace(tokens_per_s=lambda cell: None))
    gpu = FakeGpu(Memory(GIB, GIB, 0))
    shapes = TINY._replace(batches=(1, 3), dtype=Dtype.FLOAT16)

    monkeypatch.setattr(engines, "kv_room", lambda *_: room_for(shapes, blocks=6))
    assert run.run_trial(shapes, gpu, turns=1)

    output = capsys.readouterr().out
    assert [line.endswith("*") for line in output.splitlines() if "x [" in line] == [
        False,
        True,
        True,
    ]
    assert "ok, and so are their graphs" in output
    assert "Plain at batch 1 reads weights at" in output
    assert output.count("out of memory") == 3
    assert gpu.replays > 100
    assert gpu.replays > 1.5 * gpu.waits  # a draft's steps share one wait


def room_for(shapes, blocks):
    return sum(
        model.parameters * 2
        + gpu_working_bytes(model, shapes.dtype, 16)
        + blocks * kv_block_bytes(model, Device.CUDA, shapes.dtype, 1)
        for model in map(Architecture.from_config, (shapes.target, shapes.drafter))
    )
