import json

import pytest

from spectre_ray.config.footprint import GIB, Footprint, check_memory
from spectre_ray.config.schema import FleetConfig, LoneModelConfig, ModelConfig
from spectre_ray.config.survey import survey, survey_alone
from spectre_ray.config.validation import ConfigError
from spectre_ray.kernels.batch import BLOCK_TOKENS
from spectre_ray.models.checkpoint import Checkpoint
from tests.support.checkpoints import write_checkpoint


def smollm2(**largest):
    return [
        Footprint(ModelConfig(name="135m", source="./a"), 269_000_000, 46_080, 8192),
        Footprint(ModelConfig(name="360m", source="./b"), 724_000_000, 81_920, 8192),
        Footprint(ModelConfig(name="1.7b", source="./c", **largest), 3_423_000_000, 393_216, 8192),
    ]


def surveyed(source, **keys):
    return survey(FleetConfig.parse({"models": [{"name": "a", "source": str(source)} | keys]}))[0]


@pytest.mark.parametrize(("gib", "window"), [(8, 2048), (16, 8192), (24, 8192)])
def test_the_defaults_fit_the_machine_and_leave_room(gib, window):
    fleet = smollm2()
    assert check_memory(fleet, gib * GIB, gib * GIB) < 0.9 * gib * GIB
    for model in fleet:
        limits = model.limits(gib * GIB)
        assert limits.kv_blocks * BLOCK_TOKENS >= limits.max_model_len == window


def test_a_models_replicas_share_its_part_of_the_node():
    needed = check_memory(smollm2(replicas=2)[2:], 24 * GIB, 24 * GIB)
    assert needed == pytest.approx(0.6 * 24 * GIB, rel=0.01)


def test_a_configured_length_gets_a_pool_that_holds_it():
    limits = smollm2(max_model_len=5000)[2].limits(GIB)
    assert limits.kv_blocks * BLOCK_TOKENS >= limits.max_model_len == 5000


def test_a_configured_pool_bounds_the_length():
    assert smollm2(kv_cache_gib=0.375)[2].limits(100 * GIB).max_model_len == 1024


def test_too_little_memory_names_the_largest_model_and_the_way_out():
    message = r"too little memory.* 4\.0 GiB is available\. models\[2\] \(1\.7b\).*kv_cache_gib"
    with pytest.raises(ConfigError, match=message):
        check_memory(smollm2(), 16 * GIB, 4 * GIB)


def test_small_models_keep_an_int8_copy_unless_they_say_otherwise():
    assert [model.int8_copy for model in smollm2()] == [True, True, False]
    plain, copied = smollm2()[2], smollm2(drafting={"int8": True})[2]
    assert copied.memory_bytes(64) - plain.memory_bytes(64) == pytest.approx(
        3_423_000_000 * 34 / 64
    )


def test_a_model_is_sized_the_same_with_any_others(tiny, poor, weightless):
    typed = {"device": "emulated", "emulate": {"pass_ms": {1: 2, 9: 3}}}
    models = [
        {"name": "small", "source": str(poor)},
        {"name": "large", "source": str(tiny)},
        {"name": "typed", "source": str(weightless)} | typed,
    ]
    together = survey(FleetConfig.parse({"models": models}))
    alone = [survey_alone(LoneModelConfig.parse({"fleet": "f", "model": m}), 0) for m in models]

    def facts(model):
        return model.limits(16 * GIB), model.setup(2), model.profile()

    assert list(map(facts, together)) == list(map(facts, alone))


def test_a_survey_gives_the_size_of_the_weights_and_of_kv(tiny):
    footprint, on_disk = surveyed(tiny), (tiny / "model.safetensors").stat().st_size
    assert footprint.weight_bytes == pytest.approx(on_disk, rel=0.05)
    assert (footprint.token_bytes, footprint.max_positions) == (512, 512)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"max_model_len": 513}, r"models\[0\]\.max_model_len is 513; the model has 512"),
        ({"max_batch_tokens": 8}, r"max_batch_tokens \(8\) must be above max_running_requests"),
        ({"kv_cache_gib": 1e-7}, r"models\[0\]\.kv_cache_gib is 1e-07; \d+ tokens take"),
        ({"kv_cache_gib": 1e-4, "max_model_len": 512}, r"512 tokens take 0\.000244 GiB"),
    ],
)
def test_limits_that_the_model_cannot_meet_are_refused(tiny, keys, message):
    with pytest.raises(ConfigError, match=message):
        surveyed(tiny, **keys)


def test_a_missing_model_is_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"models\[0\]\.source: there is no folder .*absent"):
        surveyed(tmp_path / "absent")


def test_an_unsupported_architecture_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mamba"}))
    with pytest.raises(ConfigError, match=r"models\[0\]\.source: .*model_type 'mamba'"):
        surveyed(tmp_path)


def test_a_source_is_opened_once_however_many_models_name_it(tiny, weightless, monkeypatch):
    fetch, fetched = Checkpoint.fetch, []
    monkeypatch.setattr(Checkpoint, "fetch", lambda *a, **k: fetched.append(a) or fetch(*a, **k))
    emulated = {
        "source": str(weightless),
        "device": "emulated",
        "emulate": {"pass_ms": {1: 1, 8: 2}},
    }
    kinds = [{"source": str(tiny)}, emulated, {"source": str(weightless)}]
    models = [kind | {"name": f"m{index}"} for index, kind in enumerate(kinds * 2)]

    with pytest.raises(ConfigError, match=r"^models\[2\].*safetensors.*\nmodels\[5\].*$"):
        survey(FleetConfig.parse({"models": models}))

    assert len(fetched) == len(kinds)


@pytest.mark.parametrize(
    ("template", "lost", "key"),
    [
        ("{% for m in messages %}", None, "chat_template"),
        ("no turns", None, "chat_template"),
        ("{{ messages }}", "model.safetensors", "source"),
    ],
)
def test_a_fault_is_put_down_to_its_own_key_whatever_the_files_are_called(
    tmp_path, template, lost, key
):
    folder = write_checkpoint(tmp_path / "template")
    (path := tmp_path / "chat.jinja").write_text(template)
    if lost:
        (folder / lost).unlink()
    with pytest.raises(ConfigError, match=rf"^models\[0\]\.{key}: "):
        surveyed(folder, chat_template=str(path))


def test_adapters_are_refused_for_a_model_that_runs_through_transformers(tmp_path):
    with pytest.raises(ConfigError, match=r"models\[0\]\.adapters: llama .* takes no adapters"):
        surveyed(write_checkpoint(tmp_path, hidden_act="gelu"), adapters=[])
