"""A short soak, on tiny models."""

import re
import subprocess
import sys

import pytest

pytestmark = pytest.mark.fleet


def test_a_short_soak_changes_no_answer_and_leaves_nothing_behind(steady):
    command = [sys.executable, "-m", "spectre_ray.cli", "soak", "--minutes", "0.3", "--seed", "1"]
    command += ["--target", steady["target"], "--drafter", steady["drafter"]]
    done = subprocess.run(command, capture_output=True, text=True, check=False)

    assert done.returncode == 0, done.stdout + done.stderr
    for seen in ("answered as the reference", "hung up", "refused with a 429", "(killed|frozen)"):
        assert re.search(seen, done.stdout)
