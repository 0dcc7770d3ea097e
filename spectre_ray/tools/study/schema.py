"""A study's keys, which docs/study.md describes."""

from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from spectre_ray.config.validation import (
    Chance,
    ConfigError,
    Number,
    Section,
    Version,
    Whole,
    explain,
)
from spectre_ray.emulation.costs import Host
from spectre_ray.tools.report import listed
from spectre_ray.tools.sim.traffic_plan import HostKeys, Prices, SloKeys, TrafficKeys
from spectre_ray.tools.traffic.record import ANY_MODEL, Slo

WHOLE_FLEET = "fleet"
_USUAL_START_S = 60.0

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


class Study(Section):
    version: Version = 1
    fleet: str = Field(min_length=1)
    traffic: TrafficKeys
    latency_target: SloKeys = Slo()
    seeds: Whole = Field(5, ge=1, le=100)
    arms: Annotated[list[ArmConfig], Field(min_length=1)] | None = None
    groups: dict[_Name, str] = Field({})
    prices: Prices = Field({})
    # The rest is for simulation.
    gpus: Whole | None = Field(None, ge=1)
    start_s: Annotated[dict[str, _Seconds], _ForEveryModel] = Field({})
    host: HostKeys = Host()
    acceptance: Chance | None = None

    def start_s_of(self, model: str) -> float:
        matching = [s for pattern, s in self.start_s.items() if fnmatchcase(model, pattern)]
        return matching[-1] if matching else _USUAL_START_S

    @model_validator(mode="after")
    def _has_distinct_names(self) -> Self:
        for name, count in Counter(arm.name for arm in self.arms or ()).items():
            if count > 1:
                raise ValueError(f"{count} arms have the name {name!r}; give each its own")
        if WHOLE_FLEET in self.groups:
            raise ValueError(f"groups has {WHOLE_FLEET!r}, which means every model; rename it")
        return self

    @classmethod
    def parse(cls, document: object) -> Self:
        if not isinstance(document, dict):
            raise ConfigError("the file must be a mapping, with a `fleet` and `traffic`")
        if "applications" in document:
            raise ConfigError("this is a fleet's config; give a study that names it as its `fleet`")
        if "gpu_prices" in document:
            raise ConfigError("gpu_prices belongs in the fleet's config, under `args`")
        try:
            return cls.model_validate(document)
        except ValidationError as error:
            raise ConfigError(explain(error, "the file")) from None


def matching(pattern: str, models: Iterable[str], key: str) -> list[str]:
    """The models that a pattern names. There must be one."""
    names = list(models)
    if found := [name for name in names if name == pattern or fnmatchcase(name, pattern)]:
        return found
    raise ConfigError(
        f"{key} has {pattern!r}, which matches no model; the fleet has {listed(names)}"
    )
