import re

import pytest
from typer.testing import CliRunner

from spectre_ray.cli import app


@pytest.mark.parametrize("name", [each.callback.__name__ for each in app.registered_commands])
def test_every_command_has_help(name):
    result = CliRunner().invoke(app, [name, "--help"])
    assert result.exit_code == 0, result.exception
    assert "Usage" in result.stdout


def test_it_gives_its_version():
    result = CliRunner().invoke(app, ["--version"])
    assert result.exit_code == 0
    assert re.fullmatch(r"spectre-ray \d+\.\d+\S*\n", result.stdout)


def test_a_missing_argument_is_named():
    result = CliRunner().invoke(app, ["check"])
    assert result.exit_code == 2
    assert "Missing argument" in result.stderr
