import json
import os

import pytest
from typer.testing import CliRunner

from spectre_ray.cli import app
from spectre_ray.kernels.interface import KernelCacheError
from spectre_ray.tools.advise import pricing, run

TIMINGS = ["--cpu", "--target-ms", "1:100,64:400", "--drafter-ms", "1:5,64:20"]


@pytest.fixture
def advise(tiny, poor, tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9.jsonl")
    path.write_text(json.dumps({"prompt": "a", "completion": "bc", "tag": "\ud83d"}) + "\noops")
    return ["advise", path, "--target", tiny, "--drafter", poor]


def spectre(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_odd_names_a_lone_answer_and_too_many_requests_are_all_reported(advise, tmp_path):
    out = tmp_path / "advice.json"
    result = spectre(*advise, *TIMINGS, "--concurrency=33", "--json", out)
    assert result.exit_code == 0, result.output
    assert "--concurrency is 33, but a replica runs about" in result.stdout
    assert "Adds   Ends at" in result.stdout

    advice = json.loads(out.read_text())
    assert (advice["format_version"], advice["logged_answers"], advice["answers"]) == (1, 1, 1)
    assert advice["skipped"][0]["place"] == r"caf\udce9.jsonl line 2"
    [tag] = advice["drafters"][0]["tags"]
    assert (tag["tag"], tag["answers"], tag["verdict"]) == (r"\ud83d", 1, "too few")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--gpu=H100", "--tensor-parallel=3"], "--tensor-parallel is 3: 4 heads over 2 KV heads"),
        (["--drafter", "./caf\udce9"], "its name is not valid UTF-8"),
    ],
)
def test_a_model_that_cannot_be_used_so_is_refused(advise, options, complaint):
    result = spectre(*advise, *options)
    assert result.exit_code == 1
    assert complaint in result.stderr


def test_kernels_that_cannot_be_kept_are_one_line(advise, tiny, tmp_path, monkeypatch):
    def refuse(threads):
        raise KernelCacheError("no room")

    for module, command in (run, advise), (pricing, ["profile", tiny]):
        monkeypatch.setattr(module, "CpuKernels", refuse)
        result = spectre(*command, "--json", tmp_path / "out.json")
        assert (result.exit_code, result.stderr) == (1, "error: no room\n")
