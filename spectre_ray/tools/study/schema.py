"""A study's keys, which docs/study.md describes."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Annotated, Any, Self, TypeVar

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from spectre_ray.config.validation import Chance, ConfigError, Number, Section, Whole
from spectre_ray.tools.report import listed
from spectre_ray.tools.sim.documents import Document, WorkloadKeys
from spectre_ray.tools.traffic.record import ANY_MODEL

WHOLE_FLEET = "fleet"

_T = TypeVar("_T")
_Name = Annotated[str, Field(min_length=1, max_length=64)]
_Seconds = Annotated[Number, Field(ge=0, le=3600)]
_ForEveryModel = BeforeValidator(lambda v: v if isinstance(v, dict) else {ANY_MODEL: v})


class ArmConfig(Section):
    """Its changes are by a pattern of models' names, and then by a model's dotted key."""

    name: _Name
    set: dict[str, dict[str, Any]] = Field({})
    sweep: dict[str, dict[str, Annotated[list[Any], Field(min_length=1)]]] = Field({})
    placement: str | None = None

    @field_validator("set", "sweep", mode="before")
    @classmethod
    def _has_patterns(cls, changes: Any, about: ValidationInfo) -> Any:
        is_sweep = about.field_name == "sweep"
        sections = changes.values() if isinstance(changes, dict) else [None]
        if not all(
            isinstance(keys, dict) and (not is_sweep or all(type(v) is list for v in keys.values()))
            for keys in sections
        ):
            value = "[2, 4]" if is_sweep else "2"
            raise ValueError(
                f'name the models and then the key: {{"*": {{replicas.max: {value}}}}}'
            )
        return changes


class Study(Document, WorkloadKeys):
    fleet: str = Field(min_length=1)
    seeds: Whole = Field(5, ge=1, le=100)
    arms: Annotated[list[ArmConfig], Field(min_length=1)] | None = None
    groups: dict[_Name, str] = Field({})
    # These and `host` are for simulation.
    gpus: Whole | None = Field(None, ge=1)
    start_s: Annotated[dict[str, _Seconds], _ForEveryModel] = Field({})
    acceptance: Chance | None = None

    @model_validator(mode="before")
    @classmethod
    def _is_no_fleet(cls, document: dict[str, Any]) -> Any:
        if "applications" in document:
            raise ConfigError("this is a fleet's config; give a study that names it as its `fleet`")
        if "gpu_prices" in document:
            raise ConfigError("gpu_prices belongs in the fleet's config, under `args`")
        return document

    @model_validator(mode="after")
    def _has_distinct_names(self) -> Self:
        for name, count in Counter(arm.name for arm in self.arms or ()).items():
            if count > 1:
                raise ValueError(f"{count} arms have the name {name!r}; give each its own")
        if WHOLE_FLEET in self.groups:
            raise ValueError(f"groups has {WHOLE_FLEET!r}, which means every model; rename it")
        return self


def matching(patterns: Iterable[str], models: Sequence[str], key: str) -> list[str]:
    """The models that they name. Each must name one."""
    found = []
    for pattern in patterns:
        if not (names := [m for m in models if m == pattern or fnmatchcase(m, pattern)]):
            raise ConfigError(
                f"{key} has {pattern!r}, which matches no model; the fleet has {listed(models)}"
            )
        found += names
    return found


def by_model(values: Mapping[str, _T], models: Sequence[str], key: str) -> dict[str, _T]:
    """Of two patterns that match, the later wins."""
    return {name: values[each] for each in values for name in matching([each], models, key)}
