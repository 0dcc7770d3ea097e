"""Reads a scenario file."""

from pathlib import Path

from pydantic import ValidationError

from spectre_ray.deployments.config import ConfigError, explain
from spectre_ray.deployments.yaml_file import read_yaml
from spectre_ray.sim.scenario.schema import Scenario


class ScenarioError(Exception):
    """The message names each key at fault, and the cause."""


def read_scenario(path: Path) -> Scenario:
    try:
        document = read_yaml(path)
    except ConfigError as error:
        raise ScenarioError(str(error)) from None
    return parse_scenario(document)


def parse_scenario(document: object) -> Scenario:
    if not isinstance(document, dict):
        raise ScenarioError("the file must be a mapping, with `models` and a `pair` or a `fleet`")
    try:
        return Scenario.model_validate(document)
    except ValidationError as error:
        raise ScenarioError(explain(error, "the file")) from None
