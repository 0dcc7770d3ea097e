import numpy as np
import pytest

from spectre_ray.emulation.costs import CostError, Costs, PassCosts, parse_timings, typed
from spectre_ray.emulation.roofline import gpu_named, kv_tokens, roofline, weights_read
from spectre_ray.engine.plan import Plan, Shape
from spectre_ray.models.architecture import Architecture
from spectre_ray.tools import ToolError
from spectre_ray.tools.costs import CostProfile, read_profile

QWEN3 = {"vocab_size": 151_936, "num_attention_heads": 64}
DENSE = Architecture.from_config(
    QWEN3
    | {"model_type": "qwen3", "hidden_size": 5120, "intermediate_size": 25_600}
    | {"num_hidden_layers": 64, "num_key_value_heads": 8}
)
MIXTURE = Architecture.from_config(
    QWEN3
    | {"model_type": "qwen3_moe", "hidden_size": 4096, "intermediate_size": 12_288}
    | {"num_hidden_layers": 94, "head_dim": 128, "num_experts": 128, "moe_intermediate_size": 1536}
)


def row(start, count, picks, steps=1):
    return Plan(*np.array([[0, start, count, picks, 0, picks, steps]]).T)


def test_typed_timings_are_joined_and_continued_by_straight_lines():
    passes = typed(parse_timings("8:20, 1=18ms,64:34"), on_gpu=True).exact
    times = [passes.seconds(Shape(tokens)) for tokens in (1, 8, 36, 120)]
    assert times == pytest.approx([0.018, 0.020, 0.027, 0.048])


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("1:18", "at least one more"),
        ("2:18,8:19", "one for 1 token"),
        ("1:0.0009,8:19", "use 0.001 to 600,000 ms"),
        ("1:18,8:600001", "use 0.001 to 600,000 ms"),
        ("1:18,8:2.4", "not a token's"),
        ("1:18,5,8:19", "'5' is not"),
        ("1:18,1:19", "'1:19' is not a new"),
    ],
)
def test_unfit_timings_are_refused(text, complaint):
    with pytest.raises(CostError, match=complaint):
        typed(parse_timings(text), on_gpu=True)


def test_a_plan_pays_for_drafts_context_and_attention_but_not_a_prompts_logits():
    passes = PassCosts([(1, 1.0), (2, 2.0)], context_s=0.01, attention_s=0.001, head_share=0.25)
    verify, prefill = row(start=100, count=3, picks=3), row(start=0, count=4, picks=0)
    assert passes.plan_seconds(verify) == pytest.approx(3 + 1.03 + 0.001 * (101 + 102 + 103))
    assert passes.plan_seconds(prefill) == pytest.approx(3 + 0.04 + 0.01)


def test_a_chain_costs_what_its_steps_would():
    passes = PassCosts([(1, 1.0), (2, 1.5)], context_s=0.01, attention_s=0.001)
    steps = [row(100, 1, 1).join(row(50, 1, 1)), row(101, 1, 1), row(102, 1, 1)]
    chain = row(100, 1, 1, steps=3).join(row(50, 1, 1))
    assert passes.plan_seconds(chain) == pytest.approx(sum(map(passes.plan_seconds, steps)))


def test_a_roofline_is_flat_until_the_multipliers_bind():
    passes = roofline(DENSE, gpu_named("h200")).exact
    one, some, many = (passes.seconds(Shape(tokens)) for tokens in (1, 128, 2048))
    assert one == some == pytest.approx(64e9 / 3.6e12 + 64 * 3e-5, rel=0.01)
    assert many == pytest.approx(2048 * 64e9 / 593e12 + 64 * 3e-5, rel=0.01)
    assert passes.context_s == pytest.approx(2**18 / 3.6e12)


def test_ranks_share_the_weights_and_pay_for_all_reduce():
    one, eight = (roofline(DENSE, gpu_named("H100"), n).exact.seconds(Shape(1)) for n in (1, 8))
    assert eight == pytest.approx((one - 64 * 3e-5) / 8 + 64 * 5e-5, rel=0.01)
    assert kv_tokens(DENSE, gpu_named("L4")) < 0 < kv_tokens(DENSE, gpu_named("L4"), 4)


def test_a_mixture_reads_its_active_weights_for_one_token_and_all_for_many():
    assert weights_read(MIXTURE, 1) == pytest.approx(22e9, rel=0.03)
    assert weights_read(MIXTURE, 256) == pytest.approx(235e9, rel=0.01)


def test_a_profile_is_read_back_and_another_file_is_named(tmp_path):
    path, passes = tmp_path / "profile.json", PassCosts([(1, 0.1), (8, 0.2)], 1e-6)
    profile = CostProfile(models={"m": Costs(passes, "made up", int8=passes)})
    path.write_bytes(profile.encode())
    assert read_profile(path) == profile
    with pytest.raises(CostError, match="has no 'other', only 'm'"):
        profile.costs_of("other")
    for text, complaint in [
        (b'{"format_version": 2}', "has format 2"),
        (profile.encode().replace(b"[8,", b"[1,"), "rising sizes"),
        (profile.encode().replace(b"0.2", b"-1"), "is not a profile"),
        (profile.encode().replace(b"0.2", b"601"), "<= 600"),
    ]:
        path.write_bytes(text)
        with pytest.raises(ToolError, match=complaint):
            read_profile(path)
