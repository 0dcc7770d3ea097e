"""What a change to a fleet's file touches, by Serve's own test of whether to restart."""

import copy
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

import spectre_ray
from spectre_ray.cli import app
from spectre_ray.config.schema import Tuning
from spectre_ray.deployments import applying, fleet
from spectre_ray.deployments.rollout import differences
from spectre_ray.deployments.serve_state import ApplicationState, ServeState
from tests.support.real_fleet import emulated, free_port


@pytest.fixture
def args(tiny, poor, weightless):
    models = [{"name": "large", "source": str(tiny)}, {"name": "small", "source": str(poor)}]
    return {"models": [*models, emulated("fake", weightless, 1)]}


@pytest.fixture
def write(tmp_path):
    def write(args, **keys):
        application = {"name": "f", "import_path": "spectre_ray:build_fleet", "args": args} | keys
        config = {"http_options": {"host": "127.0.0.1"}, "applications": [application]}
        (path := tmp_path / "fleet.yaml").write_text(yaml.safe_dump(config))
        return path

    return write


def printed(path, *flags):
    done = CliRunner().invoke(app, ["apply", "--print", str(path), *flags])
    assert done.exit_code == 0, done.output
    return yaml.safe_load(done.stdout)["applications"]


def model(index, **keys):
    return lambda args: args["models"][index].update(keys)


@pytest.mark.parametrize(
    ("change", "lines"),
    [
        (lambda args: args["models"].reverse(), []),
        (model(0, dtype="auto", speculation={"gamma": 5}), []),
        (lambda args: args["models"].pop(0), ["- model large drains and stops"]),
        (
            lambda args: args["models"].insert(0, args["models"][0] | {"name": "new"}),
            ["+ model new starts"],
        ),
        (
            model(0, max_model_len=64),
            ["~ model large restarts", "    max_model_len: default -> 64"],
        ),
        (
            model(0, speculation={"gamma": 3}),
            ["~ model large changes in place", "    speculation.gamma: 5 -> 3"],
        ),
        (
            model(1, drafting={"int8": False}),
            ["~ model small restarts", "    drafting.int8: default -> False"],
        ),
        (model(2, replicas=3), ["~ model fake changes in place", "    replicas: 1 -> 3"]),
        (
            model(2, replicas={"max": 2}),
            [
                "~ model fake restarts",
                "    replicas: 1 -> {min: 1, max: 2, target_requests: 32.0, up_delay_s: 15, "
                "down_delay_s: 300, policy: lending}",
            ],
        ),
        (
            lambda args: args.update(gateways=2),
            ["~ application f (gateways and router) restarts", "    gateways: default -> 2"],
        ),
    ],
)
def test_a_change_touches_only_what_it_names(write, args, change, lines):
    before, changed = printed(write(args)), copy.deepcopy(args)
    change(changed)
    assert list(differences(before, printed(write(changed)))) == lines


def test_every_application_builds_and_gets_its_own_overrides(write, args):
    args["models"][2]["replicas"] = {"min": 0, "max": 2}
    overrides = [{"name": name, "health_check_period_s": 7} for name in ("gateway", "model:small")]
    env = {"env_vars": {"SECRET": "one"}}
    applications = printed(write(args, deployments=overrides, runtime_env=env))

    periods = {}
    for each in applications:
        built = getattr(spectre_ray, each["import_path"].partition(":")[2])(each["args"])
        (deployment,) = each["deployments"]
        assert (built._bound_deployment.name, each["runtime_env"]) == (deployment["name"], env)
        periods[each["name"]] = deployment.get("health_check_period_s")
    assert periods == {"f": 7, "f:large": None, "f:small": 7, "f:fake": None}

    rotated = printed(
        write(args, deployments=overrides, runtime_env={"env_vars": {"SECRET": "two"}})
    )
    said = "\n".join(differences(applications, rotated))
    assert "SECRET" in said
    assert "two" not in said


def test_models_share_too_few_gpus_as_they_do_in_one_application(write, args, monkeypatch):
    monkeypatch.setattr(fleet, "_cluster_gpus", lambda: 1)
    _, *models = printed(write(args), "--gpus", "1")
    built = [spectre_ray.build_model(each["args"])._bound_deployment for each in models]
    assert [each.ray_actor_options["num_gpus"] for each in built] == [0.5, 0.49, 0]


class Recorded:
    def __init__(self, **http):
        self.applications = {}
        self.deployed, self._http = [], {"host": "127.0.0.1"} | http

    def details(self):
        return ServeState(self.applications, self._http)

    def deploy(self, config):
        self.deployed.append(config)


@pytest.mark.parametrize(
    ("http", "keys", "cause"),
    [({"host": "::1"}, {}, "http_options.host is"), ({}, {"max_model_len": 9999}, "positions")],
)
def test_a_file_that_cannot_work_changes_nothing(write, args, http, keys, cause):
    args["models"][0] |= keys
    with pytest.raises(applying.ConfigError, match=cause):
        applying.apply(write(args), cluster := Recorded(**http), 0, True, False, print)
    assert cluster.deployed == []


def test_a_mistyped_name_does_not_replace_the_fleet(write, args):
    cluster, (gateway, *_) = Recorded(), printed(write(args))
    cluster.applications["f"] = ApplicationState("RUNNING", deployed_app_config=gateway)
    with pytest.raises(applying.ConfigError, match="named 'f' and this one 'g'"):
        applying.apply(write(args, name="g"), cluster, 0, True, False, print)
    assert cluster.deployed == []


def test_a_dry_run_only_shows(write, args):
    applying.apply(write(args), cluster := Recorded(), 0, True, True, (said := []).append)
    assert ("+ model large starts" in said[0], cluster.deployed) == (True, [])


def test_with_no_cluster_it_says_where_it_looked(write, args):
    address = f"127.0.0.1:{free_port()}"
    done = CliRunner().invoke(app, ["apply", str(write(args)), "--address", address])
    assert (done.exit_code, address in done.output) == (1, True)


def test_a_config_printed_by_version_1_still_builds(weightless):
    text = (Path(__file__).parents[1] / "stored" / "layout_1.yaml").read_text()
    gateway, lone = yaml.safe_load(text.replace("SOURCE", str(weightless)))["applications"]
    assert spectre_ray.build_gateway(gateway["args"])._bound_deployment.num_replicas == 2
    assert spectre_ray.build_model(lone["args"])._bound_deployment.name == "model:m"
    tuning = lone["deployments"][0]["user_config"]
    assert Tuning.parse(tuning).speculation.gamma == 3
