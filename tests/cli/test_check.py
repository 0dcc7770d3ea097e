import json
import re
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from spectre_ray.cli import app
from spectre_ray.deployments.serve_file import ServeFile
from spectre_ray.trial.shapes import QWEN3
from tests.support.checkpoints import byte_tokenizer

CONFIGS = sorted(Path(__file__).parents[2].glob("serve_configs/*.yaml"))


@pytest.fixture
def check(tmp_path):
    """Of Qwen3's shapes, with no weights."""

    def source(name, config, **tokenizer):
        (folder := tmp_path / name).mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        byte_tokenizer(**tokenizer).save(str(folder / "tokenizer.json"))
        return {"name": name, "source": str(folder)}

    models = [source("[big]", QWEN3.target), source("small", QWEN3.drafter)]
    models.append(source("stranger", QWEN3.drafter, reverse=True))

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
    assert "[big] can borrow small\n  stranger has another vocabulary" in result.stdout
    assert "small can borrow no other model" in result.stdout


def test_it_warns_of_more_ranks_than_cores(check, monkeypatch):
    monkeypatch.setattr("spectre_ray.deployments.machine.usable_cores", lambda: 4)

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
    monkeypatch.setattr("spectre_ray.deployments.machine.total_memory_bytes", lambda: gib << 30)

    assert (f"than this machine's {gib}.0 GiB" in check("--gpus", "0").stdout) == warns


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"tensor_parallel": 3}, "models[0].tensor_parallel is 3; 64 heads over 8 KV heads do not"),
        ({"quantization": "awq"}, "models[0].quantization is 'awq'; it must be 'none' or 'int8'"),
        ({"device": "tpu"}, "models[0].device is 'tpu'"),
        ({"device": "cpu", "num_gpus": 0.5}, "are for a GPU, and device is cpu"),
        ({"num_gpus": 2}, "for more, use tensor_parallel"),
        ({"num_gpus": 0.5, "tensor_parallel": 2}, "each rank needs a whole GPU"),
    ],
)
def test_it_fails_with_the_cause(check, keys, cause):
    result = check(**keys)

    assert result.exit_code == 1
    assert cause in result.stderr


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.name)
def test_a_shipped_config_is_valid(path):
    assert len(ServeFile.read(path).fleets["fleet"].models) >= 2
