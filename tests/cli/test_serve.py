import pytest
from typer.testing import CliRunner

from spectre_ray.cli import app
from spectre_ray.cli.init import STARTER


@pytest.fixture
def refusal(monkeypatch, tmp_path):
    """Runs `spectre serve`, which must refuse before Ray starts, and returns what it said."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("the config was accepted"))

    def refusal(path):
        result = CliRunner().invoke(app, ["serve", str(path)], catch_exceptions=False)
        assert result.exit_code == 1
        assert result.stderr.startswith(f"error: {path}: ")
        return result.stderr

    return refusal


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("source: TINY, thread: 2", "unknown key 'thread'; did you mean 'threads'?"),
        ("source: TINY/absent", "models[0].source: there is no folder"),
        ("source: TINY, kv_cache_gib: 100000", "too little memory"),
        ("source: TINY, device: cuda", "need 1 GPU(s), and this machine offers 0"),
        ("source: [", "not valid YAML"),
    ],
)
def test_a_bad_config_ends_serve_with_the_cause(refusal, tiny, tmp_path, keys, message):
    (path := tmp_path / "fleet.yaml").write_text(
        "http_options: {port: 0}\n"
        "applications:\n"
        "  - import_path: spectre_ray:build_fleet\n"
        f"    args: {{models: [{{name: a, {keys.replace('TINY', str(tiny))}}}]}}\n"
    )
    assert message in refusal(path)


def test_a_missing_config_ends_serve_with_the_cause(refusal, tmp_path):
    assert "cannot read the file: No such file" in refusal(tmp_path / "absent.yaml")


def test_a_keyless_fleet_is_not_served_beyond_loopback(refusal, tmp_path):
    (path := tmp_path / "fleet.yaml").write_text(STARTER.replace("127.0.0.1", "0.0.0.0"))
    assert "open_without_keys" in refusal(path)
