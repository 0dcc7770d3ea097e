import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from msgspec import structs

from spectre_ray.tools.bench.figures import CellFigures, Ratio
from spectre_ray.tools.bench.record import SweepCell, SweepRequest, Wave
from spectre_ray.tools.completions import DraftCounts, read_completion
from tests.tools.bench.mock_server import invoke

FORMAT_1 = Path(__file__).parents[2] / "stored/sweep_1.json"
REPLY = structs.asdict(
    read_completion([(1, '{"choices": [{"delta": {"content": "a"}}]}'), (1, "[DONE]")])
)


def figures(prompts="ab", **walls_s):
    """One request a wave, with each prompt its own task."""
    rows = [SweepRequest(prompt=name, category=name, repeat=0, **REPLY) for name in prompts]
    arms = {
        arm: [Wave(wall_s=s, requests=[row]) for s, row in zip(seconds, rows, strict=True)]
        for arm, seconds in walls_s.items()
    }
    return CellFigures(
        SweepCell(
            dataset=None,
            temperature=0,
            concurrency=1,
            samples_by_rejection=False,
            rounds={},
            notes=[],
            arms=arms,
        ),
    )


def test_auto_is_compared_wave_by_wave_with_plain_the_peer_and_the_best_fixed_policy():
    cell = figures(plain=[8, 64], ordinary=[6, 48], parallel=[2, 16], auto=[1, 8], peer=[4, 32])
    assert cell.best_fixed == "parallel"
    assert {base: arms["auto"]["end_to_end"] for base, arms in cell.speed_ups.items()} == {
        "plain": Ratio(8, pytest.approx((8, 8))),
        "peer": Ratio(4, pytest.approx((4, 4))),
        "parallel": Ratio(2, pytest.approx((2, 2))),
    }


def test_a_task_is_judged_by_its_own_waves_and_repeats_are_no_second_sample():
    tasks = figures("abab", plain=[4, 4, 4, 4], auto=[1, 8, 1, 8]).tasks
    speed_ups = {
        name: task.speed_ups["plain"]["auto"]["end_to_end"] for name, task in tasks.items()
    }
    assert speed_ups == {"a": Ratio(4, None), "b": Ratio(0.5, None)}


@pytest.mark.parametrize(("other", "at"), [("abc", []), ("axc", [1]), ("ab", [2]), ("abcd", [3])])
def test_the_first_difference_includes_a_text_that_stops_early(server, tmp_path, other, at):
    server.texts |= {"plain": "abc", "speculative": other}
    invoke("--limit", 1, "--json", tmp_path / "out.json")
    (figures,) = json.loads((tmp_path / "out.json").read_text())["figures"]
    assert [each["character"] for each in figures["mismatches"]["speculative"]] == at


def test_a_saved_result_gives_the_same_tables_without_a_request(server, tmp_path):
    saved = tmp_path / "out.json"
    live = invoke("--policy", "hybrid,auto", "--concurrency", "1,2", "--limit", 4, "--json", saved)
    server.keys.clear()
    assert invoke("--from", saved).stdout == live.stdout
    assert server.keys == {}
    for title in ("tokens/s by concurrency", "length by concurrency", "over plain by task"):
        assert title in live.stdout
    assert re.search(r"best fixed policy by concurrency.*\n.*\n.*\n.* over hybrid", live.stdout)


def test_the_interval_over_the_best_fixed_policy_allows_for_the_choice():
    walls_s = {"plain": [9, 9, 9], "parallel": [2, 3, 4], "auto": [2, 2, 2]}
    alone, picked = (
        figures("abc", **walls_s, **more).speed_ups["parallel"]["auto"]["end_to_end"].interval_95
        for more in ({}, {"hybrid": [8, 8, 8]})
    )
    assert picked[0] < alone[0] < alone[1] < picked[1]


@pytest.mark.parametrize(
    ("change", "has_decode"),
    [({"cached_tokens": 3}, True), ({"speculation": DraftCounts(drafted=4)}, False)],
)
def test_a_plain_arm_that_had_a_cache_or_drafts_is_no_base(monkeypatch, change, has_decode):
    for key, value in ({"decode_tokens": 4, "decode_s": 1.0} | change).items():
        monkeypatch.setitem(REPLY, key, value)
    speed_up = figures(plain=[8, 4], auto=[2, 2]).speed_ups["plain"]["auto"]
    assert (speed_up["end_to_end"].value, speed_up["decode"].value == 1) == (None, has_decode)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 3}, "upgrade spectre-ray"),
        ({"requests": []}, "needs the plain arm"),
        ({"arms": 1}, "format 1 has other keys"),
    ],
)
def test_an_unusable_result_is_refused_in_one_line(tmp_path, change, message):
    (tmp_path / "in.json").write_text(json.dumps(json.loads(FORMAT_1.read_text()) | change))
    result = invoke("--from", tmp_path / "in.json")
    assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
    assert message in result.stderr


def test_names_stay_text_in_plots_markdown_and_on_the_terminal(server, tmp_path):
    server.model, task = "$x^$ <b>", "$\\y$|*[/z]* 日本"
    data, plots = tmp_path / "my data.jsonl", tmp_path / "plots"
    data.write_text("\n".join(json.dumps({"prompt": "a", "category": c}) for c in (task, None)))
    outputs = ["--plots", plots, "--markdown", tmp_path / "out.md"]
    result = invoke("--policy", "ordinary,parallel", "--dataset", data, *outputs)
    texts = {path.name: [*ElementTree.parse(path).getroot().itertext()] for path in plots.iterdir()}
    assert texts.keys() == {f"my-data-t0-{k}.svg" for k in ("concurrency", "tasks", "rollback-c1")}
    assert {server.model, task} <= set(texts["my-data-t0-tasks.svg"])
    assert "predicted r* = 0.75" in texts["my-data-t0-rollback-c1.svg"]
    assert r"| \$\\y\$\|\*\[/z\]\* 日本 | 1 |" in (tmp_path / "out.md").read_text()
    assert task in result.stdout
