import re
import subprocess
import sys

import pytest

from spectre_ray.engine.plan import Pick
from spectre_ray.engine.request import Sampling
from spectre_ray.kernels.reference import Ops
from spectre_ray.trial.script import Script

WITHOUT_RAY = """
import runpy, sys
sys.modules.update(dict.fromkeys(["ray", "zmq", "fastapi"]))
runpy.run_module("spectre_ray.trial", run_name="__main__")
"""


def test_a_trial_on_a_cpu_checks_every_kernel_and_times_every_policy():
    command = [sys.executable, "-c", WITHOUT_RAY, "--device", "cpu", "--turns", "1"]
    result = subprocess.run(command, capture_output=True, text=True)

    assert result.returncode == 0, result.stdout + result.stderr
    for phrase in ("Random weights", "right with probability 0.75", "cannot show the overlap"):
        assert phrase in result.stdout
    assert re.findall(r"(\w+) +ok$", result.stdout, re.MULTILINE) == list(Ops._fields)
    rows = [
        re.findall(r"x \[(.*?)\]", line) for line in result.stdout.splitlines() if "x [" in line
    ]
    assert [len(row) for row in rows] == [4, 4, 4]
    assert 2.5 < float(rows[1][0]) < 3.6  # under `ordinary`, 3.05 is expected
    assert (
        len(re.findall(r"\d+ +[\d.]+x$", result.stdout.partition("generate")[2], re.MULTILINE)) == 3
    )


def test_a_scripted_draft_is_right_three_times_in_four():
    script = Script(1000)
    picks = [Pick(Sampling(seed=seed), position) for seed in range(20) for position in range(200)]
    right = sum(script.draft(pick).tokens == script.verify(pick).tokens for pick in picks)

    assert right / len(picks) == pytest.approx(0.75, abs=0.02)
