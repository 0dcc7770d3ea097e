"""A keys file is read whole or not at all, and no message quotes it."""

import json
from pathlib import Path

import pytest
import yaml

from spectre_ray.api.access import digest
from spectre_ray.config.keys import read_keys, refuse_exposure
from spectre_ray.config.keys_file import read_keys_file
from spectre_ray.config.schema import GatewayConfig
from spectre_ray.config.validation import ConfigError

STORED = Path(__file__).parents[1] / "stored" / "keys_1.yaml"
SECRET = "hush-0123456789abcdef"


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "keys.yaml").write_text(text)
        return read_keys_file(str(tmp_path / "keys.yaml"))

    return read


def test_no_beginning_of_a_file_is_taken_for_the_whole(read):
    text = STORED.read_text().rstrip()
    assert len(read(text)) == 4
    for end in range(len(text)):
        with pytest.raises(ConfigError):
            read(text[:end])


def test_the_same_keys_as_json_or_from_windows(read):
    text = STORED.read_text()
    for variant in (json.dumps(yaml.safe_load(text)), "\ufeff" + text.replace("\n", "\r\n")):
        assert read(variant) == read_keys_file(str(STORED))


def test_a_keys_secrets_share_its_caches_and_no_other_key_does():
    callers = read_keys_file(str(STORED))
    old, new = (callers[digest(f"search-{each}-0123456789")] for each in ("old", "new"))
    assert old == new
    assert len({caller.cache_salt for caller in callers.values()}) == 3


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("[]", "keys: List should have at least 1"),
        ("[SECRET]", "use a mapping of name, secrets"),
        ("[{SECRET: a}]", "unknown field; use name, secrets"),
        ("[{name: a, secret: SECRET}]", "did you mean 'secrets'"),
        ("[{name: a}]", r"keys\[0\].secrets: it is missing"),
        ("[{name: a, secrets: [hush]}]", r"secrets\[0\]: use 16 to 256"),
        ("[{name: a, secrets: 'SECRET,SECRET'}]", "no space or comma"),
        ("[{name: a, secrets: [01234567012345670123]}]", "put quotes around it"),
        ("[{name: a, secrets: SECRET, models: }]", "models: it is empty"),
        ("[{name: a, secrets: SECRET, priority: SECRET}]", "'low', 'normal' or 'high'"),
        ("[{name: a, secrets: SECRET, admin: true, models: []}]", "leave out models or admin"),
        ("[{name: a, secrets: SECRET, borrow_for: []}]", "borrow_for: .* at least 1"),
        ("[{name: a, secrets: SECRET, max_draft_sessions: 513}]", "less than or equal to 512"),
        ("[{name: 'a SECRET', secrets: SECRET}]", "name: use up to 64"),
        ("[{name: a, secrets: SECRET}, {name: b, secrets: SECRET}]", r"a secret of keys\[0\]"),
        ("[{name: a, secrets: SECRET}, {name: a, secrets: SECRET2}]", r"the name of keys\[0\]"),
        ("[{name: a, secrets: *SECRET}]", "valid YAML.*line 1"),
        ("\n  SECRET: a\n  SECRET: b", "no field repeated; see line 3"),
        ("!!int SECRET", "valid YAML"),
        ("[{name: a, secrets:\xa0SECRET}]", "line 1 has U.00A0, no-break space"),
        ("\n\t- secrets: SECRET", "line 2 has a tab"),
    ],
)
def test_a_fault_is_named_and_no_secret_is(read, keys, message):
    with pytest.raises(ConfigError, match=message) as raised:
        read(f"keys: {keys}\nversion: 1\n".replace("SECRET", SECRET))
    assert "hush" not in str(raised.value)


def test_a_later_version_is_refused(read):
    with pytest.raises(ConfigError, match="version: it must be 1"):
        read(STORED.read_text().replace("version: 1", "version: 2"))


def test_a_file_and_the_variables_work_together_but_share_no_secret(monkeypatch):
    config = GatewayConfig.parse({"keys_file": str(STORED), "api_keys_env": "USERS"})
    monkeypatch.setenv("USERS", "one")
    keys = read_keys(config)
    found = [keys.find({"x-api-key": each}) for each in ("one", "evals-0123456789abcdef")]
    assert [caller.tenant.name for caller in found] == ["users[0]", "nightly-evals"]
    monkeypatch.setenv("USERS", "one,evals-0123456789abcdef")
    with pytest.raises(ConfigError, match=r"nightly-evals has the secret of users\[1\]"):
        read_keys(config)


def test_a_fleet_with_a_file_may_listen_anywhere_and_asks_everyone_for_a_key():
    config = GatewayConfig.parse({"keys_file": str(STORED)})
    refuse_exposure(config, "0.0.0.0")
    assert read_keys(config).are_required


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"keys_file": SECRET}, "absolute path"),
        ({"keys_file": ""}, "absolute path"),
        ({"keys_file": "/keys.yaml", "open_without_keys": True}, "keep one"),
    ],
)
def test_an_unclear_setting_is_refused(args, message):
    with pytest.raises(ConfigError, match=message) as raised:
        GatewayConfig.parse(args)
    assert SECRET not in str(raised.value)
