"""`device: emulated` in a fleet's file."""

import pytest
import yaml

from spectre_ray import build_fleet
from spectre_ray.config.footprint import GIB, check_memory
from spectre_ray.config.schema import FleetConfig
from spectre_ray.config.survey import survey
from spectre_ray.config.validation import ConfigError
from spectre_ray.engine.plan import Shape
from spectre_ray.kernels.batch import BLOCK_TOKENS
from spectre_ray.router.eligibility import cannot_pair

TIMED = {"pass_ms": {1: 20, 640: 24}}
QWEN3_32B = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 5120,
    "intermediate_size": 25600,
    "num_hidden_layers": 64,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 40960,
}
H200 = {"gpu": "H200", "config": QWEN3_32B}


@pytest.fixture
def model(weightless):
    def model(emulate, name="m", **keys):
        usual = {"name": name, "source": str(weightless), "device": "emulated"}
        return usual | {"emulate": emulate} | keys

    return model


def surveyed(*models):
    return survey(FleetConfig.parse({"models": list(models)}), gpus=8)


def pass_s(footprint, shape=Shape(1)):  # noqa: B008
    return footprint.emulation.costs.exact.seconds(shape)


def test_typed_timings_price_a_pass_and_it_takes_a_gpus_limits(model):
    # Serve passes the file on as JSON, whose keys are strings.
    keys = {"pass_ms": {"1": 20, "640": 24}, "context_us": 1, "kv_tokens": 3200, "acceptance": 0.5}
    (found,) = surveyed(model(keys))
    limits = found.limits(GIB)

    assert pass_s(found, Shape(640, 1000)) == pytest.approx(0.025)
    assert found.emulation.acceptance == 0.5
    assert (limits.kv_blocks * BLOCK_TOKENS, limits.max_model_len) == (3200, 3200)
    assert (limits.max_running_requests, limits.max_batch_tokens) == (128, 2048)
    assert limits.free_tokens > 100


@pytest.mark.parametrize("keys", [{"tensor_parallel": 2}, {"quantization": "int8"}])
def test_a_roofline_follows_the_ranks_and_the_quantization(model, keys):
    whole, halved = surveyed(model(H200), model(H200, "other", **keys))

    assert 0.5 < pass_s(halved) / pass_s(whole) < 0.7
    assert halved.emulated_kv_tokens > whole.emulated_kv_tokens > 250_000
    assert whole.limits(GIB).max_model_len == 40960


def test_without_a_config_the_roofline_is_the_sources(model):
    small, large = surveyed(model({"gpu": "H200"}), model(H200, "large"))
    assert pass_s(small) < pass_s(large) / 100
    assert small.max_positions == 4096


def test_it_reserves_no_gpu_no_further_rank_and_little_memory(model):
    large = model(H200, tensor_parallel=8)
    fleet = surveyed(large, model(TIMED, "small"))
    deployment = build_fleet({"models": [large]})._bound_deployment.init_args[-1]._bound_deployment

    assert [(each.gpu_share, each.int8_copy) for each in fleet] == [(0, False)] * 2
    assert check_memory(fleet, 8 * GIB, 8 * GIB) < GIB
    assert deployment._replica_config.placement_group_bundles is None


def test_the_quicker_pass_drafts_for_the_slower_on_a_device_of_its_own(model, tiny):
    models = model(TIMED), model({"pass_ms": {1: 1, 2: 1}}, "quick"), model(H200, "roofline")
    found = surveyed(*models, {"name": "real", "source": str(tiny), "device": "cpu"})
    slow, quick, roofline, real = (each.profile() for each in found)

    assert cannot_pair(slow, quick) is cannot_pair(roofline, quick) is None
    assert cannot_pair(quick, slow) == "is not smaller"
    assert cannot_pair(slow, real) == "is real, and so cannot draft for a model that is emulated"
    assert cannot_pair(real, quick) == "is emulated, and so cannot draft for a model that is real"


@pytest.mark.parametrize(
    ("emulate", "keys", "cause"),
    [
        (None, {}, "add its costs"),
        (TIMED, {"device": "cuda"}, "`emulate` needs `device: emulated`"),
        ({}, {}, "emulate: give either `gpu` or `pass_ms`"),
        (TIMED | {"gpu": "H200"}, {}, "give either"),
        (TIMED | {"config": QWEN3_32B}, {}, "config has no effect"),
        (H200 | {"context_us": 1}, {}, "context_us has no effect"),
        (TIMED | {"acceptance": 80}, {}, "emulate.acceptance is 80"),
        (TIMED, {"kv_tokens": 9}, "it belongs under a model's emulate"),
        (TIMED, {"kv_cache_gib": 1}, "use emulate.kv_tokens"),
        (TIMED, {"tensor_parallel": 2}, "tensor_parallel has no effect"),
        (H200, {"num_gpus": 1}, "num_gpus has no effect"),
        (H200, {"drafting": {"int8": True}}, "drafting.int8 has no effect"),
        ({"pass_ms": {8: 20, 64: 21}}, {}, r"models\[0\].emulate: .* give one for 1 token"),
        ({"gpu": "TPU"}, {}, "use one of A10"),
        (H200 | {"gpu": "L4"}, {}, "do not fit 1 × L4; raise tensor_parallel"),
        (H200, {"tensor_parallel": 3}, "do not split 3 ways"),
        (H200 | {"config": {"model_type": "qwen3"}}, {}, "hidden_size"),
        (TIMED, {"max_model_len": 5000}, "has 4096 positions"),
        (TIMED | {"kv_tokens": 100}, {"max_model_len": 200}, "the KV pool has 100 tokens"),
        (TIMED, {"max_running_requests": 513}, "less than or equal to 512"),
    ],
)
def test_what_cannot_be_emulated_is_refused_with_the_way_out(model, emulate, keys, cause):
    with pytest.raises(ConfigError, match=cause):
        surveyed(model(emulate, **keys))


def test_beside_typed_timings_the_quicker_pass_drafts(model):
    shape = QWEN3_32B | {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28}
    slow, quick = {"gpu": "L4", "config": shape}, {"pass_ms": {1: 1.5, 256: 2}}
    target, drafter = (each.profile() for each in surveyed(model(slow), model(quick, "quick")))

    assert cannot_pair(target, drafter) is None
    assert cannot_pair(drafter, target) == "is not smaller"


def test_timings_with_no_space_after_their_colons_are_refused_as_such(model):
    with pytest.raises(ConfigError, match="put a space after each colon"):
        surveyed(model(yaml.safe_load("pass_ms: {1:1.5, 256:2}")))
