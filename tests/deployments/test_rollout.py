import inspect
import re
from types import SimpleNamespace

import pytest
from ray.serve._private import deployment_state

from spectre_ray.config.validation import ConfigError
from spectre_ray.deployments import rollout
from spectre_ray.deployments.serve_state import ApplicationState, DeploymentState


def wait_two_hours(monkeypatch, what):
    """For a replica that has "taken more than 30s" to do that."""
    clock = SimpleNamespace(monotonic=lambda: clock.now, now=0.0)
    monkeypatch.setattr(rollout, "time", clock)

    def read():
        clock.now += 60
        slow = DeploymentState("UPDATING", f"1 replicas that have taken more than 30s {what}.")
        return {
            "a": ApplicationState("DEPLOYING" if clock.now < 7200 else "RUNNING", "", {"m": slow})
        }

    return rollout.await_running(read, ["a"], lambda seconds: False, lambda line: None)


def test_a_replica_is_awaited_for_as_long_as_it_loads(monkeypatch):
    assert wait_two_hours(monkeypatch, "to initialize")


def test_one_that_has_no_node_is_given_up(monkeypatch):
    with pytest.raises(ConfigError, match="m did not start within 1800 s"):
        wait_two_hours(monkeypatch, "to be scheduled")


def test_serve_still_words_those_two_states_so():
    source = re.sub(r'"\s+f?"', "", inspect.getsource(deployment_state))

    assert f"s {rollout._LOADING}." in source
    assert f"s {rollout._UNPLACED}." in source
