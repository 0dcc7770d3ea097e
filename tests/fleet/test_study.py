"""`spectre study --live` on a real fleet."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.real_fleet import Served, emulated, eventually

pytestmark = pytest.mark.fleet


def test_each_arm_gets_a_new_fleet_and_the_old_config_is_put_back(tmp_path, weightless):
    head = emulated("head", weightless, 20, replicas={"max": 2, "initial": 2, "down_delay_s": 1})
    cheaper = {"head": {"speculation.policy": "off", "replicas": 1, "max_model_len": 500}}
    source = {"rates": [2], "duration_s": 8, "prompt_tokens": 16, "answer_tokens": 50}
    keys = {"fleet": "fleet.yaml", "traffic": {"source": source}, "seeds": 1}
    keys["arms"] = [{"name": "scaled"}, {"name": "fixed", "set": cheaper}]
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(keys))

    with Served(tmp_path, {"models": [head]}) as fleet:
        fleet.wait_until_listening()
        command = [Path(sys.executable).with_name("spectre"), "study", tmp_path / "study.yaml"]
        command += ["--live", "--url", fleet.url, "--address", fleet.dashboard]
        command += ["--out", tmp_path / "out"]
        with fleet.load("head", 2, max_tokens=200):
            refused = subprocess.run(command, capture_output=True, text=True, check=False)
        assert "head has had a request" in refused.stderr

        eventually(lambda: all((r["load"]["idle_s"] or 0) > 10 for r in fleet.replicas("head")))
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        assert "Nothing differs." in fleet.apply([head], "--dry-run").stdout

    with (tmp_path / "out/results.csv").open() as file:
        scaled, fixed = csv.DictReader(file)
    assert (scaled["basis"], scaled["requests"]) == ("emulated", fixed["requests"])
    assert float(fixed["gpu_hours"]) == pytest.approx(8 / 3600, rel=1e-4)
    run = json.loads((tmp_path / "out/runs/setting-1-seed-0.json").read_text())
    assert run["snapshots"][0]["models"]["head"]["running"] == 2
    assert "head goes from 2 to 1 replica(s)" in [each["subject"] for each in run["decisions"]]
    assert {request["outcome"] for request in run["requests"]} == {"ok"}
