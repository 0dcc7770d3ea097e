"""Each setting of a checkpoint's generation_config.json is obeyed, or refused by name."""

import asyncio
import json
import shutil

import pytest

from spectre_ray.api.codec import Codec
from spectre_ray.api.generation_config import generation_defaults
from spectre_ray.api.job import Job
from spectre_ray.config.schema import FleetConfig
from spectre_ray.config.survey import survey
from spectre_ray.config.validation import ConfigError
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.fields import ModelError
from tests.support.checkpoints import END_TOKEN, write_checkpoint


@pytest.fixture
def having(tiny, tmp_path):
    def checkpoint(**settings):
        shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
        (tmp_path / "generation_config.json").write_text(json.dumps(settings))
        return Checkpoint(tmp_path)

    return checkpoint


def request(checkpoint, max_tokens=None, sampling=None, **fields):
    job = Job("Hi", max_tokens, sampling or {}, **fields)
    return asyncio.run(Codec(checkpoint, 256).request(job))[0]


def test_the_checkpoints_sampling_applies_unless_the_request_sets_its_own(having):
    sampling = request(having(temperature=0.6, top_k=20), sampling={"top_k": 3}).sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p) == (0.6, 3, 1)


def test_do_sample_false_is_greedy_unless_the_request_has_a_temperature(having):
    checkpoint = having(do_sample=False, temperature=0.6)
    assert request(checkpoint).sampling.greedy
    assert request(checkpoint, sampling={"temperature": 0.9}).sampling.temperature == 0.9


def test_suppressed_tokens_and_bad_words_are_banned_beside_the_requests_bias(having):
    checkpoint = having(suppress_tokens=[7, 9999], bad_words_ids=[[8], [END_TOKEN]])
    bias = request(checkpoint, sampling={"logit_bias": {9: 1.0}}).sampling.logit_bias
    assert bias == {7: -100, 8: -100, 9: 1}


@pytest.mark.parametrize("strings", ["END", ["END"]])
def test_stop_strings_end_an_answer_as_the_end_token_does(having, strings):
    checkpoint = having(stop_strings=strings)
    assert request(checkpoint, stop=("x",)).stop == ("x", "END")
    assert request(checkpoint, ignore_eos=True).stop == ()
    assert request(checkpoint, schema={"const": "END"}).stop == ()


@pytest.mark.parametrize(
    ("settings", "limit"),
    [
        ({"max_new_tokens": 9, "max_length": 5}, 9),
        ({"max_new_tokens": 999}, 254),
        ({"max_length": 30}, 254),
        ({"max_length": 2}, 254),
    ],
)
def test_only_max_new_tokens_is_the_limit_of_a_request_that_has_none(having, settings, limit):
    assert request(having(**settings)).max_tokens == limit
    assert request(having(**settings), max_tokens=100).max_tokens == 100


@pytest.mark.parametrize(
    "settings",
    [
        {"bad_words_ids": [[5, 6]]},
        {"begin_suppress_tokens": [5]},
        {"forced_eos_token_id": 0},
        {"num_beams": 4, "no_repeat_ngram_size": 3, "min_new_tokens": 5, "typical_p": 0.9},
        {"suppress_tokens": "5"},
    ],
)
def test_check_refuses_by_name_what_cannot_be_obeyed(having, settings):
    fleet = FleetConfig(models=[{"name": "m", "source": str(having(**settings).folder)}])
    with pytest.raises(ConfigError, match=r"generation_config\.json") as refusal:
        survey(fleet)
    assert [key for key in settings if key not in str(refusal.value)] == []


def test_settings_that_ask_for_nothing_are_passed_over(having):
    idle = {"num_beams": 1, "typical_p": 1.0, "sequence_bias": [], "max_time": None, "use_cache": 1}
    assert generation_defaults(having(**idle)) == generation_defaults(having())


def test_without_the_file_the_settings_are_config_jsons(tmp_path):
    with pytest.raises(ModelError, match=r"^config\.json has num_beams 4"):
        generation_defaults(Checkpoint(write_checkpoint(tmp_path, num_beams=4)))
