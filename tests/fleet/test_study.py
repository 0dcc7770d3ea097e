"""`spectre study --live` on a real fleet. Each run is a restart, so there is only one."""

import csv
import json

import pytest
import yaml
from typer.testing import CliRunner

from spectre_ray.cli import app
from spectre_ray.tools.study import live
from tests.support.real_fleet import Served, emulated, eventually
from tests.tools.conftest import _signals_are_put_back  # noqa: F401

pytestmark = pytest.mark.fleet


def test_an_arm_gets_its_own_fleet_and_the_old_one_is_put_back(tmp_path, weightless, monkeypatch):
    head = emulated("head", weightless, 20)
    scaled = {"head": {"replicas": {"max": 2, "initial": 2, "down_delay_s": 1}}}
    source = {"rates": [2], "duration_s": 8, "prompt_tokens": 16, "answer_tokens": 50}
    keys = {"fleet": "fleet.yaml", "traffic": {"source": source}, "seeds": 1}
    keys["arms"] = [{"name": "scaled", "set": scaled}]
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(keys))

    with Served(tmp_path, {"models": [head]}) as fleet:
        fleet.wait_until_listening()
        command = ["study", str(tmp_path / "study.yaml"), "--out", str(tmp_path / "out")]
        command += ["--live", "--url", fleet.url, "--address", fleet.dashboard]
        with fleet.load("head", 1):
            eventually(lambda: fleet.replica("head")["load"]["idle_s"] is not None)
            assert "head has had a request" in CliRunner().invoke(app, command).stderr

        earlier = fleet.replica("head")["id"]
        monkeypatch.setattr(live, "_QUIET_S", 1)
        eventually(lambda: fleet.replica("head")["load"]["idle_s"] > 1)
        done = CliRunner().invoke(app, command)
        assert done.exit_code == 0, done.output
        assert "Nothing differs." in fleet.apply([head], "--dry-run").stdout

    with (tmp_path / "out/results.csv").open() as file:
        (row,) = csv.DictReader(file)
    assert row["basis"] == "emulated"
    assert 8 < 3600 * float(row["gpu_hours"]) < 16.001  # two replicas, and then one
    run = json.loads((tmp_path / "out/runs/setting-1-seed-0.json").read_text())
    assert earlier not in json.dumps(run)  # so the router, too, has started afresh
    assert run["snapshots"][0]["models"]["head"]["running"] == 2
    assert "head goes from 2 to 1 replica(s)" in [each["subject"] for each in run["decisions"]]
    assert {request["outcome"] for request in run["requests"]} == {"ok"}
