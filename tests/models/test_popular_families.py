"""The manual's table of popular families is true."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoConfig

from spectre_ray.kernels.torch_backend import TorchKernels
from spectre_ray.models.architecture import Architecture
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.fields import ModelError
from tests.kernels.passes import load, logits_of, random_tokens
from tests.models.test_transformers_backend import GROUPED, write_with_transformers

MANUAL = (Path(__file__).parents[2] / "docs/models.md").read_text()
VERDICTS = {
    family: verdict.replace("`", "")
    for families, verdict in re.findall(
        r"^\|.*\| (`.*`) \| (.*) \|$",
        MANUAL.split("## Popular families")[1].split("\n## ")[0].split("|---|\n")[1],
        re.MULTILINE,
    )
    for family in re.findall("`(.*?)`", families)
}
FEW_EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def families(verdict):
    listed = [family for family in VERDICTS if VERDICTS[family].startswith(verdict)]
    assert listed
    return listed


def default_outline(folder, family):
    AutoConfig.for_model(family).save_pretrained(folder)
    return Checkpoint(folder).outline


@pytest.mark.parametrize("family", families("Natively"))
def test_a_native_family_runs_on_our_decoder(tmp_path, family):
    assert isinstance(default_outline(tmp_path, family), Architecture)


@pytest.mark.parametrize("family", families("No: "))
def test_a_refused_family_is_given_the_manuals_reason(tmp_path, family):
    with pytest.raises(ModelError, match=VERDICTS[family].removeprefix("No: ")):
        default_outline(tmp_path, family)


@pytest.mark.parametrize("family", families("Through transformers"))
def test_another_family_passes_the_check_and_gives_transformers_logits(tmp_path, family):
    outline, sequences = default_outline(tmp_path / "default", family), random_tokens(30)
    tiny = GROUPED | FEW_EXPERTS | {"head_dim": 16, "pad_token_id": 0}
    if family in ("gpt2", "gpt_neox"):
        tiny = {}
    theirs = write_with_transformers(tmp_path, outline.family, **tiny)
    with torch.no_grad():
        expected = theirs(torch.tensor(sequences)).logits

    assert not isinstance(outline, Architecture)
    Checkpoint(tmp_path).check_weights()
    actual = logits_of(load(tmp_path, TorchKernels()), sequences, chunk=21)
    np.testing.assert_allclose(actual, expected, atol=5e-4)
