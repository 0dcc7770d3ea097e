"""What a fresh process computes, and what it has to compile first."""

import os
import subprocess
import sys

import numpy as np
import pytest

from spectre_ray.kernels.isa import HOST
from tests.kernels.passes import ODD_SIZES, sample_logits
from tests.support.checkpoints import write_checkpoint


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("odd"), **ODD_SIZES)


@pytest.fixture
def in_another_process(odd, tmp_path, pytestconfig):
    def run(**environment):
        command = [sys.executable, "-m", "tests.kernels.passes", odd, tmp_path / "out.npz"]
        subprocess.run(command, cwd=pytestconfig.rootpath, env=os.environ | environment, check=True)
        with np.load(tmp_path / "out.npz") as result:
            return dict(result)

    return run


@pytest.mark.parametrize(
    "isa",
    [
        pytest.param(isa, marks=[pytest.mark.extended] if isa == "neon" else [])
        for isa in ("avx512", "avx2", "neon")
        if isa != HOST.name
    ],
)
def test_another_tile_shape_gives_the_same_bits(odd, in_another_process, isa):
    result = in_another_process(SPECTRE_CPU_ISA=isa)

    assert result["isa"] == isa
    np.testing.assert_array_equal(result["logits"], sample_logits(odd))


def test_a_second_process_loads_every_kernel_from_disk(odd, in_another_process):
    logits = sample_logits(odd)
    result = in_another_process()

    assert result["compiles"] == 0
    np.testing.assert_array_equal(result["logits"], logits)


def test_an_unknown_instruction_set_is_refused_with_the_choices():
    command = [sys.executable, "-c", "import spectre_ray.kernels.isa"]
    environment = os.environ | {"SPECTRE_CPU_ISA": "mmx"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)

    assert result.returncode != 0
    assert "SPECTRE_CPU_ISA is 'mmx'; use one of amx, avx512, avx2" in result.stderr
