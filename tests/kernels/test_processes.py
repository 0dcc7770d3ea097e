"""What a fresh process computes, and what it has to compile first."""

import os
import subprocess
import sys

import numpy as np
import pytest

from spectre_ray.kernels.isa import HOST, ISAS
from tests.kernels.passes import ODD_SIZES, sample_logits, warm_model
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
        if (ISAS[isa].lanes, ISAS[isa].tile_rows) != (HOST.lanes, HOST.tile_rows)
    ],
)
def test_another_tile_shape_gives_the_same_bits(odd, in_another_process, isa):
    result = in_another_process(SPECTRE_CPU_ISA=isa)

    assert result["isa"] == isa
    np.testing.assert_array_equal(result["logits"], sample_logits(warm_model(odd)))


def test_a_second_process_loads_every_kernel_from_disk_as_it_warms_up(odd, in_another_process):
    logits = sample_logits(warm_model(odd))
    result = in_another_process()

    assert result["compiles"] == result["late"] == 0
    np.testing.assert_array_equal(result["logits"], logits)


def host_under(**environment):
    code = "from spectre_ray.kernels.isa import HOST; print(HOST.name, HOST.has_amx, HOST.dot)"
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_the_instructions_can_be_forced():
    result = host_under(SPECTRE_CPU_ISA="avx512", SPECTRE_CPU_DOT="portable")

    assert result.stdout.split() == ["avx512", "False", "portable"]


def test_an_unknown_instruction_set_is_refused_with_the_choices():
    result = host_under(SPECTRE_CPU_ISA="mmx")

    assert result.returncode != 0
    assert "SPECTRE_CPU_ISA is 'mmx'; use one of amx, avx512, avx2" in result.stderr
