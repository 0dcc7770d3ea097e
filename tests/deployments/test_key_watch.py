"""A gateway follows its keys file, and outlasts a bad one."""

from itertools import count
from types import SimpleNamespace

import pytest
from msgspec import msgpack

from spectre_ray.api.access import Keys
from spectre_ray.config.keys_file import read_keys_file
from spectre_ray.config.validation import ConfigError
from spectre_ray.deployments import key_watch
from spectre_ray.deployments.key_watch import KeyWatch
from tests.support.real_fleet import eventually

OLD, NEW = "old-0123456789abcdef", "new-0123456789abcdef"


def text(secret):
    return f"keys: [{{name: a, secrets: [{secret}], models: [m]}}]\nversion: 1\n"


def admitted(keys):
    return [secret for secret in (OLD, NEW, "") if keys.find({"x-api-key": secret})]


@pytest.fixture
def store(monkeypatch):
    held = {}
    ray_store = SimpleNamespace(
        _internal_kv_put=lambda key, value, **_: held.update({key: value}),
        _internal_kv_get=lambda key, **_: held.get(key),
    )
    monkeypatch.setattr(key_watch, "internal_kv", ray_store)
    return held


@pytest.fixture
def mount(tmp_path, store):
    """Updates a Secret as the kubelet does: a new folder, and a swap of the link to it."""
    (tmp_path / "keys.yaml").symlink_to("..data/keys.yaml")
    numbers = count()

    def mount(content):
        (folder := tmp_path / f"..{next(numbers)}").mkdir()
        if content is not None:
            (folder / "keys.yaml").write_text(content)
        (tmp_path / "..data_tmp").symlink_to(folder.name)
        (tmp_path / "..data_tmp").replace(tmp_path / "..data")
        return str(tmp_path / "keys.yaml")

    return mount


@pytest.mark.parametrize("bad", [None, "", text(NEW)[:-5], "keys: []\nversion: 1"])
def test_a_bad_file_changes_nothing_and_the_next_good_one_does(mount, bad):
    watch = KeyWatch(keys := Keys(has_file=True), mount(text(OLD)), "fleet")
    mount(bad)
    watch.poll()
    assert admitted(keys) == [OLD]
    mount(text(NEW))
    watch.poll()
    assert admitted(keys) == [NEW]


def test_a_gateway_that_starts_while_the_file_is_bad_has_the_last_good_keys(mount, store):
    KeyWatch(first := Keys(has_file=True), mount(text(OLD)), "fleet")
    (kept,) = eventually(lambda: list(store.values()))
    KeyWatch(second := Keys(has_file=True), mount("keys:"), "fleet")
    assert (admitted(second), second.named) == ([OLD], first.named)
    assert OLD.encode() not in kept


def test_a_fleet_that_never_had_a_good_file_does_not_start(mount):
    with pytest.raises(ConfigError, match="keys_file: cannot read the file"):
        KeyWatch(Keys(has_file=True), mount(None), "fleet")


def test_a_gateway_with_no_file_follows_those_that_have_it(mount, store):
    KeyWatch(Keys(has_file=True), path := mount(text(OLD)), "fleet")
    eventually(lambda: store)
    watch = KeyWatch(keys := Keys(has_file=True), mount(None), "fleet")
    (entry,) = store
    store[entry] = msgpack.encode(read_keys_file(mount(text(NEW))))
    mount(None)
    eventually(lambda: watch.poll() or admitted(keys) == [NEW])
    assert path in entry


def test_a_read_that_fails_in_passing_is_tried_again(mount, monkeypatch):
    watch = KeyWatch(keys := Keys(has_file=True), mount(text(OLD)), "fleet")
    mount(text(NEW))
    with monkeypatch.context() as patch:
        patch.setattr(key_watch, "read_named_keys", lambda *_: 1 / 0)
        watch.poll()
    watch.poll()
    assert admitted(keys) == [NEW]
