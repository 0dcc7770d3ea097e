import re
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml

from spectre_ray.config.schema import EmulateConfig
from spectre_ray.engine.gpu_sampler import GpuSampler
from spectre_ray.engine.setup import Device, Dtype, gpu_working_bytes, kv_block_bytes
from spectre_ray.kernels.gpu import ops
from spectre_ray.kernels.gpu.device import Gpu, Memory
from spectre_ray.kernels.reference import REFERENCE, Ops
from spectre_ray.kernels.torch_backend import TorchKernels
from spectre_ray.models.architecture import Architecture
from spectre_ray.tools.trial import answers, engines, kernels, passes, run, timing
from spectre_ray.tools.trial.shapes import TINY
from spectre_ray.trial import PARTS
from tests.support.gpu import DEVICE, GIB, FakeGpu, fast_ops, rank_on_a_cpu

WITHOUT_RAY = """
import runpy, sys
sys.modules.update(dict.fromkeys(["ray", "zmq", "fastapi", "starlette", "pydantic"]))
from spectre_ray.tools.trial import timing
timing._TIMED_ROUNDS, timing._ROWS_IN_A_TURN = 2, 1
runpy.run_module("spectre_ray.trial", run_name="__main__")
"""
SHAPES = TINY._replace(
    target=TINY.target | {"num_hidden_layers": 1}, dtype=Dtype.FLOAT16, pass_tokens=(1, 2, 4, 8)
)


def table(report, title):
    """The cells of each row, below its head."""
    section = report.partition(f"## {title}\n")[2].partition("\n## ")[0]
    return [line[2:-2].split(" | ") for line in section.splitlines() if line.startswith("| ")][1:]


def test_a_trial_on_a_cpu_needs_no_web_stack_and_times_every_policy():
    command = [sys.executable, "-c", WITHOUT_RAY, "--device", "cpu", "--turns", "1", "--only"]
    result = subprocess.run([*command, *PARTS[2:-1]], capture_output=True, text=True)

    assert result.returncode == 0, result.stdout + result.stderr
    for phrase in ("random weights", "75% of draft tokens are right", "cannot show the overlap"):
        assert phrase in " ".join(result.stdout.split())
    assert [len(table(result.stdout, title)) for title in ("Passes", "Speculation")] == [4, 4]


def test_our_plain_decoding_is_set_beside_transformers(monkeypatch, capsys):
    monkeypatch.setattr(timing, "_TIMED_ROUNDS", 2)
    monkeypatch.setattr(timing, "_ROWS_IN_A_TURN", 1)

    assert run.run_trial(TINY, None, turns=1, parts=["policies", "transformers"])

    assert [row[-1][-1] for row in table(capsys.readouterr().out, "transformers")] == ["×"] * 2


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(ops, "TRITON", fast_ops())
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(run, "gc", SimpleNamespace(collect=lambda: 0))  # slow among many modules
    monkeypatch.setattr(timing, "_TIMED_ROUNDS", 2)
    monkeypatch.setattr(timing, "_ROWS_IN_A_TURN", 1)
    monkeypatch.setattr(passes, "_REPEATS", 1)
    monkeypatch.setattr(run, "Peer", lambda *_: SimpleNamespace(tokens_per_s=lambda cell: None))


@pytest.mark.usefixtures("quick")
def test_on_a_gpu_every_part_runs_and_a_batch_that_shares_its_kv_is_marked(monkeypatch, capsys):
    gpu = FakeGpu(Memory(GIB, GIB, 0))
    monkeypatch.setattr(engines, "kv_room", lambda *_: room_for(SHAPES, blocks=16))
    monkeypatch.setattr(kernels, "_BATCHES", [(2, 3, 40)])
    sizes = {"_EXPERTS": 8, "_HIDDEN": 32, "_WIDTH": 16, "_LAYERS": 1, "_TIMINGS": 1, "_REPLAYS": 1}
    for name, size in sizes.items():
        monkeypatch.setattr(kernels, name, size)

    assert run.run_trial(SHAPES, gpu, turns=2, parts=PARTS)

    report = capsys.readouterr().out
    assert {f"`{name}`" for name in Ops._fields} == {
        r[0].split(",")[0] for r in table(report, "Kernels")
    }
    assert {row[2] for row in table(report, "Kernels")} == {"ok"}
    assert len(timings := table(report, "Our kernels and torch's")) == 4
    assert all(cell.replace(",", "").isdigit() for row in timings for cell in row[1:])
    assert [row[-1] for row in table(report, "Sampling")] == ["the same"] * len(passes.KINDS)
    assert [row[0] for row in table(report, "Speculation")] == ["1", "4†", "1", "2", "4†"]
    assert [row[1:] for row in table(report, "Answers")] == [["ok", "needs two GPUs"]] * 4
    assert len(table(report, "Other weights")) == (4 if gpu.has_fp8 else 2)
    goals = table(report, "Goals")
    assert [row[2] for row in goals] == ["75%", "75%", "2.20×", "2.20×", "1.50×"]
    assert goals[0][3] == "**missed**"
    assert goals[-1][0].endswith("the 4 that fit, with 100 tokens of context†")
    blocks = map(yaml.safe_load, re.findall(r"(?s)```yaml\n(.*?)```", report))
    target, drafter = (EmulateConfig.model_validate(each["emulate"]) for each in blocks)
    timed = np.array(table(report, "Passes"), float)
    profiled = [[n, ms, drafter.pass_ms[n]] for n, ms in target.pass_ms.items()]
    assert profiled == np.maximum.accumulate(timed).tolist()
    assert target.kv_tokens > 0
    assert report.count("out of memory") == 2


@pytest.mark.usefixtures("quick")
@pytest.mark.parametrize("open_gpu", [FakeGpu, lambda: None], ids=["on a GPU", "on a CPU"])
def test_a_wrong_kernel_fails_the_trial_although_the_next_choice_is_right(
    monkeypatch, capsys, open_gpu
):
    def wrong(x, *others):
        return REFERENCE.mix_experts(x, *others) + 1

    monkeypatch.setattr(ops, "TRITON", ops.TRITON._replace(mix_experts=wrong))
    monkeypatch.setattr(kernels, "_variants", lambda model, _: [("it", "mix_experts", model)])

    assert not run.run_trial(TINY, open_gpu(), turns=1, parts=["kernels"])
    ours, torchs = (row[2] for row in table(capsys.readouterr().out, "Kernels"))
    assert (ours.split(":")[0], torchs) == ("AssertionError", "ok")


@pytest.mark.usefixtures("quick")
def test_a_part_that_breaks_off_fails_the_trial_and_the_rest_still_run(monkeypatch, capsys):
    monkeypatch.setattr(engines, "kv_room", lambda *_: 0)

    assert not run.run_trial(TINY, FakeGpu(), turns=1, parts=["passes", "transformers"])

    report = " ".join(capsys.readouterr().out.split())
    assert re.search("broke off: .*try --tiny.*## transformers.*Failed: the pair", report)


def mapping_only_in_fp32(kernels, batch, lora_slots):
    """Which is the reference's dtype."""
    return (batch.adapters[:, None] > 0) & (kernels.dtype is torch.float32)


@pytest.mark.usefixtures("quick")
@pytest.mark.parametrize(
    ("owner", "name", "fault", "failed"),
    [
        (TorchKernels, "lora_mapping", mapping_only_in_fp32, 1),
        (GpuSampler, "_keys", lambda *_: np.uint64(1), 2),
        (GpuSampler, "feed", lambda *_: None, 3),
    ],
    ids=["an adapter is ignored", "the seed is", "a chain's own tokens are"],
)
def test_a_wrong_answer_fails_the_trial(monkeypatch, capsys, owner, name, fault, failed):
    monkeypatch.setattr(owner, name, fault)

    assert not answers.check_answers(SHAPES, FakeGpu())

    results = [row[1] for row in table(capsys.readouterr().out, "Answers")]
    assert [index for index, result in enumerate(results) if result != "ok"] == [failed]


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="NCCL needs a GPU for each rank")
def test_two_ranks_as_processes_record_graphs_and_give_a_cpus_answers():
    open_gpu = partial(Gpu, has_peers=True) if DEVICE.type == "cuda" else rank_on_a_cpu

    assert list(answers.check_ranks(SHAPES, open_gpu).values()) == [None] * 3


@pytest.mark.usefixtures("quick")
def test_a_sampler_that_ignores_a_rule_is_caught():
    ignoring = ops.TRITON._replace(penalise=lambda logits, _: logits.to(torch.float32, copy=True))
    work = passes.PassCase(8, 5, 40, kind=passes.Kind(passes.Sampling(repetition_penalty=50)))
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
