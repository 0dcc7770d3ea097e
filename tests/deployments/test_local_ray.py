import os
from pathlib import Path

import pytest

from spectre_ray.deployments.local_ray import local_ray_environment


@pytest.fixture(autouse=True)
def home(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("RAY_AUTH_TOKEN_PATH", raising=False)
    return tmp_path


def test_the_bootstrap_file_is_in_a_scratch_home_that_goes_away(home):
    (home / "ray_bootstrap_config.yaml").write_text("mine")
    with local_ray_environment():
        scratch = Path.home()
        assert (scratch / "ray_bootstrap_config.yaml").read_text() == "{}\n"
    assert not scratch.exists()
    assert (home / "ray_bootstrap_config.yaml").read_text() == "mine"


def test_what_is_cached_lands_in_the_real_home(home):
    (home / ".netrc").write_text("settings")
    with local_ray_environment():
        assert (Path.home() / ".netrc").read_text() == "settings"
        (Path.home() / ".cache" / "weights").write_text("kept")
    assert (home / ".cache" / "weights").read_text() == "kept"
    assert not (home / "ray_bootstrap_config.yaml").exists()


def test_the_environment_is_restored_even_after_an_error():
    def fail():
        with local_ray_environment():
            os.environ["SET_BY_RAY"] = "1"
            raise RuntimeError

    before = dict(os.environ)
    with pytest.raises(RuntimeError):
        fail()
    assert dict(os.environ) == before


def test_a_users_tuning_is_kept_but_usage_reports_stay_off(monkeypatch):
    monkeypatch.setenv("RAY_SERVE_CONTROL_LOOP_INTERVAL_S", "7")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    with local_ray_environment():
        assert os.environ["RAY_SERVE_CONTROL_LOOP_INTERVAL_S"] == "7"
        assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"


def test_the_dashboard_token_is_private_and_the_same_on_every_run(home):
    tokens = set()
    for _ in range(2):
        with local_ray_environment():
            tokens.add(Path(os.environ["RAY_AUTH_TOKEN_PATH"]).read_text())
    path = home / ".ray" / "auth_token"
    assert tokens == {path.read_text()} != {""}
    assert path.stat().st_mode & 0o077 == 0


def test_a_home_that_is_not_there_is_no_obstacle(monkeypatch, home):
    monkeypatch.setenv("HOME", str(home / "absent"))
    with local_ray_environment():
        assert (Path.home() / "ray_bootstrap_config.yaml").exists()
