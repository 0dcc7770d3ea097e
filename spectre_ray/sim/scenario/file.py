"""Reads a scenario file."""

from pathlib import Path

import yaml
from pydantic import ValidationError

from spectre_ray.deployments.config import explain
from spectre_ray.sim.scenario.schema import Scenario

_MAX_FILE_BYTES = 1 << 20


class ScenarioError(Exception):
    """The message names each key at fault, and the cause."""


def read_scenario(path: Path) -> Scenario:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
        if len(content) > _MAX_FILE_BYTES:
            raise ScenarioError(f"the file is over {_MAX_FILE_BYTES} bytes")
        _refuse_repeated_keys(yaml.compose(content, yaml.SafeLoader), set())
        document = yaml.safe_load(content)
    except OSError as error:
        raise ScenarioError(f"cannot read the file: {error.strerror}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ScenarioError(f"the file is not valid YAML: {error}") from None
    return parse_scenario(document)


def parse_scenario(document: object) -> Scenario:
    if not isinstance(document, dict):
        raise ScenarioError("the file must be a mapping, with `models` and a `pair` or a `fleet`")
    try:
        return Scenario.model_validate(document)
    except ValidationError as error:
        raise ScenarioError(explain(error, "the file")) from None


def _refuse_repeated_keys(node: yaml.Node | None, seen: set[int]) -> None:
    """Before `<<` is merged, since a key may rightly override one that it brings."""
    if not isinstance(node, yaml.CollectionNode) or id(node) in seen:
        return
    seen.add(id(node))
    keys = set()
    for child in node.value:
        if isinstance(node, yaml.MappingNode):
            key, child = child
            if isinstance(key, yaml.ScalarNode):
                if key.value in keys:
                    line = key.start_mark.line + 1
                    raise ScenarioError(f"line {line} repeats the key {key.value!r}")
                keys.add(key.value)
        _refuse_repeated_keys(child, seen)
