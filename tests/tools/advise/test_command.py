import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from typer.testing import CliRunner

from spectre_ray.cli import app
from spectre_ray.kernels.interface import KernelCacheError
from spectre_ray.tools.advise import profile, replay, run
from spectre_ray.tools.costs import read_profile
from tests.support.checkpoints import write_checkpoint
from tests.support.twins import reversed_twin

TIMINGS = ["--cpu", "--target-ms", "1:100,4:100,64:1600"]
DRAFTER_MS = ["--drafter-ms", "1:5,4:5,64:20"]


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    """A model that recites the alphabet, as any text must come back from its tokens unchanged."""
    folder = write_checkpoint(tmp_path_factory.mktemp("parrot"), num_hidden_layers=1)
    weights = load_file(folder / "model.safetensors")
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        weights[f"model.layers.0.{name}.weight"] *= 0
    weights["lm_head.weight"] = torch.roll(weights["model.embed_tokens.weight"], 1, 0)
    save_file({name: each.clone() for name, each in weights.items()}, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def target(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("weightless") / "target"
    return shutil.copytree(tiny, folder, ignore=shutil.ignore_patterns("*.safetensors"))


@pytest.fixture
def logs(tmp_path):
    answers = {"[bold]up": "abcdefghijklm", "down": "mlkjihgfedcba"}
    lines = [
        json.dumps({"prompt": f"{n}`", "completion": text, "finish_reason": "length", "tag": tag})
        for tag, text in answers.items()
        for n in range(5)
    ]
    (path := tmp_path / "logs.jsonl").write_text("\n".join([*lines, "oops"]))
    return path


@pytest.fixture
def one_answer(tmp_path):
    """For where only the costs matter, since every answer and tag is replayed many times."""
    (path := tmp_path / "one.jsonl").write_text('{"prompt": "a", "completion": "bcd"}')
    return path


@pytest.fixture(autouse=True)
def _short_search(monkeypatch):
    """Where the gain ends is test_replay.py's matter, and takes most of a replay's time."""
    monkeypatch.setattr(replay, "_max_concurrency", lambda *_: 2)


def spectre(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_a_drafter_of_another_vocabulary_is_judged_through_text(logs, target, parrot, tmp_path):
    logs.write_text("\n".join(logs.read_text().splitlines()[:10:6]))  # an answer of each tag
    foreign = reversed_twin(parrot, tmp_path / "foreign")
    options = "--drafter", foreign, *DRAFTER_MS, *TIMINGS, "--json", tmp_path / "advice.json"
    result = spectre("advise", logs, "--target", target, *options)
    (advice,) = json.loads((tmp_path / "advice.json").read_text())["drafters"]
    assert [tag["acceptance"] for tag in advice["tags"]] == [1, 0]
    assert "drafts through text" in " ".join(result.stdout.split())


def test_each_drafter_and_tag_gets_its_verdict(logs, target, parrot, poor, tmp_path):
    alien = write_checkpoint(tmp_path / "alien", tokenizer=Tokenizer(WordLevel({"a": 0}, "a")))
    drafters = [word for each in (parrot, poor, alien) for word in ("--drafter", each, *DRAFTER_MS)]
    out = tmp_path / "advice.json"
    result = spectre("advise", logs, "--target", target, *drafters, *TIMINGS, "--json", out)
    assert result.exit_code == 0, result.output

    advice = json.loads(out.read_text())
    assert (advice["answers"], advice["answer_tokens"]) == (10, 130)
    good, useless, unfit = advice["drafters"]
    assert good["overall"]["acceptance"] == 0.5
    assert [(tag["tag"], tag["acceptance"], tag["verdict"]) for tag in good["tags"]] == [
        ("[bold]up", 1, "use it"),
        ("down", 0, "don't"),
    ]
    assert (useless["verdict"], unfit["verdict"], unfit["overall"]) == ("don't", "don't", None)
    for text in (
        "[bold]up",
        "Skipped 1 record(s)",
        "logs.jsonl line 11: not valid JSON",
        "(simulated)",
        "Sampled logs understate",
        "100 ms for 1, 100 ms for 4",
        f"{poor}: DON'T: only",
        f"{alien}: DON'T: it has another",
    ):
        assert text in result.stdout


@pytest.mark.parametrize(
    ("options", "assumed"),
    [([], "with random weights"), (["--gpu", "l4", "--shared"], "shares the target's GPU")],
)
def test_costs_need_none_of_the_targets_weights(one_answer, target, poor, options, assumed):
    models = "--target", target, "--drafter", poor
    result = spectre("advise", one_answer, *models, "--threads=1", *options)
    assert result.exit_code == 0, result.output
    assert assumed in result.stdout


def test_a_profile_has_a_drafters_int8_copy_and_feeds_advice(one_answer, tiny, poor, tmp_path):
    path = tmp_path / "profile.json"
    assert spectre("profile", tiny, poor, "--json", path, "--threads=1").exit_code == 0
    assert [bool(each.int8) for each in read_profile(path).models.values()] == [False, True]
    result = spectre("advise", one_answer, "--target", tiny, "--drafter", poor, "--profile", path)
    assert "a profile measured with 1 thread(s)" in result.stdout


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--gpu", "V1"], "no roofline for a GPU 'V1'; use one of"),
        (["--tensor-parallel", 2], "it needs --gpu"),
        (TIMINGS, "give both"),
        ([*TIMINGS, *DRAFTER_MS, *DRAFTER_MS], "2 --drafter-ms for 1 --drafter"),
        ([*TIMINGS, "--drafter-ms", "5"], "--drafter-ms: '5' is not"),
        (["--drafter", "./nowhere"], "--drafter ./nowhere: there is no folder"),
        (["missing.jsonl"], "cannot read missing.jsonl"),
    ],
)
def test_a_mistake_is_one_line(logs, target, poor, options, complaint):
    result = spectre("advise", logs, "--target", target, "--drafter", poor, *options)
    assert result.exit_code == 1
    assert complaint in result.stderr


def test_a_mixed_log_gives_the_advice_of_the_targets_records(logs, target, parrot, tmp_path):
    records = [json.loads(line) for line in logs.read_text().splitlines()[:10]]
    names = {"[bold]up": target.name, "down": "other"}
    for index, record in enumerate(records):
        model = names[record.pop("tag")]
        record |= {"model": model, "completion": record["completion"][: 4 + index]}
    logs.write_text(json.dumps(records))
    command = "advise", logs, "--target", target, "--drafter", parrot, *TIMINGS, *DRAFTER_MS
    for options, acceptance, left_out in ([], 1, "other"), (["--logged-as=other"], 0, "target"):
        result = spectre(*command, *options, "--json", tmp_path / "out", "--force")
        advice = json.loads((tmp_path / "out").read_text())
        assert (advice["logged_answers"], advice["other_models"]) == (5, {left_out: 5})
        assert advice["drafters"][0]["overall"]["acceptance"] == acceptance
        assert f"not its answers: '{left_out}' (5)" in result.stdout
        ending = " ".join(result.stdout.rpartition("\n\n")[2].split())
        assert "are few" in ending
        assert ("logged as" in ending) == bool(options)


@pytest.mark.parametrize(
    ("text", "complaint"), [("redacted-by-litellm", "text is redacted"), ("n/a", "texts are alike")]
)
def test_a_log_without_its_texts_is_refused(logs, target, poor, text, complaint):
    turns = [{"role": role, "content": text} for role in ("user", "assistant")]
    logs.write_text(json.dumps([{"messages": turns}] * 20))
    result = spectre("advise", logs, "--target", target, "--drafter", poor)
    assert (result.exit_code, result.stdout) == (1, "")
    assert complaint in result.stderr


def test_an_earlier_result_is_kept_and_no_model_is_opened(logs, tmp_path):
    (path := tmp_path / "out.json").write_text("measured")
    for command in ["advise", logs, "--target=./a", "--drafter=./b"], ["profile", "./a"]:
        assert "add --force" in spectre(*command, "--json", path).stderr
        assert "no folder" in spectre(*command, "--json", path, "--force").stderr
    assert path.read_text() == "measured"


def test_the_log_is_never_overwritten(logs, target, poor):
    result = spectre("advise", logs, "--target", target, "--drafter", poor, "--json", logs)
    assert "--json would overwrite the log" in result.stderr


def test_a_trace_is_sent_to_simulate(tmp_path):
    rows = "TIMESTAMP,ContextTokens,GeneratedTokens\n" + "2023-11-16 18:17:03.97,48,10\n" * 3
    (trace := tmp_path / "trace.csv").write_text(rows)
    error = spectre("advise", trace, "--target=./a", "--drafter=./b").stderr
    assert "a trace of 3 requests" in error
    assert "simulate SCENARIO --trace" in error
    assert "skipped" not in error


@pytest.fixture
def advise(tiny, poor, tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9.jsonl")
    path.write_text(json.dumps({"prompt": "a", "completion": "bc", "tag": "\ud83d"}) + "\noops")
    return ["advise", path, "--target", tiny, "--drafter", poor]


def test_odd_names_a_lone_answer_and_too_many_requests_are_all_reported(advise, tmp_path):
    out = tmp_path / "advice.json"
    result = spectre(*advise, *TIMINGS, *DRAFTER_MS, "--concurrency=3", "--json", out)
    assert result.exit_code == 0, result.output
    assert "--concurrency is 3, but a replica runs about 2" in result.stdout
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

    for module, command in (run, advise), (profile, ["profile", tiny]):
        monkeypatch.setattr(module, "CpuKernels", refuse)
        result = spectre(*command, "--json", tmp_path / "out.json")
        assert (result.exit_code, result.stderr) == (1, "error: no room\n")
