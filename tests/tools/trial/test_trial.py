import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from spectre_ray.tools.trial.__main__ import PARTS

from spectre_ray.engine.setup import Device, Dtype, gpu_working_bytes, kv_block_bytes
from spectre_ray.kernels.gpu import ops
from spectre_ray.kernels.gpu.device import Memory
from spectre_ray.kernels.reference import REFERENCE, Ops
from spectre_ray.models.architecture import Architecture
from spectre_ray.tools.trial import engines, kernels, passes, run, timing
from spectre_ray.tools.trial.shapes import TINY
from tests.support.gpu import GIB, FakeGpu, fast_ops, stand_in_for_cuda_libraries

WITHOUT_RAY = """
import runpy, sys
sys.modules.update(dict.fromkeys(["ray", "zmq", "fastapi", "pydantic"]))
runpy.run_module("spectre_ray.trial", run_name="__main__")
"""
SHAPES = TINY._replace(batches=(1, 4), dtype=Dtype.FLOAT16, pass_tokens=(1, 2, 4, 8))


def table(report, title):
    """The cells of each row, below its head."""
    section = report.partition(f"## {title}\n")[2].partition("\n## ")[0]
    return [line[2:-2].split(" | ") for line in section.splitlines() if line.startswith("| ")][1:]


def test_a_trial_on_a_cpu_needs_no_web_stack_and_times_every_policy():
    command = [sys.executable, "-c", WITHOUT_RAY, "--device", "cpu", "--turns", "1", "--only"]
    result = subprocess.run([*command, *PARTS[1:]], capture_output=True, text=True)

    assert result.returncode == 0, result.stdout + result.stderr
    for phrase in ("random weights", "75% of draft tokens are right", "cannot show the overlap"):
        assert phrase in " ".join(result.stdout.split())
    assert [len(table(result.stdout, title)) for title in ("Passes", "Speculation")] == [5, 3]
    assert all(row[-1].endswith("×") for row in table(result.stdout, "transformers"))


@pytest.fixture
def quick(monkeypatch):
    stand_in_for_cuda_libraries(monkeypatch)
    monkeypatch.setattr(ops, "TRITON", fast_ops())
    monkeypatch.setattr(timing, "_TIMED_ROUNDS", 2)
    monkeypatch.setattr(timing, "_ROWS_IN_A_TURN", 1)
    monkeypatch.setattr(passes, "_REPEATS", 1)
    monkeypatch.setattr(run, "Peer", lambda *_: SimpleNamespace(tokens_per_s=lambda cell: None))


@pytest.mark.usefixtures("quick")
def test_on_a_gpu_every_part_runs_and_a_batch_that_shares_its_kv_is_marked(monkeypatch, capsys):
    gpu = FakeGpu(Memory(GIB, GIB, 0))
    monkeypatch.setattr(engines, "kv_room", lambda *_: room_for(SHAPES, blocks=16))
    monkeypatch.setattr(kernels, "_BATCHES", [(2, 3, 40)])
    for name, size in {"_EXPERTS": 8, "_HIDDEN": 32, "_WIDTH": 16, "_LAYERS": 1}.items():
        monkeypatch.setattr(kernels, name, size)

    assert run.run_trial(SHAPES, gpu, turns=2, parts=PARTS)

    report = capsys.readouterr().out
    assert {f"`{name}`" for name in Ops._fields} == {
        r[0].split(",")[0] for r in table(report, "Kernels")
    }
    assert len(table(report, "Our kernels and torch's")) == 4
    assert [row[-1] for row in table(report, "Sampling")] == ["the same"] * len(passes.KINDS)
    assert [row[0] for row in table(report, "Speculation")] == ["1", "4†", "2", "4†"]
    assert len(table(report, "Weights of 8 bits")) == 3
    assert re.search(r"reads memory at \d+% of", report)
    assert report.count("out of memory") == 2


@pytest.mark.usefixtures("quick")
def test_a_wrong_kernel_fails_the_trial(monkeypatch, capsys):
    monkeypatch.setattr(ops, "TRITON", ops.TRITON._replace(gate=lambda x: 2 * REFERENCE.gate(x)))

    assert not run.run_trial(TINY, FakeGpu(), turns=1, parts=["kernels"])
    assert "| `gate` | Triton: AssertionError" in capsys.readouterr().out


@pytest.mark.usefixtures("quick")
def test_a_sampler_that_ignores_a_rule_is_caught():
    ignoring = ops.TRITON._replace(penalise=lambda logits, _: logits.to(torch.float32, copy=True))
    work = passes.Work(8, 5, 40, kind=passes.Kind(passes.Sampling(repetition_penalty=50)))
    verdicts = [
        passes.samples_as_the_host(
            SimpleNamespace(vocab_size=50, kv_blocks=4, ops=each), FakeGpu(), work
        )
        for each in (ops.TRITON, ignoring)
    ]

    assert verdicts == [True, False]


def room_for(shapes, blocks):
    return sum(
        model.parameters * 2
        + gpu_working_bytes(model, shapes.dtype, max(shapes.pass_tokens))
        + blocks * kv_block_bytes(model, Device.CUDA, shapes.dtype, 1)
        for model in map(Architecture.from_config, (shapes.target, shapes.drafter))
    )
