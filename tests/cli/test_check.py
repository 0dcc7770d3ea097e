import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from spectre_ray.cli import app
from spectre_ray.deployments.serve_file import ServeFile
from spectre_ray.models.architecture import Architecture
from spectre_ray.models.tensors import needed_tensors
from spectre_ray.tools.trial.shapes import QWEN3
from tests.support.checkpoints import byte_tokenizer, write_checkpoint, write_tokenizer
from tests.support.real_fleet import emulated

CONFIGS = sorted(Path(__file__).parents[2].glob("serve_configs/*.yaml"))


LLAMA_70B = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 8192,
    "intermediate_size": 28_672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}


def hollow(folder, config, **tokenizer):
    """Its weights are a header and a hole, which takes no room on disk."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder, byte_tokenizer(**tokenizer))
    header, end = {}, 0
    for name, shape in needed_tensors(Architecture.from_config(config)).items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    return {"name": folder.name, "source": str(folder)}


def write_applications(folder, **applications):
    usual = {"import_path": "spectre_ray:build_fleet", "route_prefix": None}
    listed = [usual | {"name": name, "args": args} for name, args in applications.items()]
    listed[0]["route_prefix"] = "/"
    file = {"http_options": {"host": "127.0.0.1"}, "applications": listed}
    (folder / "fleet.yaml").write_text(yaml.safe_dump(file))
    return str(folder / "fleet.yaml")


def check_applications(folder, **applications):
    path = write_applications(folder, **applications)
    result = CliRunner().invoke(app, ["check", path, "--gpus", "0"])
    return result.exit_code, result.stderr.splitlines()


@pytest.fixture
def check(tmp_path):
    models = [hollow(tmp_path / "[big]", QWEN3.target), hollow(tmp_path / "small", QWEN3.drafter)]
    models.append(hollow(tmp_path / "stranger", QWEN3.drafter, reverse=True))

    def check(*options, host="127.0.0.1", **keys):
        args = {"models": [models[0] | keys, *models[1:]]}
        file = {"applications": [{"import_path": "spectre_ray:build_fleet", "args": args}]}
        file["http_options"] = {"host": host}
        (tmp_path / "fleet.yaml").write_text(yaml.safe_dump(file))
        return CliRunner().invoke(app, ["check", str(tmp_path / "fleet.yaml"), *options])

    return check


def test_it_shows_each_ranks_memory_and_who_can_draft(check):
    result = check("--gpus", "3", tensor_parallel=2, max_model_len=32768)

    assert result.exit_code == 0, result.output
    assert re.search(r"\[big\] +2 GPU +30\.5 +32,768\+ +4\.0\+ +40\.6\+", result.stdout)
    assert re.search(r"small +0\.5 GPU +1\.1 ", result.stdout)
    assert "In all: 8.0 GiB of main memory and 3 GPU(s)" in result.stdout
    assert "[big] can borrow small, stranger (through text)\n" in result.stdout
    assert "small can borrow no other model" in result.stdout


@pytest.mark.parametrize(
    ("options", "keys", "said"),
    [
        ("--gpu-gib 79.2", {}, "runs 9, in 36,768 tokens of KV on a GPU of 79.2 GiB"),
        ("", {"accelerator_type": "H200"}, "runs 67, in 269,632 tokens of KV on a GPU of 141 GiB"),
        ("", {"accelerator_type": "H200", "max_running_requests": 8}, "runs 8, which is its max"),
        ("", {"kv_cache_gib": 2}, "runs 2, in 8,192 tokens of KV\n"),
        ("", {"max_model_len": 3000}, "runs none, as it takes at most 3,000 tokens"),
        ("", {}, "runs as many as its GPU has room for; give that with --gpu-gib"),
    ],
)
def test_it_counts_the_requests_of_a_length_that_fit(check, options, keys, said):
    result = check("--gpus", "3", "--request-tokens", "4000", *options.split(), **keys)

    assert f"[big] {said}" in result.stdout


@pytest.mark.parametrize(
    ("kind", "ranks", "gib"), [("H100", 1, "32.9"), ("A100", 1, "61.0"), ("H100", 16, "2.5")]
)
def test_fp8_weights_count_as_one_byte_on_a_gpu_that_has_fp8(tmp_path, kind, ranks, gib):
    config = QWEN3.target | {"quantization_config": {"quant_method": "fp8"}}
    model = hollow(tmp_path / "big", config) | {"accelerator_type": kind, "tensor_parallel": ranks}
    path = write_applications(tmp_path, fleet={"models": [model]})

    assert re.search(f"{ranks} {kind} +{gib} ", CliRunner().invoke(app, ["check", path]).stdout)


def test_it_warns_of_more_ranks_than_cores(check, monkeypatch):
    monkeypatch.setattr("spectre_ray.config.machine.usable_cores", lambda: 4)

    assert (
        "more ranks than this machine's 4 cores" in check("--gpus", "0", tensor_parallel=8).stdout
    )


@pytest.mark.parametrize(
    "keys", [{"speculation": {"drafters": ["smal"]}}, {"drafting": {"targets": ["smal"]}}]
)
def test_it_warns_of_a_partner_that_the_file_does_not_have(check, keys):
    warning = "Warning: [big] names 'smal', which is not in this file; did you mean 'small'?"
    assert warning in check("--gpus", "0", **keys).stdout


def test_it_refuses_a_fleet_that_is_open_to_all(check):
    result = check("--gpus", "0", host="0.0.0.0")

    assert result.exit_code == 1
    assert "open_without_keys" in result.stderr


@pytest.mark.parametrize(("gib", "warns"), [(32, True), (1024, False)])
def test_it_says_when_this_machine_is_too_small(check, monkeypatch, gib, warns):
    monkeypatch.setattr("spectre_ray.config.machine.total_memory_bytes", lambda: gib << 30)

    assert (f"than this machine's {gib}.0 GiB" in check("--gpus", "0").stdout) == warns


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"tensor_parallel": 3}, "models[0].tensor_parallel is 3; 64 heads over 8 KV heads do not"),
        (
            {"quantization": "awq"},
            "models[0].quantization is 'awq'; it must be 'none', 'int8', 'w8a8' or 'w4a8'",
        ),
        ({"device": "tpu"}, "models[0].device is 'tpu'"),
        ({"device": "cpu", "num_gpus": 0.5}, "are for a GPU, and device is cpu"),
        ({"num_gpus": 2}, "for more, use tensor_parallel"),
        ({"num_gpus": 0.5, "tensor_parallel": 2}, "each rank needs a whole GPU"),
        ({"chat_template": "/no/such.jinja"}, "cannot read the chat template /no/such.jinja"),
        ({"chat_template": "{{ messages }}"}, "put the template in a file"),
        ({"aliases": ["small"]}, "2 models have the name 'small'"),
        ({"adapters": [{"name": "a", "source": "./none"}]}, "adapters[0] (a): there is no folder"),
        ({"speculation": {"drafters": ["[big]"]}}, "'[big]', which is its only replica"),
        ({"drafting": {"targets": ["small"]}}, "has 'small', but '[big]' is not smaller"),
        ({"accelerator_type": "T4"}, "accelerator_type is 'T4'; use a GPU from Ampere on"),
        ({"accelerator_type": "l4"}, "is 'l4'; Ray matches the case too, so use 'L4'"),
        ({"accelerator_type": "H200", "num_gpus": 0.4}, "and has 56.4"),
    ],
)
def test_it_fails_with_the_cause(check, keys, cause):
    result = check(**keys)

    assert result.exit_code == 1
    assert cause in result.stderr


def test_a_model_is_refused_on_a_gpu_that_cannot_hold_it(tmp_path):
    model = hollow(tmp_path / "70b", LLAMA_70B) | {"accelerator_type": "L4"}

    code, [line] = check_applications(tmp_path, fleet={"models": [model]})
    split = check_applications(tmp_path, fleet={"models": [model | {"tensor_parallel": 8}]})

    assert code == 1
    assert re.search(r"'L4'; each rank needs 14\d\.\d GiB and has 22\.5.*tensor_parallel", line)
    assert split == (0, [])


def test_it_names_every_bad_model_of_every_application(tmp_path, tiny):
    def without(name, file, **options):
        (write_checkpoint(tmp_path / name, **options) / file).unlink()
        return {"name": name, "source": str(tmp_path / name)}

    models = [
        without("a", "model.safetensors"),
        {"name": "b", "source": str(tiny), "max_batch_tokens": 8},
        {"name": "c", "source": str(tiny)},
        without("d", "model-1.safetensors", shards=2),
    ]
    joining = {"join": "fleet", "models": [without("e", "tokenizer.json")]}
    causes = [
        r"fleet: models\[0\].source: .* neither model.safetensors",
        r"fleet: models\[1\]: max_batch_tokens",
        r"fleet: models\[3\].source: .* lacks model-1.safetensors",
        r"more: models\[0\].source: .* no tokenizer.json",
    ]

    code, lines = check_applications(tmp_path, fleet={"models": models}, more=joining)

    assert code == 1
    for cause, line in zip(causes, lines, strict=True):
        assert re.search(cause, line)


def test_a_drafter_in_a_joining_application_is_checked_too(tmp_path, tiny, poor):
    target = {"name": "a", "source": str(tiny), "speculation": {"drafters": ["b"]}}
    drafter = {"name": "b", "source": str(poor), "drafting": {"targets": []}}

    code, [line] = check_applications(
        tmp_path, fleet={"models": [target]}, more={"join": "fleet", "models": [drafter]}
    )

    assert code == 1
    assert "fleet: models[0].speculation.drafters has 'b', which does not have it in" in line


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.name)
def test_a_shipped_config_is_valid(path):
    assert len(ServeFile.read(path).fleets["fleet"].models) >= 2


@pytest.mark.parametrize(
    ("name", "hardware", "pairing"),
    [
        ("emulated", "emulated", "target can borrow drafter"),
        ("emulated-tp1", "1 emulated H200", "qwen3-32b can borrow qwen3-0.6b"),
        ("emulated-tp8", "8 emulated H200", "qwen3-235b-a22b can borrow qwen3-0.6b"),
    ],
)
def test_a_shipped_emulated_fleet_fits_a_laptop(tmp_path, weightless, name, hardware, pairing):
    shipped = (CONFIGS[0].parent / f"{name}.yaml").read_text()
    (path := tmp_path / "fleet.yaml").write_text(
        re.sub(r"HuggingFaceTB/\S+", str(weightless), shipped)
    )

    shown = CliRunner().invoke(app, ["check", str(path)]).stdout

    for expected in (hardware, pairing, "0.5 GiB of main memory and 0 GPU(s)", "is emulated, from"):
        assert expected in shown
    assert "slow" not in shown


@pytest.mark.parametrize(("kind", "warns"), [("A40", True), ("H200", False)])
def test_it_says_when_it_does_not_know_a_cards_size(check, kind, warns):
    result = check("--gpus", "3", accelerator_type=kind)

    assert (result.exit_code, "memory is not known" in result.stdout) == (0, warns)


def shown(folder, models, *options):
    path = write_applications(folder, fleet={"models": models})
    result = CliRunner().invoke(app, ["check", path, "--gpus", "0", *options])
    assert result.exit_code == 0, result.output
    return result.stdout


def copies(model, count, **keys):
    return [model | {"name": f"{model['name']}-{number}"} | keys for number in range(count)]


def test_a_large_fleet_is_grouped_and_ends_with_its_warnings(tmp_path, monkeypatch):
    monkeypatch.setattr("spectre_ray.config.machine.total_memory_bytes", lambda: 64 << 30)
    small = hollow(tmp_path / "small", QWEN3.drafter)
    models = copies(small, 190, drafting={"targets": ["big-0", "big-1", "big-2", "gone"]})
    models += copies(hollow(tmp_path / "big", QWEN3.target), 5)
    models += copies(small | {"name": "off"}, 5, speculation={"policy": "off"})

    lines = (text := shown(tmp_path, models)).splitlines()

    assert len(lines) < 25
    assert re.search(r"big-0 and 4 more +CPU +61\.0 .*\n small-0 and 194 more +CPU", text)
    assert "big-0 and 2 more can borrow small-0 and 194 more" in lines
    assert "big-3 and big-4 can borrow off-0 and 4 more" in lines
    assert "small-0 and 189 more can borrow no other model" in lines
    assert "  for small-0, small-1 is not smaller (likewise small-2 and 197 more)" in lines
    assert "No drafter for off-0 and 4 more: its policy is off" in lines
    assert re.match(r"Warning: small-0 names 'gone'.*likewise small-1 and 188 more", lines[-3])
    assert re.match(r"Warning: .* more memory than this machine's 64.0 GiB", lines[-2])


def test_models_that_all_differ_fit_two_screens_unless_all_are_asked_for(tmp_path, weightless):
    models = [
        emulated(f"m{n}", weightless, 1 + n, replicas=1 + n, drafting={"targets": [f"gone-{n}"]})
        for n in range(30)
    ]
    models += [emulated(f"lender{n}", weightless, 1.5 + n) for n in range(30)]

    brief, whole = shown(tmp_path, models), shown(tmp_path, models, "--all")

    assert len(brief.splitlines()) < 60
    for rest in ("more, none larger", "more models each have 1 or more", "and 20 more such"):
        assert rest in brief
    assert "m1 can borrow lender0\n  m0 does not have it in drafting.targets" in whole
    assert whole.count("Warning: m") == 30


def test_a_large_fleets_shared_fault_is_told_once(tmp_path, tiny):
    models = copies({"name": "lost", "source": "./absent"}, 20)
    models.append({"name": "b", "source": str(tiny), "max_batch_tokens": 8})

    code, [lost, other] = check_applications(tmp_path, fleet={"models": models})

    assert code == 1
    assert lost.endswith("there is no folder './absent' (likewise models[1] and 18 more)")
    assert "models[20]: max_batch_tokens" in other


def test_it_writes_utf8_in_an_ascii_locale(tmp_path, weightless):
    models = [emulated("模型", weightless, 1, replicas=2)]
    path = write_applications(tmp_path, fleet={"models": models})
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONIOENCODING": ""}

    output = subprocess.check_output(
        [sys.executable, "-m", "spectre_ray.cli", "check", path], env=env, encoding="utf-8"
    )

    assert re.search("模型 +2 × emulated", output)
