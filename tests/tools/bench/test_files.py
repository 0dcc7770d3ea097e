import pytest

from spectre_ray.tools import ToolError
from spectre_ray.tools.bench import plots
from spectre_ray.tools.files import OutputFiles
from tests.tools.bench.mock_server import invoke

SWEEP = ["--limit", 1, "--policy", "ordinary,parallel"]


@pytest.mark.parametrize(
    ("option", "value", "name"),
    [
        ("--json", "out", "out"),
        ("--markdown", "out", "out"),
        ("--plots", ".", "built-in-t0-concurrency.svg"),
        ("--plots", ".", "built-in-t0-rollback-c1.svg"),
    ],
)
def test_a_sweep_replaces_a_file_only_with_force(
    server, tmp_path, monkeypatch, option, value, name
):
    monkeypatch.setattr(plots, "svg", lambda figure: b"drawn")
    (tmp_path / name).write_text("measured")
    result = invoke(*SWEEP, option, tmp_path / value)
    assert (result.exit_code, server.keys) == (1, {})
    assert f"{name}; choose another, or add --force" in result.stderr
    assert (tmp_path / name).read_text() == "measured"
    assert invoke(*SWEEP, option, tmp_path / value, "--force").exit_code == 0
    assert (tmp_path / name).read_text() != "measured"


def test_a_report_on_a_saved_sweep_replaces_nothing_either(server, tmp_path):
    saved, picture = tmp_path / "run.json", tmp_path / "built-in-t0-tasks.svg"
    invoke("--limit", 1, "--json", saved)
    picture.write_text("earlier")
    assert "add --force" in invoke("--from", saved, "--plots", tmp_path).stderr
    assert (
        "would overwrite the result" in invoke("--from", saved, "--json", saved, "--force").stderr
    )


def test_an_empty_file_is_written_again_and_again(tmp_path):
    (path := tmp_path / "out").touch()
    outputs = OutputFiles(force=False)
    outputs.claim("--json", path)
    for content in (b"one cell", b"two cells"):
        outputs.write(path, content)
    assert path.read_bytes() == b"two cells"


def test_two_runs_that_claimed_one_path_both_keep_their_results(tmp_path):
    path, first, second = tmp_path / "out.json", OutputFiles(False), OutputFiles(False)
    for outputs in (first, second):
        outputs.claim("--json", path)
    first.write(path, b"first")
    with pytest.raises(ToolError, match=r"so this run wrote .*out-\w+\.json"):
        second.write(path, b"second")
    assert path.read_bytes() == b"first"
    assert [each.read_bytes() for each in tmp_path.glob("out-*.json")] == [b"second"]
