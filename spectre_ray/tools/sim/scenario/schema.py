"""A scenario's keys, which docs/simulate.md describes. Where a fleet config has one, it is that."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Annotated, Literal, Self, TypeVar

from pydantic import BeforeValidator, Field, model_validator

from spectre_ray.config.schema import (
    CostKeys,
    DraftingConfig,
    LatencyTargetConfig,
    ModelConfig,
    Replicas,
    SpeculationConfig,
)
from spectre_ray.config.validation import Chance, ConfigError, Number, Section, Whole, Word
from spectre_ray.controller.policy import Policy
from spectre_ray.engine.slots import MAX_REQUESTS
from spectre_ray.speculation.settings import Compression
from spectre_ray.tools.report import listed
from spectre_ray.tools.sim.documents import Document, WorkloadKeys
from spectre_ray.tools.sim.fleet.model import START_S

_MAX_MODELS, _MAX_REPLICAS = 5000, 20_000
_MAX_CELL_TOKENS = {"prompt_tokens": 20_000_000, "answer_tokens": 2_000_000}

ArmName = Literal["none", "dedicated", "lending"]
ARMS: tuple[ArmName, ...] = "none", "dedicated", "lending"

_Tokens = Annotated[Whole, Field(ge=1, le=200_000)]
_T = TypeVar("_T")
_Listed = Annotated[list[_T], BeforeValidator(lambda v: v if isinstance(v, list) else [v])]


class ModelEntry(CostKeys):
    name: str = Field(min_length=1, max_length=64)
    copies: Whole = Field(1, ge=1, le=_MAX_MODELS)
    source: str | None = Field(None, min_length=1)
    tensor_parallel: Whole = Field(1, ge=1, le=64)
    num_gpus: Number = Field(1, ge=0, le=1)
    quantization: Annotated[Literal["none", "int8"], Word] = "none"
    max_model_len: Whole | None = Field(None, ge=2)
    max_running_requests: Whole | None = Field(None, ge=1, le=MAX_REQUESTS)
    max_queued_requests: Whole = Field(
        ModelConfig.model_fields["max_queued_requests"].default, ge=0, le=4096
    )
    max_batch_tokens: Whole | None = Field(None, ge=2, le=16384)
    vocabulary: str = ""
    acceptance: Chance | None = None
    replicas: Replicas = 1
    start_s: Number = Field(START_S, ge=0, le=3600)
    speculation: SpeculationConfig = SpeculationConfig()
    drafting: DraftingConfig = DraftingConfig()
    latency_target: LatencyTargetConfig | None = None

    @property
    def names(self) -> list[str]:
        numbered = [f"{self.name}-{copy + 1}" for copy in range(self.copies)]
        return numbered if self.copies > 1 else [self.name]

    @model_validator(mode="after")
    def _has_one_kind_of_costs(self) -> Self:
        if self.pass_ms is not None:
            unused = {"gpu", "config", "source", "quantization"}
        elif self.gpu is not None:
            unused = {"context_us"} | ({"source"} if self.config else set())
            if not (self.config or self.source) or not self.num_gpus:
                raise ValueError("a roofline needs `source` or `config`, and num_gpus above 0")
        elif self.source:
            unused = {"context_us", "config", "quantization"}
        else:
            raise ValueError("it has no costs; give `pass_ms`, `gpu`, or a `source` in the profile")
        if extra := sorted(unused & self.model_fields_set):
            raise ValueError(f"{extra[0]} has no effect beside its other costs; leave it out")
        if "verification" in self.speculation.model_fields_set:
            raise ValueError("speculation.verification is not simulated; give its `acceptance`")
        return self


class PairSection(Section):
    target: str
    drafter: str
    shares_cores: bool = False
    prompt_tokens: _Tokens
    answer_tokens: Annotated[_Tokens, Field(ge=2)]
    concurrency: _Listed[Annotated[Whole, Field(ge=1, le=1024)]] = Field([1], min_length=1)
    policies: _Listed[Annotated[Policy, Word]] = Field(list(Policy), min_length=1)
    compression: _Listed[Annotated[Compression, Word]] = Field([])
    requests: Whole = Field(32, ge=1)
    waves: bool = True
    seed: Whole = Field(0, ge=0)

    def requests_at(self, concurrency: int) -> int:
        return -(-self.requests // concurrency) * concurrency

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.drafter == self.target:
            raise ValueError("pair.drafter is the target; list the model again under another name")
        requests = max(map(self.requests_at, self.concurrency))
        for key, most in _MAX_CELL_TOKENS.items():
            if (tokens := requests * getattr(self, key)) > most:
                raise ValueError(
                    f"a cell has {tokens:,} {key} in all, and the limit is {most:,}; "
                    f"lower requests, concurrency or {key}"
                )
        return self


class FleetSection(WorkloadKeys):
    arms: _Listed[Annotated[ArmName, Word]] = Field(list(ARMS), min_length=1)
    hold: bool = False
    decision_period_s: Number = Field(1, ge=0.1, le=10)


class Scenario(Document):
    profile: str | None = None
    acceptance: Chance
    models: list[ModelEntry] = Field(min_length=1, max_length=_MAX_MODELS)
    pair: PairSection | None = None
    fleet: FleetSection | None = None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if not (self.pair or self.fleet):
            raise ValueError("there is nothing to simulate; add a `pair` or a `fleet`")
        models = sum(entry.copies for entry in self.models)
        replicas = sum(
            each.copies * (each.replicas if isinstance(each.replicas, int) else each.replicas.max)
            for each in self.models
        )
        if models > _MAX_MODELS or replicas > _MAX_REPLICAS:
            raise ValueError(
                f"there are {models:,} models with up to {replicas:,} replicas; "
                f"the limits are {_MAX_MODELS:,} and {_MAX_REPLICAS:,}"
            )
        names = Counter(name for entry in self.models for name in entry.names)
        name, count = names.most_common(1)[0]
        if count > 1:
            raise ValueError(f"{count} models have the name {name!r}; give each its own")
        if pair := self.pair:
            words = {name: entry.vocabulary for entry in self.models for name in entry.names}
            for key, name in (("target", pair.target), ("drafter", pair.drafter)):
                if name not in words:
                    raise ValueError(_no_model(f"pair.{key}", name, words))
            if words[pair.drafter] != words[pair.target]:
                raise ValueError("pair.drafter has another vocabulary than its target; use one")
        return self

    def expand(self, names: Sequence[str], key: str) -> list[str]:
        """An entry's name stands for all its copies."""
        for name in names:
            if name not in self._meanings:
                raise ConfigError(_no_model(key, name, self._meanings))
        return [each for name in names for each in self._meanings[name]]

    @cached_property
    def _meanings(self) -> dict[str, list[str]]:
        copies = {name: [name] for entry in self.models for name in entry.names}
        return copies | {entry.name: entry.names for entry in self.models}


def _no_model(key: str, name: str, known: Iterable[str]) -> str:
    return f"{key} names {name!r}, which is no model; use {listed(known)}"
