"""LoRA adapters: PEFT's answers, alone and mixed, from a bounded number of LoRA slots."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from spectre_ray.controller.policy import Policy
from spectre_ray.engine import gpu_loading
from spectre_ray.engine.loading import load_model
from spectre_ray.engine.lora_slots import LoraSlots
from spectre_ray.engine.request import ADAPTER_FAULT, Tenant
from spectre_ray.kernels.batch import Batch, Run
from spectre_ray.kernels.cpu import CpuKernels
from spectre_ray.kernels.torch_backend import TorchKernels
from spectre_ray.models.adapter import WEIGHTS, Adapter
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.fields import ModelError
from spectre_ray.worker.commands import Cancel
from tests.support.adapters import is_pefts_answer, pefts_logits, write_adapter
from tests.support.checkpoints import update_json, write_checkpoint
from tests.support.gpu import FakeGpu, fast_ops, gpu_engine
from tests.support.memory_fleet import MemoryFleet, make_engine, make_request, paired, plain

KINDS = [
    {},
    {"r": 9, "use_rslora": True, "target_modules": ["q_proj", "v_proj"]},
    {"r": 1, "target_modules": ["down_proj", "k_proj"], "layers_to_transform": [1]},
    {"rank_pattern": {"up_proj": 7}, "alpha_pattern": {"layers.0.self_attn.o_proj": 30}},
]


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return [write_adapter(tiny, folder / str(i), i, **kind) for i, kind in enumerate(KINDS)]


def served(engine, *requests):
    fleet = MemoryFleet()
    node = fleet.add("model", engine, policy=Policy.OFF)
    for request in requests:
        node.submit(request)
    fleet.run()
    engine.runner = node.runner.runner
    return [fleet.answer(request.id) for request in requests]


@pytest.mark.parametrize("lora_slots", [1, 4])
def test_adapters_give_pefts_tokens_mixed_in_a_batch_and_alone(tiny, adapters, lora_slots):
    requests = [make_request(n, 20, adapter=each) for n, each in enumerate([None, *adapters] * 2)]
    answers = served(make_engine(tiny, threads=2, lora_slots=lora_slots), *requests)
    alone = make_engine(tiny, lora_slots=1)
    for request, answer in zip(requests[:5], answers, strict=False):
        assert is_pefts_answer(tiny, request, answer.tokens)
        assert answer.tokens == plain(alone, request).tokens
    assert answers[1].tokens != plain(alone, make_request(1, 20)).tokens


@pytest.mark.parametrize("kernels", [CpuKernels, TorchKernels])
def test_each_backend_gives_pefts_logits_and_a_new_adapter_replaces_all_of_the_old(
    tiny, adapters, kernels
):
    model = load_model(Checkpoint(tiny), kernels(), max_positions=32)
    bank, tokens = model.add_lora_slots(2, 9), list(range(3, 14))
    for slot, adapter in ((1, 1), (2, 3), (1, 0), (2, 2)):
        bank.install(slot, bank.read(adapters[adapter]).factors)
    batch = Batch.of([Run(tokens, 0, [slot], adapter=slot) for slot in range(3)])
    logits = np.asarray(model.forward(batch, model.new_cache(3))).reshape(3, len(tokens), -1)
    for ours, adapter in zip(logits, (None, adapters[0], adapters[2]), strict=True):
        assert np.allclose(ours, pefts_logits(tiny, adapter, tokens), atol=2e-4)


def test_a_gpus_graphs_serve_adapters_that_are_loaded_after_they_were_recorded(
    monkeypatch, tiny, adapters
):
    monkeypatch.setattr(gpu_loading, "vetted_ops", lambda *_: fast_ops())
    engine = gpu_engine(tiny, gpu := FakeGpu(), lora_slots=2, max_adapter_rank=9)
    requests = [make_request(n, 8, adapter=each) for n, each in enumerate([None, *adapters[:3]])]
    replays, answers = gpu.replays, served(engine, *requests)
    assert gpu.replays > replays
    assert all(is_pefts_answer(tiny, r, a.tokens) for r, a in zip(requests, answers, strict=True))


def test_a_rows_logits_do_not_depend_on_the_others_adapters(tiny, adapters):
    model = load_model(Checkpoint(tiny), CpuKernels(2), max_positions=32)
    bank, tokens = model.add_lora_slots(2, 9), list(range(3, 14))
    for slot in (1, 2):
        bank.install(slot, bank.read(adapters[slot - 1]).factors)
    runs, cache = [Run(tokens, 0, [slot], adapter=slot) for slot in range(3)], model.new_cache(3)
    alone = np.concatenate([model.forward(Batch.of([run]), cache) for run in runs])
    assert np.array_equal(model.forward(Batch.of(runs), cache), alone)


def test_the_prefix_cache_keeps_adapters_apart_even_in_one_folder(tiny, adapters, tmp_path):
    engine, folder = make_engine(tiny, lora_slots=1), shutil.copytree(adapters[0], tmp_path / "a")

    def cached(adapter):
        request = make_request(0, 4, prompt_tokens=70, adapter=adapter and str(adapter))
        return plain(engine, request).usage.cached_tokens

    assert list(map(cached, (None, folder, adapters[1], folder))) == [0, 0, 0, 64]
    cached(adapters[1])
    shutil.copytree(adapters[3], folder, dirs_exist_ok=True)
    assert cached(folder) == 0


def test_an_adapter_that_is_listed_again_with_new_weights_is_read_again(tiny, adapters, tmp_path):
    engine, folder = (
        make_engine(tiny, lora_slots=2),
        str(shutil.copytree(adapters[0], tmp_path / "a")),
    )
    old = plain(engine, make_request(0, 8, adapter=folder, adapter_stamp=1))
    shutil.copytree(adapters[3], folder, dirs_exist_ok=True)
    new = plain(engine, request := make_request(0, 8, adapter=folder, adapter_stamp=2))
    assert is_pefts_answer(tiny, request, new.tokens)
    assert new.tokens != old.tokens


def test_a_base_model_drafts_for_an_adapter(tiny, tmp_path):
    request = make_request(adapter=write_adapter(tiny, tmp_path, size=0.01))
    fleet, target, _ = paired(make_engine(tiny, lora_slots=1), make_engine(tiny))
    target.submit(request)
    fleet.run()
    answer = fleet.answer("r0")
    assert is_pefts_answer(tiny, request, answer.tokens)
    assert answer.usage.drafted > answer.usage.accepted > 20


def test_a_busy_adapter_cannot_keep_another_out_and_the_base_waits_for_neither(tiny, adapters):
    fleet = MemoryFleet()
    node = fleet.add("model", make_engine(tiny, lora_slots=1), policy=Policy.OFF)
    node.submit(make_request(0, 30, adapter=adapters[0]))
    fleet.run_to("r0", 1)
    for number, adapter in enumerate((adapters[1], adapters[0], None), start=1):
        node.submit(make_request(number, 5, adapter=adapter))
    fleet.run()
    assert sorted(fleet.outputs, key=lambda id_: fleet.output_times[id_][-1]) == [
        "r3", "r0", "r1", "r2",
    ]  # fmt: skip


@pytest.mark.parametrize("theirs", [0, 1], ids=["the same adapter", "another"])
def test_one_keys_backlog_does_not_hold_the_lora_slots_against_another_key(tiny, adapters, theirs):
    engine = make_engine(tiny, lora_slots=1, max_running_requests=2)
    fleet = MemoryFleet()
    node = fleet.add("model", engine, policy=Policy.OFF)
    for number in range(12):
        node.submit(make_request(number, 10, adapter=adapters[0], tenant=Tenant("flood")))
    fleet.run_to("r0", 1)
    assert engine.waiting == 10
    node.submit(make_request(99, 5, adapter=adapters[theirs], tenant=Tenant("other")))
    fleet.run()
    assert list(fleet.outputs).index("r99") <= 3
    assert [len(fleet.answer(f"r{number}").tokens) for number in range(12)] == [10] * 12


def test_a_request_that_waits_for_a_lora_slot_costs_the_passes_nothing(tiny, adapters, monkeypatch):
    fleet, tries, assign = MemoryFleet(), [], LoraSlots._assign
    node = fleet.add("model", make_engine(tiny, lora_slots=1), policy=Policy.OFF)
    node.submit(*(make_request(n, 30, adapter=adapters[n]) for n in range(2)))
    fleet.run_to("r0", 3)
    monkeypatch.setattr(LoraSlots, "_assign", lambda *given: tries.append(assign(*given)))
    fleet.run_to("r0", 25)
    assert (node.engine.waiting, tries) == (1, [])
    fleet.run()
    assert len(fleet.answer("r1").tokens) == 30


def test_cancelled_requests_give_up_their_lora_slot_and_their_place(tiny, adapters):
    fleet = MemoryFleet()
    node = fleet.add("model", make_engine(tiny, lora_slots=1), policy=Policy.OFF)
    for number in range(3):
        node.submit(make_request(number, 200 if number < 2 else 5, adapter=adapters[number]))
    fleet.run_to("r0", 1)
    node.worker.obey(Cancel("r1"))
    node.worker.obey(Cancel("r0"))
    fleet.run()
    assert len(fleet.answer("r2").tokens) == 5


def test_an_adapter_that_cannot_be_read_fails_only_its_own_requests(tiny, adapters, tmp_path):
    folder = shutil.copytree(adapters[0], tmp_path / "nan")
    weights = load_file(Path(adapters[0], WEIGHTS))
    next(iter(weights.values()))[0, 0] = torch.nan
    save_file(weights, folder / WEIGHTS)
    requests = [
        make_request(n, 5, adapter=str(each)) for n, each in enumerate((folder, adapters[1]))
    ]
    bad, good = served(make_engine(tiny, lora_slots=1), *requests)
    assert bad.error.startswith(ADAPTER_FAULT)
    assert "not all finite" in bad.error
    assert is_pefts_answer(tiny, requests[1], good.tokens)


@pytest.mark.parametrize(
    "option",
    [
        {"use_dora": True},
        {"peft_type": "IA3"},
        {"bias": "all"},
        {"lora_bias": True},
        {"modules_to_save": ["lm_head"]},
        {"init_lora_weights": "pissa"},
        {"alora_invocation_tokens": [5]},
        {"layer_replication": [[0, 2]]},
        {"task_type": "SEQ_CLS"},
        {"invented_next_year": 3},
    ],
    ids=lambda option: min(option),
)
def test_an_option_that_is_not_computed_is_refused_by_name(tiny, adapters, tmp_path, option):
    folder = shutil.copytree(adapters[0], tmp_path / "a")
    update_json(folder / "adapter_config.json", **option)
    with pytest.raises(ModelError, match=f"has {min(option)} "):
        Adapter(folder).check(Checkpoint(tiny).outline, 9)


def test_an_adapter_that_would_overflow_16_bits_is_refused(tiny, tmp_path):
    model = load_model(Checkpoint(tiny), TorchKernels(dtype=torch.float16), max_positions=32)
    with pytest.raises(ModelError, match=r"not all finite in torch\.float16"):
        model.add_lora_slots(1, 4).read(write_adapter(tiny, tmp_path, size=1e6))


def test_an_adapter_that_does_not_fit_is_refused_with_the_cause(tiny, adapters, tmp_path):
    def fault(adapter, max_rank=9, **shape):
        outline = Checkpoint(write_checkpoint(tmp_path / "base", **shape)).outline
        with pytest.raises(ModelError) as raised:
            Adapter(Path(adapter)).check(outline, max_rank)
        return str(raised.value)

    assert "rank 9; raise max_adapter_rank from 8" in fault(adapters[1], 8)
    assert "trained on another base" in fault(adapters[0], hidden_size=32)
    assert "this model's 1 layers" in fault(adapters[0], num_hidden_layers=1)
    assert "lm_head" in fault(write_adapter(tiny, tmp_path / "head", target_modules=["lm_head"]))
    assert "list a whole model under `models`" in fault(tiny)
