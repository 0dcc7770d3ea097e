"""Files as earlier releases wrote them, which must open whole. Never write them again."""

import csv
import json
import shutil
from pathlib import Path

import msgspec
import pytest
from typer.testing import CliRunner

from spectre_ray.api.access import digest
from spectre_ray.cli import app
from spectre_ray.config.keys_file import read_keys_file
from spectre_ray.tools.advise.result import AdviceReport
from spectre_ray.tools.costs import read_profile
from spectre_ray.tools.sim.scenario.pair import PairCell
from spectre_ray.tools.sim.scenario.schema import PairSection
from tests.tools.conftest import _signals_are_put_back  # noqa: F401

HERE = Path(__file__).parent


def spectre(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == 0, result.output


def load(path):
    return json.loads(path.read_text())


def assert_keeps(new, old, place="$"):
    """`new` may have more keys."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert key in new, f"{place}.{key}"
            assert_keeps(new[key], value, f"{place}.{key}")
    elif isinstance(old, list):
        for index, pair in enumerate(zip(new, old, strict=True)):
            assert_keeps(*pair, f"{place}[{index}]")
    elif ".interval_95" not in place:  # which is computed anew
        assert new == pytest.approx(old), place


def reread(value, kind):
    return json.loads(msgspec.json.encode(msgspec.json.decode(json.dumps(value), type=kind)))


def test_a_sweep_of_format_1_keeps_its_texts_and_figures(tmp_path):
    spectre("bench", "--from", HERE / "sweep_1.json", "--json", tmp_path / "new.json")
    old, new = load(HERE / "sweep_1.json"), load(tmp_path / "new.json")
    (cell,), (figures,) = new["cells"], new["figures"]
    for arm, waves in cell["arms"].items():
        texts = [row["text"] for wave in waves for row in wave["requests"]]
        assert texts == [row["text"] for row in old["requests"] if row["arm"] == arm]
        for name in ("end_to_end_tokens_per_s", "decode_tokens_per_s", "accepted_length"):
            assert figures["arms"][arm][name] == pytest.approx(old["arms"][arm][name])
    assert figures["equations"]["speculative"] == old["equation"]


def test_a_sweep_of_format_2_keeps_its_samples_and_figures(tmp_path):
    spectre("bench", "--from", HERE / "sweep_2.json", "--json", tmp_path / "new.json")
    old = load(HERE / "sweep_2.json")
    del old["figures"][0]["notes"]
    assert_keeps(load(tmp_path / "new.json"), old)


def test_a_run_of_traffic_keeps_its_requests_and_figures(tmp_path):
    spectre("bench", "--from", HERE / "traffic_1.json", "--json", tmp_path / "new.json")
    assert_keeps(load(tmp_path / "new.json"), load(HERE / "traffic_1.json"))


def test_a_profile_keeps_every_cost():
    path = HERE / "profile_1.json"
    assert_keeps(json.loads(read_profile(path).encode()), load(path))


def test_a_keys_file_keeps_every_secret_and_limit():
    search = "search", 16, {"smollm2-1.7b", "support-bot"}, False
    assert {
        secret: (each.tenant.name, each.tenant.weight, each.models, each.is_admin)
        for secret, each in read_keys_file(str(HERE / "keys_1.yaml")).items()
    } == {
        digest("search-old-0123456789"): search,
        digest("search-new-0123456789"): search,
        digest("evals-0123456789abcdef"): ("nightly-evals", 1, None, False),
        digest("admin-0123456789abcdef"): ("on-call", 4, None, True),
    }


def test_advice_keeps_every_figure():
    old = load(HERE / "advice_1.json")
    assert_keeps(reread(old, AdviceReport), old)


def test_a_scenario_runs_with_its_profile_and_writes_a_pair_as_it_did(tmp_path):
    spectre("simulate", HERE / "scenario_1.yaml", "--out", tmp_path)
    old, new = load(HERE / "pair_1.json"), load(tmp_path / "pair.json")
    assert old.keys() <= new.keys()
    assert_keeps(new["study"], old["study"])
    assert PairSection.model_validate(old["study"]) == PairSection.model_validate(new["study"])
    assert_keeps(reread(old["cells"], list[PairCell]), old["cells"])
    settings = load(tmp_path / "lending.json")["settings"]
    assert settings["traffic"]["source"]["bursts"] == [{"at_s": 1, "duration_s": 1, "rate": 2}]
    assert settings["traffic"]["models"] == ["head", "tail-1", "tail-2"]
    assert (settings["target"]["share"], settings["prices"]["head"]["output"]) == (0.8, 3)


def test_a_study_runs_and_its_csv_keeps_every_column(tmp_path, weightless):
    fleet = (HERE / "study_1_fleet.yaml").read_text().replace("SOURCE", str(weightless))
    (tmp_path / "study_1_fleet.yaml").write_text(fleet)
    spectre("study", shutil.copy(HERE / "study_1.yaml", tmp_path), "--out", tmp_path)
    paths = HERE / "results_1.csv", tmp_path / "results.csv"
    old, new = (list(csv.DictReader(path.read_text().splitlines())) for path in paths)
    for before, now in zip(old, new, strict=True):
        assert before.keys() <= now.keys()
        for key in ("arm", "setting", "seed", "group", "charged_s", "basis", "format_version"):
            assert now[key] == before[key]
