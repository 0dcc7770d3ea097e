"""`spectre study` in the simulator, as a user runs it."""

import csv
import json

import pytest
import yaml
from msgspec import structs
from typer.testing import CliRunner

from spectre_ray.cli import app
from spectre_ray.tools.study import simulated
from tests.support.real_fleet import emulated

PLAIN = {"speculation": {"policy": "off"}}
RANGE = {"min": 1, "max": 4, "up_delay_s": 0, "down_delay_s": 5, "policy": "stock"}
TRAFFIC = {"source": {"rates": [4], "duration_s": 30, "prompt_tokens": 20, "answer_tokens": 100}}
SWEEP = {"head": {"replicas.target_requests": [1, 2, 100]}}


@pytest.fixture
def study(tmp_path, weightless):
    def run(*flags, models=None, args=None, **keys):
        head = emulated("head", weightless, 20, replicas=RANGE, max_running_requests=4, **PLAIN)
        args = {"models": models or [head, emulated("tail", weightless, 2, **PLAIN)]} | (args or {})
        application = {"name": "fleet", "import_path": "spectre_ray:build_fleet", "args": args}
        (tmp_path / "fleet.yaml").write_text(yaml.safe_dump({"applications": [application]}))
        usual = {"fleet": "fleet.yaml", "traffic": TRAFFIC, "seeds": 3, "start_s": 1}
        (tmp_path / "study.yaml").write_text(yaml.safe_dump(usual | keys, sort_keys=False))
        arguments = ["study", tmp_path / "study.yaml", "--out", tmp_path / "out", *flags]
        return CliRunner().invoke(app, list(map(str, arguments)))

    return run


def rows(folder, **wanted):
    with (folder / "out/results.csv").open(encoding="utf-8") as file:
        return [row for row in csv.DictReader(file) if wanted.items() <= row.items()]


def test_an_arm_is_judged_by_its_cheapest_setting_that_holds_the_target(study, tmp_path):
    arms = [{"name": "scaled", "sweep": SWEEP}, {"name": "ample", "set": {"head": {"replicas": 5}}}]
    done = study(arms=arms, groups={"tails": "t*"})
    assert done.exit_code == 0, done.output
    (line,) = [line for line in done.stdout.splitlines() if "times the GPU-hours" in line]
    assert line.startswith("scaled (target_requests=2) takes 0.")
    assert line.endswith("of ample: it is cheaper.")

    assert len(rows(tmp_path)) == 4 * 3 * 2
    assert all(
        float(r["good_share"]) < 0.9
        for r in rows(tmp_path, setting="target_requests=100", group="fleet")
    )
    for group, gpus in (("fleet", 6), ("tails", 1)):
        hours = [float(row["gpu_hours"]) for row in rows(tmp_path, arm="ample", group=group)]
        assert hours == pytest.approx(3 * [gpus * 30 / 3600], rel=1e-5)
    assert "it is cheaper" in (tmp_path / "out/report.md").read_text()
    assert "ample" in (tmp_path / "out/study.svg").read_text()


def test_a_seed_gives_every_arm_the_same_requests_and_the_same_charged_period(study, tmp_path):
    study(arms=[{"name": "scaled", "sweep": SWEEP}])
    assert len({(row["seed"], row["requests"]) for row in rows(tmp_path)}) == 3
    assert len({row["requests"] for row in rows(tmp_path)}) > 1
    # This one is still answering long after the last arrival.
    run = json.loads((tmp_path / "out/runs/setting-3-seed-0.json").read_text())
    assert max(each["at_s"] + each["latency_s"] for each in run["requests"]) > 35
    assert run["economics"]["device_hours"] == pytest.approx(2 * 30 / 3600)
    assert float(rows(tmp_path, setting="target_requests=100")[0]["gpu_hours"]) == pytest.approx(
        2 * 30 / 3600, rel=1e-5
    )


def test_a_run_records_its_version_config_and_decisions_and_opens_in_bench(study, tmp_path):
    own = {"head": {"replicas.policy": "examples.policies:keep_a_spare"}}
    study(arms=[{"name": "mine", "set": own}], seeds=1, gpus=3)
    path = tmp_path / "out/runs/setting-1-seed-0.json"
    run = json.loads(path.read_text())
    assert run["spectre_version"] in CliRunner().invoke(app, ["--version"]).output
    origin = run["origin"]
    assert (origin["arm"], origin["simulator"]["gpus"]) == ("mine", 3)
    assert origin["fleet"]["models"][0]["replicas"]["policy"] == own["head"]["replicas.policy"]
    assert run["decisions"][0]["reason"] == "examples.policies:keep_a_spare chose 2"
    assert CliRunner().invoke(app, ["bench", "--from", str(path)]).exit_code == 0


def test_the_usual_arms_are_compared_in_money_where_gpus_have_prices(study, tmp_path):
    done = study(args={"gpu_prices": {"*": 3}}, seeds=1, prices={"h*": {"output": 1e6}})
    assert [row["arm"] for row in rows(tmp_path)] == ["baseline", "stock scaling", "no speculation"]
    row = rows(tmp_path)[0]
    assert float(row["cost"]) == pytest.approx(3 * float(row["gpu_hours"]), rel=1e-4)
    assert 0 < float(row["revenue"]) < 100 * int(row["requests"])
    assert "fleet: cost" in done.stdout


def test_a_real_model_is_simulated_from_the_roofline_of_its_accelerator(study, tiny, tmp_path):
    real = {"name": "head", "source": str(tiny)}
    assert "accelerator_type, or give --profile" in study(models=[real]).output
    real |= {"accelerator_type": "H100", "num_gpus": 0.5}
    assert "set `acceptance`" in study(models=[real]).output
    assert study(models=[real], acceptance=0.7, seeds=1).exit_code == 0
    assert float(rows(tmp_path)[0]["gpu_hours"]) == pytest.approx(0.5 * 30 / 3600, rel=1e-5)


def test_an_interrupted_study_reports_on_its_whole_seeds(study, tmp_path, monkeypatch):
    simulate, runs = simulated.simulate_fleet, []

    def interrupted(*arguments, **options):
        if len(runs) == 7:
            raise KeyboardInterrupt
        runs.append(simulate(*arguments, **options))
        return runs[-1]

    monkeypatch.setattr(simulated, "simulate_fleet", interrupted)
    assert study().exit_code == 130
    assert len(rows(tmp_path)) == 7
    assert "simulated, 2 seeds" in (tmp_path / "out/report.md").read_text()
    assert "add --force" in study().output


def test_a_live_run_on_an_overloaded_machine_is_reported(study, tmp_path, monkeypatch):
    def late(*arguments, run=simulated.Simulation.run):
        done = run(*arguments)
        requests = [structs.replace(each, late_s=0.5) for each in done.requests]
        settings = structs.replace(done.settings, simulated=False)
        return structs.replace(done, requests=requests, settings=settings)

    monkeypatch.setattr(simulated.Simulation, "run", late)
    assert study(seeds=1, arms=[{"name": "ours"}]).exit_code == 0
    assert "sent requests late, by 0.50 s" in (tmp_path / "out/report.md").read_text()


def test_an_arm_whose_policy_fails_is_not_judged(study, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text("def scale(model):\n    return model.reqests\n")
    monkeypatch.chdir(tmp_path)
    own = {"head": {"replicas.policy": "mine:scale", "max_running_requests": 64}}
    done = study(arms=[{"name": "mine", "set": own}, {"name": "stock"}], seeds=2)
    assert "mine is not judged, since mine:scale has failed" in done.stdout
    assert (done.exit_code, "over those of" in done.stdout) == (1, False)
    assert "reqests" in rows(tmp_path, arm="mine")[0]["policy_fault"]


def test_a_skipped_pairing_and_a_wait_for_a_gpu_are_reported(study, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text("def place(fleet):\n    return [('tail#0', 'head#0')]\n")
    monkeypatch.chdir(tmp_path)
    changes = {"head": {"replicas": {"target_requests": 1}, "speculation": {"policy": "auto"}}}
    done = study(**arm(placement="mine:place", set=changes), seeds=1, gpus=2)
    assert "to draft for tail#0 in vain: the target cannot borrow" in done.stdout
    assert "head waits for a GPU" in done.stdout


def test_runs_of_two_studies_never_share_a_folder(study):
    assert study(**arm(), seeds=2).exit_code == 0
    assert "1 run(s) of another study" in study("--force", **arm(), seeds=1).output


def test_seeds_that_would_all_be_alike_are_refused(study, tmp_path):
    (trace := tmp_path / "trace.csv").write_text(
        "time_s,prompt_tokens,output_tokens\n0,10,10\n1,10,10\n"
    )
    traffic = {"source": {}, "models": ["head"]}
    assert "set `seeds: 1`" in study("--trace", trace, traffic=traffic).output
    assert study("--trace", trace, traffic=traffic, seeds=1).exit_code == 0


def test_an_arms_name_stays_text(study, tmp_path):
    assert study(arms=[{"name": "=1+1 [red]$x$"}, {"name": "_b"}], seeds=1).exit_code == 0
    assert rows(tmp_path)[0]["arm"] == "'=1+1 [red]$x$"
    plot = (tmp_path / "out/study.svg").read_text()
    assert ("=1+1 [red]$x$" in plot, "> _b<" in plot) == (True, True)


def arm(**keys):
    return {"arms": [{"name": "a"} | keys]}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (arm(set={"haed": {"replicas": 1}}), "arms[0] (a): it has 'haed', which matches no model"),
        (arm(set={"tail": {"replicas.max": 2}}), "no model in 'tail' has a range"),
        (arm(set={"*": {"speculation.gama": 3}}), "did you mean 'gamma'?"),
        (arm(set={"*": {"source.x": 3}}), "source has no keys"),
        (arm(set={"head": {"name": "x"}}), "cannot change a model's name"),
        (arm(sweep={"head": {"replicas.max": [2, 0]}}), "models[0].replicas.max is 0"),
        (arm(sweep={"head": {"replicas.max": [*range(201)]}}), "sweep at most 200"),
        (arm(set={"replicas.max": 2}), "name the models and then the key"),
        (arm(sweep={"*": {"replicas": {"max": [2]}}}), "{replicas.max: [2, 4]}"),
        ({"gpu_prices": {"H100": 3}}, "belongs in the fleet's config"),
        ({"applications": []}, "this is a fleet's config"),
        ({"start_s": {"haed": 1}}, "start_s has 'haed', which matches no model"),
        (
            {"arms": [{"name": "a"}, {"name": "b", "placement": "no.such:function"}]},
            "the policy no.such:function",
        ),
        ({"arms": 2 * [{"name": "a"}]}, "2 arms have the name 'a'"),
        ({"groups": {"fleet": "*"}}, "means every model"),
        ({"fleet": "missing.yaml"}, "missing.yaml: cannot read the file"),
        ({"traffic": {"source": {}}}, "traffic.source has no `rates`; add them, or give --trace"),
        ({"gpus": 1}, "starts with 2 GPUs, and has only 1"),
        ({"args": {"gpu_prices": {"H100": 3}}}, "no price for its GPU; add one for '*'"),
        ({"seed": 3}, "did you mean 'seeds'?"),
    ],
)
def test_a_mistake_is_named_before_any_run(study, tmp_path, keys, message):
    done = study(**keys)
    assert (done.exit_code, message in done.output) == (1, True), done.output
    assert not (tmp_path / "out/results.csv").exists()
