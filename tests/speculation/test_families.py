"""Speculation leaves every native family's greedy text unchanged."""

import pytest

from spectre_ray.controller.policy import Policy
from tests.support.checkpoints import FAMILIES, write_checkpoint
from tests.support.memory_fleet import make_engine, make_request, paired, plain


@pytest.mark.parametrize("rounding", ["none", "int8", "w4a8"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_batch_with_drafts_gives_the_tokens_of_each_request_alone(tmp_path, family, rounding):
    large = write_checkpoint(tmp_path / "target", **FAMILIES[family])
    small = write_checkpoint(tmp_path / "drafter", noise=0.04, **FAMILIES[family])
    requests = [make_request(number, 30, 10 + 20 * number) for number in range(3)]
    alone = make_engine(large, quantization=rounding)
    policy = Policy.HYBRID if rounding == "none" else Policy.AUTO
    fleet, target, _ = paired(
        make_engine(large, quantization=rounding), make_engine(small), policy=policy
    )
    target.submit(*requests)
    fleet.run()

    answers = [fleet.answer(request.id) for request in requests]
    assert [answer.tokens for answer in answers] == [plain(alone, each).tokens for each in requests]
    assert 0 < sum(a.usage.accepted for a in answers) < sum(a.usage.drafted for a in answers)
