"""Makes a fleet's config for each arm, and for each of its swept settings."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from spectre_ray.config.schema import FleetConfig
from spectre_ray.config.validation import ConfigError
from spectre_ray.deployments.serve_file import ServeFile
from spectre_ray.tools.sim.documents import errors_under
from spectre_ray.tools.study.schema import ArmConfig, matching
from spectre_ray.tools.traffic.record import ANY_MODEL

_MOST_VARIANTS = 200


class _Change(NamedTuple):
    pattern: str
    key: str
    value: Any


@dataclass(frozen=True, eq=False)
class Variant:
    arm: str
    setting: str  # its swept values, if the arm has any
    file: ServeFile

    @property
    def title(self) -> str:
        return f"{self.arm} ({self.setting})" if self.setting else self.arm

    @property
    def fleet(self) -> FleetConfig:
        (fleet,) = self.file.fleets.values()
        return fleet


def variants_of(file: ServeFile, arms: Sequence[ArmConfig] | None) -> list[Variant]:
    if len(file.fleets) > 1:
        raise ConfigError("the fleet has joined applications; for a study, list its models in one")
    arms = arms or list(_usual_arms(*file.fleets.values()))
    sweeps = [
        [
            [_Change(pattern, key, value) for value in values]
            for pattern, keys in arm.sweep.items()
            for key, values in keys.items()
        ]
        for arm in arms
    ]
    if (count := sum(math.prod(map(len, sweep)) for sweep in sweeps)) > _MOST_VARIANTS:
        raise ConfigError(
            f"the arms have {count:,} settings in all; sweep at most {_MOST_VARIANTS}"
        )
    variants = []
    for index, (arm, sweep) in enumerate(zip(arms, sweeps, strict=True)):
        for swept in product(*sweep):
            with errors_under(f"arms[{index}] ({arm.name})"):
                variants.append(Variant(arm.name, _spelt(swept), _changed(file, arm, swept)))
    return list({(each.arm, each.setting): each for each in variants}.values())


def _usual_arms(fleet: FleetConfig) -> Iterator[ArmConfig]:
    yield ArmConfig(name="baseline")
    if any(not isinstance(model.replicas, int) for model in fleet.models):
        yield ArmConfig(name="stock scaling", set={ANY_MODEL: {"replicas.policy": "stock"}})
    yield ArmConfig(name="no speculation", set={ANY_MODEL: {"speculation.policy": "off"}})


def _changed(file: ServeFile, arm: ArmConfig, swept: Sequence[_Change]) -> ServeFile:
    # Through JSON, so that models that share a YAML anchor no longer share its sections.
    document = json.loads(file.schema.model_dump_json(exclude_unset=True))
    ((name, fleet),) = file.fleets.items()
    args = document["applications"][[a.name for a in file.schema.applications].index(name)]["args"]
    models = {model.name: keys for model, keys in zip(fleet.models, args["models"], strict=True)}
    changes = [
        _Change(pattern, *each) for pattern, keys in arm.set.items() for each in keys.items()
    ]
    for pattern, key, value in (*changes, *swept):
        if key == "name":
            raise ConfigError("an arm cannot change a model's name, since the traffic uses it")
        names = matching([pattern], list(models), "it")
        if not [name for name in names if _put(models[name], key, value)]:
            raise ConfigError(f"{key} changes nothing, as no model in {pattern!r} has a range")
    if arm.placement:
        args["placement"] = arm.placement
    return ServeFile.of(document)


def _put(model: dict[str, Any], key: str, value: Any) -> bool:
    """A mapping is merged into its section. A key of a range skips a model with a fixed count."""
    *path, last = key.split(".")
    if isinstance(value, dict) and not path:
        if last == "replicas" and "max" in value and not isinstance(model.get(last), dict):
            model[last] = {}
        return all(_put(model, f"{key}.{inner}", each) for inner, each in value.items())
    if path == ["replicas"] and not isinstance(model.get("replicas"), dict):
        return False
    section = model
    for step in path:
        if not isinstance(inner := section.get(step) or {}, dict):
            raise ConfigError(f"{key} cannot be set, as {step} has no keys")
        section[step] = dict(inner)
        section = section[step]
    section[last] = value
    return True


def _spelt(swept: Sequence[_Change]) -> str:
    """With no more of each key than tells it from the others."""
    names = [change.key.rpartition(".")[2] for change in swept]
    if len(set(names)) < len(names):
        names = [f"{change.pattern} {change.key}" for change in swept]
    words = [("off", "on")[v] if isinstance(v, bool) else v for _, _, v in swept]
    return ", ".join(f"{name}={word}" for name, word in zip(names, words, strict=True))
