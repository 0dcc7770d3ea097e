import re
import socket
from pathlib import Path

import pytest

from spectre_ray.config import machine
from spectre_ray.config.footprint import GIB
from spectre_ray.config.validation import ConfigError
from spectre_ray.controller.policy import Policy
from spectre_ray.deployments.serve_file import ServeFile

EXAMPLE = """\
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: fleet
    import_path: spectre_ray:build_fleet
    args:
      models:
        - name: smollm2-1.7b                              # the OpenAI "model"
          source: HuggingFaceTB/SmolLM2-1.7B-Instruct     # hub id or folder
          speculation: {policy: hybrid, gamma: 5}
        - name: smollm2-135m
          source: HuggingFaceTB/SmolLM2-135M-Instruct
          drafting: {fairness_steps: 10}
"""
JOINER = """\
  - name: extra
    import_path: spectre_ray:build_fleet
    route_prefix: null
    args: {join: fleet, models: [{name: c, source: HuggingFaceTB/SmolLM2-360M-Instruct}]}
"""


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", **options):
        (path := tmp_path / "fleet.yaml").write_bytes(text.encode(encoding))
        return ServeFile.read(path, **options)

    return read


def local(text, source, port=0):
    return re.sub(r"HuggingFaceTB/[\w.-]+", str(source), text.replace("8000", str(port)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_documented_example_is_read_however_it_was_saved(read, encoding):
    large, small = read(EXAMPLE.replace("\n", "\r\n"), encoding).fleets["fleet"].models
    assert (large.name, small.name) == ("smollm2-1.7b", "smollm2-135m")
    assert (large.speculation.policy, large.speculation.gamma) == (Policy.HYBRID, 5)


def test_the_shipped_config_serves_three_models():
    file = ServeFile.read(Path(__file__).parents[2] / "serve_configs" / "fleet.yaml")
    names = {model.name for model in file.fleets["fleet"].models}
    assert names == {"smollm2-1.7b", "smollm2-360m", "smollm2-135m"}


def variant(options, args=""):
    return options + "\n" + EXAMPLE.partition("\n")[2].replace("args:", f"args:\n      {args}")


@pytest.mark.parametrize("options", ["", "http_options:", "http_options: {port: 9000}"])
def test_the_host_is_the_launchers_unless_given(read, options):
    file = read(variant(options), default_host="127.0.0.1")
    assert file.schema.http_options.host == "127.0.0.1"


@pytest.mark.parametrize("args", ["", "admin_keys_env: ADMINS", "open_without_keys: false"])
@pytest.mark.parametrize("host", [None, "0.0.0.0", "'::'", "''", "fleet.example"])
def test_a_keyless_fleet_beyond_loopback_is_refused_with_the_ways_out(read, host, args):
    with pytest.raises(ConfigError, match=r"127\.0\.0\.1.*api_keys_env.*open_without_keys"):
        read(variant(f"http_options: {{host: {host}}}" if host else "", args))


@pytest.mark.parametrize(
    ("host", "args"),
    [
        ("localhost", ""),
        ("'::1'", ""),
        ("0.0.0.0", "api_keys_env: SPECTRE_API_KEYS"),
        ("0.0.0.0", "open_without_keys: true"),
    ],
)
def test_each_way_out_works_and_covers_those_that_join(read, host, args):
    assert len(read(variant(f"http_options: {{host: {host}}}", args) + JOINER).fleets) == 2


@pytest.mark.parametrize("setting", ["api_keys_env", "admin_keys_env"])
@pytest.mark.parametrize("key", ["sk_live_abc123", "hunter2", "F00D" * 8])
def test_a_key_that_could_be_a_variables_name_is_refused_unless_it_is_one(
    read, monkeypatch, setting, key
):
    text = variant("http_options: {host: 127.0.0.1}", f"{setting}: {key}")
    with pytest.raises(ConfigError, match=f"{setting} .* looks like a key") as refusal:
        read(text)
    assert key not in str(refusal.value)
    monkeypatch.setenv(key, "one")
    assert getattr(read(text).fleets["fleet"], setting) == key


def test_a_keys_file_is_checked_if_it_is_here(read, tmp_path):
    path = tmp_path / "keys.yaml"
    file = read(variant("http_options: {host: 0.0.0.0}", f"keys_file: {path}"))
    assert "keys_file cannot be read here" in "".join(file.warnings())
    path.write_text("keys: [{name: search, secrets: abcdef0123456789, models: [missing]}]\n")
    with pytest.raises(ConfigError, match="cut short"):
        list(file.warnings())
    path.write_text(path.read_text() + "version: 1")
    assert "the key search names a model not in this file" in "".join(file.warnings())


def test_a_name_is_unique_among_joiners_but_free_in_another_fleet(read):
    second = JOINER.replace("extra", "more")
    with pytest.raises(ConfigError, match="'more' has a model named 'c', and so has 'extra'"):
        read(EXAMPLE + JOINER + second)
    assert len(read(EXAMPLE + JOINER + second.replace("join: fleet, ", "")).fleets) == 3


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("applications", "aplications", "unknown key 'aplications'; did you mean 'applications'?"),
        ("port:", "prot:", "http_options: unknown key 'prot'; did you mean 'port'?"),
        ("args:", "arg:", "applications[0]: unknown key 'arg'; did you mean 'args'?"),
        ("args:", "models:", "applications[0]: unknown key 'models'; it belongs under args"),
        ("8000", "web", "http_options.port is 'web'"),
        ("gamma: 5", "gamma: 1", "models[0].speculation.gamma is 1"),
        ("gamma: 5", "gamma: 5, gamma: 4", "line 9 repeats the key 'gamma'"),
        ("    args", "\targs", "line 5"),
        ("spectre_ray:build_fleet", "other:app", "no application is a fleet"),
        ("join: fleet", "join: flete", "join is 'flete'; use 'fleet'"),
        ("name: c,", "name: smollm2-135m,", "'extra' has a model named 'smollm2-135m', and so"),
    ],
)
def test_a_bad_file_is_refused_with_the_place_and_the_cause(read, old, new, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        read((EXAMPLE + JOINER).replace(old, new))


@pytest.mark.parametrize(("size", "message"), [(0, "must be a mapping"), (2 << 20, "is over")])
def test_an_empty_or_huge_file_is_refused(read, size, message):
    with pytest.raises(ConfigError, match=message):
        read("#" * size)


def test_a_key_may_override_one_that_is_merged_in(read):
    models = "[&a {name: a, source: s}, &b {<<: *a, name: b}, {<<: *b, name: c}]"
    fleet = read(EXAMPLE.partition("models:")[0] + f"models: {models}").fleets["fleet"]
    assert [model.name for model in fleet.models] == ["a", "b", "c"]


def test_a_flood_of_faults_is_cut_short(read):
    with pytest.raises(ConfigError, match=r"\nand 80 more$"):
        read(EXAMPLE.partition("models:")[0] + f"models: {[1] * 100}")


def test_a_busy_port_is_refused(read, tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(ConfigError, match=f"listen on 127.0.0.1:{port}: the port is in use"):
            read(local(EXAMPLE, tiny, port)).check_machine()


def test_all_applications_must_fit_in_memory_together(read, tiny, monkeypatch):
    monkeypatch.setattr(machine, "available_memory_bytes", lambda: int(1.25 * GIB))
    assert len(read(local(EXAMPLE, tiny)).check_machine()["fleet"]) == 2
    with pytest.raises(ConfigError, match=r"too little memory.*models\[0\] \(c\)"):
        read(local(EXAMPLE + JOINER, tiny)).check_machine()
