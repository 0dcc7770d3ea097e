import re

from typer.testing import CliRunner

from spectre_ray.cli import app
from spectre_ray.deployments.serve_file import ServeFile


def test_the_starter_is_valid_and_so_are_the_lines_that_it_suggests(tmp_path):
    path = tmp_path / "fleet.yaml"
    assert CliRunner().invoke(app, ["init", str(path)]).exit_code == 0
    assert len(ServeFile.read(path).fleets["fleet"].models) == 2

    path.write_text(re.sub(r"(?m)^( +)# ", r"\1", path.read_text()))
    fleet = ServeFile.read(path).fleets["fleet"]
    assert (fleet.api_keys_env, fleet.models[1].replicas.min) == ("SPECTRE_API_KEYS", 0)


def test_it_overwrites_nothing(tmp_path):
    (path := tmp_path / "fleet.yaml").write_text("mine")
    result = CliRunner().invoke(app, ["init", str(path)])
    assert (result.exit_code, path.read_text()) == (1, "mine")
    assert "File exists" in result.stderr
