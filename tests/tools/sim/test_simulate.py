import json
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from spectre_ray.cli import app
from spectre_ray.emulation.costs import typed
from spectre_ray.tools.costs import CostProfile, read_profile
from spectre_ray.tools.sim.scenario.models import models_of
from spectre_ray.tools.sim.scenario.run import arms_of
from spectre_ray.tools.sim.scenario.schema import Scenario
from spectre_ray.tools.traffic.record import load_run

SCENARIOS = Path(__file__).parents[3] / "scenarios"

HEAD = {"name": "head", "pass_ms": {1: 80, 4096: 80}, "speculation": {"policy": "ordinary"}}
TAIL = {"name": "tail", "pass_ms": {1: 10, 4096: 10}, "speculation": {"policy": "off"}}
BASE = {
    "acceptance": 1,
    "host": {"round_s": 0, "row_s": 0, "drafted_row_s": 0, "latency_s": 0},
    "models": [HEAD, TAIL],
}
PAIR = {"target": "head", "drafter": "tail", "prompt_tokens": 8, "answer_tokens": 101}
PAIR |= {"requests": 2, "policies": "ordinary"}
SOURCE = {"rates": [1], "duration_s": 40, "prompt_tokens": 10, "answer_tokens": 50}
FLEET = {"traffic": {"source": SOURCE}}
QWEN = yaml.safe_load((SCENARIOS / "paper-tp1.yaml").read_text())["models"][0]


@pytest.fixture
def write(tmp_path):
    def write(document, name="scenario.yaml") -> Path:
        text = document if isinstance(document, str) else yaml.safe_dump(BASE | document)
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


def models_in(path):
    scenario = Scenario.read(path)
    return models_of(scenario, read_profile(scenario.profile and path.parent / scenario.profile))


def arms_in(path, trace=None):
    return arms_of(Scenario.read(path), models_in(path), trace)


def simulate(*arguments):
    return CliRunner().invoke(app, ["simulate", *map(str, arguments)])


def test_a_pair_meets_the_papers_equation_and_says_that_it_is_simulated(write, tmp_path):
    result = simulate(write({"pair": PAIR | {"concurrency": [1, 2]}}), "--out", tmp_path / "out")
    assert result.exit_code == 0, result.output
    cells = json.loads((tmp_path / "out/pair.json").read_text())["cells"]
    speeds = [cell["summary"]["decode_tokens_per_s"] for cell in cells]
    assert speeds == pytest.approx([1 / 0.08, 5 / 0.12] * 2, rel=0.02)
    assert cells[2]["summary"]["end_to_end_tokens_per_s"] == pytest.approx(2 / 0.08)
    for text in (result.stdout, (tmp_path / "out/report.md").read_text()):
        assert "head with tail (simulated)" in text
        assert "80 ms for 4096" in text


def test_three_arms_earn_the_same_and_differ_in_gpus(write, tmp_path):
    prices = {"head": {"output": 3, "input": 1}, "*": {"output": 0.5}}
    result = simulate(write({"fleet": FLEET | {"prices": prices}}), "--out", tmp_path)
    assert result.exit_code == 0, result.output
    assert "Economics (simulated)" in result.stdout
    assert (tmp_path / "traffic.svg").exists()
    for arm, gpus, speculates in [("none", 2, False), ("dedicated", 3, True), ("lending", 2, True)]:
        run = load_run(tmp_path / f"{arm}.json")
        heads = sum(request.model == "head" for request in run.requests)
        revenue = (heads * (50 * 3 + 10) + (len(run.requests) - heads) * 50 * 0.5) / 1e6
        economics = json.loads((tmp_path / f"{arm}.json").read_text())["economics"]
        expected = revenue / (gpus * run.elapsed_s / 1000)
        assert economics["revenue_per_device_1000_s"] == pytest.approx(expected)
        assert any(request.speculation for request in run.requests) == speculates
        assert run.settings.simulated


def test_the_search_finds_the_fewest_replicas_that_hold_and_charges_a_tail_that_drafts(write):
    # A request a second, alone on its replica, for 4.9 s plainly and 1.5 s with drafts.
    trace = write(
        "time_s,prompt_tokens,answer_tokens\n" + "".join(f"{s},1,61\n" for s in range(300)), "t"
    )
    head = HEAD | {"replicas": 4, "max_running_requests": 1}
    fleet = {
        "traffic": {"source": {}, "models": ["head"]},
        "latency_target": {"first_token_s": 15},
        "hold": True,
    }
    path = write({"models": [head, TAIL | {"replicas": 2}], "fleet": fleet})
    arms = arms_in(path, trace)
    for arm, heads, awake in [("none", 5, 5), ("dedicated", 2, 4), ("lending", 2, 4)]:
        result = arms.hold(arms.run(arm))
        assert result.figures.held
        assert result.figures.peak_replicas["head"] == heads
        assert result.capacity == heads / 4
        hours = result.economics.device_hours - result.economics.idle_hours
        assert hours == pytest.approx(awake * result.run.elapsed_s / 3600, rel=0.02)


def test_the_search_keeps_only_its_best_run(write, monkeypatch):
    models = [HEAD | {"replicas": {"min": 4, "max": 4}}, TAIL]
    arms = arms_in(write({"models": models, "fleet": FLEET}))
    first, run, tried = arms.run("none"), arms.run, []

    def watched(*arguments):
        assert sum(each() is not None for each in tried) <= 1
        tried.append(weakref.ref(result := run(*arguments)))
        return result

    monkeypatch.setattr(arms, "run", watched)
    assert arms.hold(first).figures.peak_replicas["head"] == 1
    assert len(tried) == 5


def test_a_target_that_no_capacity_holds_is_reported_as_missed(write):
    fleet = FLEET | {"latency_target": {"per_token_s": 0.05}, "hold": True, "arms": "none"}
    assert "No speculation never held the target" in simulate(write({"fleet": fleet})).stdout


def test_a_trace_replaces_poisson_traffic_and_may_name_the_models(write):
    trace = write(
        "time_s,prompt_tokens,answer_tokens,model\n0,5,7,tail\n2,6,8,head\n99,1,1,head\n", "t"
    )
    run = arms_in(write({"fleet": FLEET}), trace).run("none").run
    found = [(r.at_s, r.model, r.prompt_tokens, r.answer_tokens) for r in run.requests]
    assert found == [(0, "tail", 5, 7), (2, "head", 6, 8), (99, "head", 1, 1)]
    result = simulate(write({"fleet": FLEET, "models": [HEAD]}), "--trace", trace)
    assert "the trace names 'tail', which is no model" in result.stderr


@pytest.mark.parametrize(
    ("source", "played", "duration_s"),
    [
        (SOURCE | {"duration_s": 20}, 2010, 60.995),
        ({}, 2010, 60.995),
        ({"duration_s": 20}, 10, 20),
        ({"start_s": 30, "duration_s": 600}, 2000, 30.995),
    ],
)
def test_a_trace_is_played_whole_unless_the_scenario_names_a_window(
    write, source, played, duration_s
):
    times = [*range(0, 20, 2), *(51 + n / 200 for n in range(2000))]
    trace = write("time_s,isl,osl\n" + "".join(f"{at_s},1,2\n" for at_s in times), "t")
    fleet = {"traffic": {"source": source}}
    run = arms_in(write({"fleet": fleet, "models": [HEAD]}), trace).run("none").run
    assert (len(run.requests), run.duration_s) == (played, pytest.approx(duration_s))


@pytest.mark.parametrize("name", ["lending.json", "pair.json", "traffic.svg", "report.md"])
def test_out_replaces_nothing_and_refuses_before_it_simulates(write, tmp_path, name):
    measured = write("measured", name)
    result = simulate(write({"fleet": FLEET, "pair": PAIR}), "--out", tmp_path)
    assert (result.exit_code, result.stdout, measured.read_text()) == (1, "", "measured")
    assert f"{name}; choose another, or add --force" in result.stderr


def test_force_replaces_outputs_but_no_input(write, tmp_path):
    old = write("old", "pair.json")
    assert simulate(write({"pair": PAIR}), "--out", tmp_path, "--force").exit_code == 0
    assert json.loads(old.read_text())["kind"] == "pair"
    result = simulate(write({"pair": PAIR}, "pair.json"), "--out", tmp_path, "--force")
    assert "would overwrite the input" in result.stderr


def test_an_entrys_name_stands_for_its_copies(write):
    models = [HEAD | {"speculation": {"drafters": ["tail"]}}, TAIL | {"copies": 2}]
    prices = {"tail-2": {"output": 2}, "tail": {"output": 1}}
    path = write({"models": models, "fleet": FLEET | {"prices": prices}})
    assert models_in(path)["head"].profile.drafters == {"tail-1", "tail-2"}
    prices = arms_in(path).workload.draw("", 0)[0].prices
    assert {name: price.output for name, price in prices.items()} == {"tail-1": 1, "tail-2": 2}


def test_a_profile_lies_beside_the_scenario_unless_the_command_names_one(write, tmp_path):
    for name, ms in (("near.json", 30), ("given.json", 40)):
        costs = typed({1: ms, 2: ms}, on_gpu=False)
        (tmp_path / name).write_bytes(CostProfile(models={"a/b": costs}).encode())
    models = [{"name": "head", "source": "a/b"}, TAIL]
    path = write({"profile": "near.json", "models": models, "pair": PAIR})
    for flags, ms in (([], 30), (["--profile", tmp_path / "given.json"], 40)):
        assert (
            f"For head: typed timings of a pass by its tokens ({ms} ms"
            in simulate(path, *flags).stdout
        )
    assert models_in(path)["head"].gpus == 0


def with_head(**keys):
    return {"models": [HEAD | keys, TAIL], "pair": PAIR}


def with_source(**keys):
    return {"fleet": {"traffic": {"source": SOURCE | keys}}}


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ("[1]", "must be a mapping"),
        ("a: [", "not valid YAML"),
        ("acceptance: 1\nacceptance: 0", "line 2 repeats the key 'acceptance'"),
        ({}, "add a `pair` or a `fleet`"),
        ({"version": 2, "pair": PAIR}, "version is 2"),
        ({"acceptance": 75, "pair": PAIR}, "acceptance is 75"),
        ({"pair": PAIR | {"polices": "auto"}}, "did you mean 'policies'?"),
        ({"pair": PAIR | {"concurrency": [1, 0]}}, "pair.concurrency[1] is 0"),
        ({"pair": PAIR | {"drafter": "[b]x"}}, "pair.drafter names '[b]x', which is no model"),
        ({"pair": PAIR | {"drafter": "head"}}, "pair.drafter is the target"),
        ({"pair": PAIR | {"requests": 10**5}}, "the limit is 2,000,000"),
        (with_head(vocabulary="other"), "pair.drafter has another vocabulary"),
        (with_head(speculation={"verification": "rejection"}), "is not simulated"),
        ({"fleet": {"traffic": {"source": {"rate": 5}}}}, "did you mean 'rates'?"),
        ({"host": {"round": 1}, "pair": PAIR}, "did you mean 'round_s'?"),
        (with_head(name="tail"), "2 models have the name 'tail'"),
        (with_head(speculation={"gamma": 0}), "models[0].speculation.gamma is 0"),
        (with_head(pass_ms={8: 1}), "models[0]: the timings are 1 ms for 8"),
        (with_head(pass_ms={1: 1e9, 2: 1e9}), "use 0.001 to 600,000 ms"),
        (with_head(pass_ms={1: 1, 10**7: 1}), "at most 1,000,000 tokens"),
        (with_head(context_us=1e5), "models[0]: context_us is 100000; use 0 to 10,000"),
        ({"host": {"round_s": 2}, "pair": PAIR}, "host: round_s"),
        (
            {"models": [HEAD | {"pass_ms": {1: 6e5, 2: 6e5}}], "fleet": FLEET},
            "head would still be answering 6 hours after the traffic ends",
        ),
        (with_head(pass_ms=None), "models[0]: it has no costs"),
        (with_head(gpu="H200"), "gpu has no effect"),
        (with_head(pass_ms=None, source="a/b"), "give --profile"),
        (with_head(kv_tokens=64), "the target has room for 64"),
        (with_head(max_batch_tokens=8, max_running_requests=8), "max_batch_tokens is 8"),
        (with_head(**QWEN | {"name": "head", "pass_ms": None, "gpu": "L4"}), "do not fit 1 × L4"),
        (with_head(**QWEN | {"name": "head", "pass_ms": None, "gpu": "Z1"}), "use one of A10"),
        (with_source(duration_s=0), "fleet.traffic: source.duration_s"),
        (with_source(rates=[float("inf")]), "source.rates[0]: use a finite number"),
        ({"fleet": FLEET | {"prices": {"head": {"output": "inf"}}}}, "output: use a finite number"),
        (
            with_head(speculation={"drafters": ["tial"]}),
            "models[0]: speculation.drafters names 'tial'",
        ),
        (with_source(rates=[0]), "no request arrives"),
        (with_source(trace="x.csv"), "give the trace with --trace"),
        ({"fleet": {"traffic": {"source": {"sample": 0.5}}}}, "or give --trace"),
        ({"fleet": FLEET | {"prices": {"haed": {"output": 1}}}}, "fleet.prices names 'haed'"),
    ],
)
def test_an_error_names_the_key_and_the_way_out(write, document, message):
    result = simulate(write(document))
    assert (result.exit_code, type(result.exception)) == (1, SystemExit)
    assert message in result.stderr


def test_the_shipped_scenarios_are_what_their_names_say():
    setups = {path.stem: models_in(path) for path in SCENARIOS.glob("*.yaml")}
    billions = {
        name: model.profile.weight_bytes / 2e9
        for stem in ("paper-tp1", "paper-tp8")
        for name, model in setups[stem].items()
    }
    expected = {"qwen3-32b": 32.8, "qwen3-235b-a22b": 235, "qwen3-0.6b": 0.6}
    assert billions == pytest.approx(expected, rel=0.01)
    counts = [model.replicas for model in setups["long-tail-1000"].values()]
    assert sum(count if isinstance(count, int) else count.min for count in counts) == 1000


def test_it_imports_neither_ray_nor_torch():
    code = "import sys, spectre_ray.tools.sim.scenario.run;"
    code += "print({'ray', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_files_of_another_run_are_kept_and_named(write, tmp_path):
    old, _ = write("old", "none.json"), write("mine", "notes.json")
    result = simulate(write({"pair": PAIR}), "--out", tmp_path, "--force")
    assert "not from this run: none.json." in " ".join(result.stdout.split())
    assert old.read_text() == "old"


def test_out_says_that_it_takes_a_folder(write):
    assert "takes a folder" in simulate(write({"pair": PAIR}), "--out", write("a", "file")).stderr


def test_a_source_with_keys_of_both_kinds_is_told_to_choose(write):
    fleet = {"traffic": {"source": SOURCE | {"start_s": 5}}}
    assert "and `start_s`, for a trace; drop" in simulate(write({"fleet": fleet})).stderr
