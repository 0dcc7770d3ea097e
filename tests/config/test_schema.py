import re

import pytest
import yaml

from spectre_ray.config.schema import FleetConfig
from spectre_ray.config.validation import ConfigError
from spectre_ray.controller.policy import Policy
from spectre_ray.speculation.settings import Borrowing, Compression, Lending, Verification


def parse(model="", fleet=""):
    text = f"models: [{{name: a, source: ./a}}, {{name: b, source: ./b, {model}}}]\n{fleet}"
    return FleetConfig.parse(yaml.safe_load(text))


@pytest.mark.parametrize("keys", ["", "speculation: , drafting: , replicas: "])
def test_a_name_and_a_source_are_enough(keys):
    model = parse(keys).models[1]
    assert (model.speculation.borrowing(), model.lending()) == (Borrowing(), Lending())
    assert model.replicas == 1


def test_a_bare_off_or_on_is_a_word():
    speculation = parse("speculation: {policy: off, compression: on}").models[1].speculation
    assert (speculation.policy, speculation.compression) == (Policy.OFF, Compression.ON)


def test_settings_reach_the_engine():
    model = parse(
        "speculation: {policy: Parallel, gamma: 3, verification: rejection, drafters: [a]}, "
        "drafting: {fairness_steps: 4, max_step_s: 0.2, session_idle_s: 9}"
    ).models[1]
    assert model.speculation.borrowing() == Borrowing(Policy.PARALLEL, 3, Verification.REJECTION)
    assert model.lending() == Lending(fairness_steps=4, max_step_s=0.2, session_idle_s=9)


def test_a_model_that_scales_is_sized_for_its_most_replicas():
    assert parse("replicas: {min: 0, max: 3}, tensor_parallel: 2").models[1].ranks == 6


def test_quoted_numbers_are_numbers():
    assert parse("replicas: '2'", "version: '1'") == parse("replicas: 2", "version: 1")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("replica: 2", "models[1]: unknown key 'replica'; did you mean 'replicas'?"),
        ("speculation: {gama: 2}", "models[1].speculation: unknown key 'gama'; did you mean 'gam"),
        ("gamma: 3", "models[1]: unknown key 'gamma'; it belongs under a model's speculation"),
        ("drafting: {threads: 1}", "unknown key 'threads'; it belongs under a model"),
        ("drafting: {zzz: 1}", "models[1].drafting: unknown key 'zzz'; use fairness_steps, "),
        ("speculation: {gamma: 0}", "models[1].speculation.gamma is 0; it must be greater than"),
        ("speculation: {gamma: 17}", "gamma is 17; it must be less than or equal to 16"),
        ("speculation: {gamma: 2.5}", "models[1].speculation.gamma is 2.5; it must be a valid int"),
        ("speculation: {policy: fast}", "policy is 'fast'; it must be 'off', 'ordinary'"),
        ("replicas: yes", "models[1].replicas is True; use a number"),
        ("replicas: {min: 0}", "models[1].replicas.max is missing"),
        ("replicas: {min: 3, max: 2}", "models[1].replicas: min (3) is above max (2)"),
        ("replicas: {max: 2, initial: 0}", "initial is 0; use 1 to 2"),
        ("replicas: {max: 2, polcy: stock}", "replicas: unknown key 'polcy'; did you mean 'pol"),
        ("kv_cache_gib: .nan", "models[1].kv_cache_gib is nan; it must be a finite number"),
        ("source: ", "models[1].source is missing"),
        ("name: a", "2 models have the name 'a'"),
        ("name: live", "models[1].name is 'live'; use printable text"),
    ],
)
def test_a_bad_model_is_refused_with_the_key_and_the_cause(keys, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        parse(keys)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("models: ", "models is missing"),
        ("models: []", "models: List should have at least 1 item"),
        ("version: 2", "version is 2; it must be 1"),
        ("channel_ports: [3000, 2000]", "channel_ports is [first, last]"),
        ("channel_ports: [80, 2000]", "channel_ports[0] is 80; it must be greater"),
    ],
)
def test_a_bad_fleet_is_refused_with_the_key_and_the_cause(keys, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        parse(fleet=keys)


@pytest.mark.parametrize("key", ["api_keys_env", "admin_keys_env"])
def test_a_key_in_place_of_its_variable_is_refused_and_not_repeated(key):
    with pytest.raises(ConfigError, match=f"{key} must be the name of a variable") as refusal:
        parse(fleet=f"{key}: sk-abc123")
    assert "abc123" not in str(refusal.value)


def test_all_faults_are_listed_at_once():
    with pytest.raises(ConfigError, match=r"replicas is 0.*\n.*threads is 0"):
        parse("replicas: 0, threads: 0")
