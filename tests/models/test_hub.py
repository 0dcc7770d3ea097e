"""Models on the hub, through its real client and a small hub on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import close_session, constants

from spectre_ray.config.schema import FleetConfig
from spectre_ray.config.survey import survey
from spectre_ray.config.validation import ConfigError
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.fields import ModelError
from spectre_ray.models.hub import hub_id
from tests.support.checkpoints import update_json, write_checkpoint

NAME, INDEX = "acme/tiny", "model.safetensors.index.json"


class Hub(BaseHTTPRequestHandler):
    """Its commits are folders, and `main` is the last of them."""

    def do_GET(self):
        if self.server.fault == "stalls":
            self.server.stalled.append(self.path)
            self.server.closing.wait()
            return
        if self.server.fault and (self.server.fault != "files" or "/resolve/" in self.path):
            self.send_error(403)
            return
        commits, path = self.server.commits, unquote(urlsplit(self.path).path)
        commit = next((each for each in commits if each in path), max(commits))
        files = {file.name: file.read_bytes() for file in commits[commit].iterdir()}
        if "/tree/" in path:
            listed = [
                {"type": "file", "path": name, "size": len(data), "oid": digest(data)}
                for name, data in files.items()
            ]
            content = json.dumps(listed).encode()
        elif path.startswith("/api/"):
            content = json.dumps({"id": NAME, "sha": commit}).encode()
        else:
            content = files[path.rpartition("/")[2]]
        self.send_response(200)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", f'"{digest(content)}"')
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")

    do_HEAD = do_CONNECT = do_GET


def digest(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.commits, url = {}, f"http://127.0.0.1:{hub.server_port}"
        hub.fault, hub.stalled, hub.closing = None, [], threading.Event()
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setattr("spectre_ray.models.hub._stalled_at", {})
        monkeypatch.setattr(constants, "ENDPOINT", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.closing.set()
        hub.shutdown()
        close_session()


@pytest.fixture
def publish(hub, tmp_path):
    """Adds a commit, and returns its folder on the hub."""

    def publish(**options):
        commit = str(len(hub.commits)) * 40
        hub.commits[commit] = write_checkpoint(tmp_path / commit, **options)
        return hub.commits[commit]

    return publish


def surveyed():
    return survey(FleetConfig.parse({"models": [{"name": "a", "source": NAME}]}))[0].config


def weights_in(checkpoint):
    return {file.name: file.read_bytes() for file in checkpoint.folder.glob("*.safetensors")}


def test_shards_are_fetched_as_the_index_names_them_and_no_others(publish):
    folder = publish(shards=2)
    (folder / INDEX).write_text((folder / INDEX).read_text().replace("model-", "part[a]-"))
    for index in range(2):
        (folder / f"model-{index}.safetensors").rename(folder / f"part[a]-{index}.safetensors")
    (folder / "model-old.safetensors").write_text("unused")

    checkpoint = Checkpoint.fetch(NAME, weights=True)

    assert set(weights_in(checkpoint)) == {"part[a]-0.safetensors", "part[a]-1.safetensors"}
    assert hub_id(checkpoint.folder) == NAME


def test_a_survey_fetches_the_tokenizers_files_and_no_weights(publish):
    update_json(publish() / "added_tokens.json", **{"<tool>": 259})
    checkpoint = Checkpoint.fetch(NAME, surveyed().revision, weights=False)

    assert not weights_in(checkpoint)
    assert checkpoint.tokenizer().token_to_id("<tool>") == 259


def test_replicas_load_the_commit_that_the_fleet_was_built_with(publish):
    first = publish(seed=1)
    config = surveyed()
    second = publish(seed=2)

    replica = Checkpoint.fetch(config.source, config.revision, weights=True)

    assert weights_in(replica) == weights_in(Checkpoint(first))
    assert surveyed().revision == second.name


def test_offline_a_model_is_valid_once_its_weights_are_in_the_cache(publish, monkeypatch):
    folder = publish(shards=2)
    surveyed()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ConfigError, match=r"lacks model-0\.safetensors.*HF_HUB_OFFLINE"):
        surveyed()

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    Checkpoint.fetch(NAME, weights=True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    replica = Checkpoint.fetch(NAME, surveyed().revision, weights=True)

    assert weights_in(replica) == weights_in(Checkpoint(folder))


def cut_off(hub, fault, monkeypatch):
    hub.fault = fault
    if fault == "stalls":
        monkeypatch.setattr("spectre_ray.models.hub._PATIENCE_S", 0.2)
        monkeypatch.setattr("spectre_ray.models.hub._UNCACHED_PATIENCE_S", 0.2)
    if fault == "a proxy answers 403":  # to CONNECT, which is how HTTPS goes through one
        monkeypatch.setenv("https_proxy", constants.ENDPOINT)
        monkeypatch.setenv("no_proxy", "acme.invalid")
        monkeypatch.setattr(constants, "ENDPOINT", constants.ENDPOINT.replace("http", "https"))
        close_session()


FAULTS = ["stalls", "answers 403", "a proxy answers 403"]


@pytest.mark.parametrize("is_listed", [True, False], ids=["our download", "transformers'"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_model_in_the_cache_starts_without_the_hub(
    hub, publish, monkeypatch, caplog, fault, is_listed
):
    folder = publish(shards=2)
    cached = Checkpoint.fetch(NAME, weights=True).folder
    if not is_listed:
        shutil.rmtree(cached.parent.parent / "trees")
    cut_off(hub, fault, monkeypatch)

    replica = Checkpoint.fetch(NAME, surveyed().revision, weights=True)

    assert weights_in(replica) == weights_in(Checkpoint(folder))
    assert f"Taking {NAME} at 00000000 from the cache" in caplog.text
    assert len(hub.stalled) <= 1


def test_a_commit_that_is_whole_in_the_cache_is_not_asked_about(hub, publish, monkeypatch, caplog):
    commit = publish().name
    Checkpoint.fetch(NAME, weights=True)
    cut_off(hub, "stalls", monkeypatch)

    assert Checkpoint.fetch(NAME, commit, weights=True).commit == commit
    assert (hub.stalled, caplog.text) == ([], "")


@pytest.mark.parametrize("fault", FAULTS)
def test_a_model_that_is_not_in_the_cache_fails_with_the_cause(hub, monkeypatch, fault):
    cut_off(hub, fault, monkeypatch)

    with pytest.raises(ModelError, match="no answer in" if fault == "stalls" else "403"):
        Checkpoint.fetch(NAME, weights=True)


@pytest.mark.parametrize(
    ("shards", "old", "new", "cause"),
    [
        (1, "model.safetensors", "pytorch_model.bin", "only as pytorch_model.bin"),
        (1, "model.safetensors", "notes.txt", "neither model.safetensors"),
        (2, "model-1.safetensors", "notes.txt", "lacks model-1.safetensors"),
    ],
)
def test_weights_that_the_hub_lacks_are_missed_before_a_download(publish, shards, old, new, cause):
    folder = publish(shards=shards)
    (folder / old).rename(folder / new)

    with pytest.raises(ConfigError, match=cause):
        surveyed()


def test_a_tensor_that_the_index_lacks_is_missed_before_a_download(publish):
    update_json(publish(shards=2) / "config.json", num_hidden_layers=3)

    with pytest.raises(ConfigError, match=r"lack model\.layers\.2"):
        surveyed()


@pytest.mark.parametrize(("was_checked", "fault"), [(False, "files"), (True, "403")])
def test_a_cached_model_starts_when_a_newer_commit_cannot_be_fetched(
    hub, publish, was_checked, fault
):
    first = publish(seed=1)
    Checkpoint.fetch(NAME, weights=True)
    second = publish(seed=2)
    if was_checked:
        assert surveyed().revision == second.name
    hub.fault = fault

    replica = Checkpoint.fetch(NAME, surveyed().revision, weights=True)

    assert weights_in(replica) == weights_in(Checkpoint(first))
