"""The `args` of a fleet application. docs/configuration.md describes each key."""

import re
from collections import Counter
from typing import Annotated, Any, Literal, Self

from msgspec.structs import replace
from pydantic import (
    AfterValidator,
    Discriminator,
    Field,
    Tag,
    field_validator,
    model_validator,
)

from spectre_ray.api.job import AdapterSource, ToolFormatName
from spectre_ray.config.validation import Chance, Number, Section, Version, Whole, Word
from spectre_ray.controller.policy import MAX_GAMMA, Policy
from spectre_ray.emulation.script import RandomScript
from spectre_ray.engine.setup import batch_limits
from spectre_ray.engine.slots import MAX_REQUESTS
from spectre_ray.kernels.interface import EXACT, Quantization
from spectre_ray.router.reports import MAX_TARGETS, LatencyTarget, Profile
from spectre_ray.speculation.settings import Borrowing, Compression, Lending, Verification
from spectre_ray.worker.commands import CHANNEL_PORTS

MOST_REPLICAS = 1000
_USUAL_LOADED_ADAPTERS = 8
_FUNCTION = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*:[^\W\d]\w*")


def _model_name(name: str) -> str:
    if not name.isprintable() or name != name.strip() or name == "live":
        raise ValueError("use printable text with no outer spaces, other than 'live'")
    return name


def _built_in_or_function(*built_in: str) -> AfterValidator:
    def check(name: str) -> str:
        if (word := name.strip().lower()) in built_in:
            return word
        if not _FUNCTION.fullmatch(name.strip()):
            raise ValueError(f"use {', '.join(built_in)} or your own package.module:function")
        return name.strip()

    return AfterValidator(check)


Name = Annotated[str, Field(min_length=1, max_length=64), AfterValidator(_model_name)]
Port = Annotated[Whole, Field(ge=1024, le=65535)]


class SpeculationConfig(Section):
    place = "a model's speculation"

    policy: Annotated[Policy, Word] = Borrowing.policy
    gamma: Whole = Field(Borrowing.gamma, ge=2, le=MAX_GAMMA)
    verification: Annotated[Verification, Word] = Borrowing.verification
    compression: Annotated[Compression, Word] = Borrowing.compression
    breaker_misses: Whole = Field(Borrowing.breaker_misses, ge=1, le=1000)
    breaker_rounds: Whole = Field(Borrowing.breaker_rounds, ge=1, le=1_000_000)
    drafters: list[str] | None = None

    def borrowing(self) -> Borrowing:
        return Borrowing(**self.model_dump(exclude={"drafters"}))


class DraftingConfig(Section):
    place = "a model's drafting"

    fairness_steps: Whole = Field(Lending.fairness_steps, ge=1, le=1000)
    max_step_s: Number = Field(Lending.max_step_s, gt=0, le=60)
    session_idle_s: Number = Field(Lending.session_idle_s, ge=2, le=3600)
    max_own_requests: Number | None = Field(None, gt=0)
    max_targets: Whole = Field(MAX_TARGETS, ge=1, le=64)
    targets: list[str] | None = None
    int8: bool | None = None


class LatencyTargetConfig(Section):
    place = "a model's latency_target"

    first_token_s: Number = Field(LatencyTarget.first_token_s, gt=0, le=3600)
    per_token_s: Number = Field(gt=0, le=60)
    share: Number = Field(LatencyTarget.share, ge=0.5, lt=1)


class _Range(Section):
    min: Whole = Field(1, ge=1, le=MOST_REPLICAS)
    max: Whole = Field(ge=1, le=MOST_REPLICAS)

    @model_validator(mode="after")
    def _rises(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max})")
        return self


class ScalingConfig(_Range):
    place = "a model's replicas"

    min: Whole = Field(1, ge=0, le=MOST_REPLICAS)
    initial: Whole | None = None
    target_requests: Number | None = Field(None, gt=0)
    up_delay_s: Number = Field(15, ge=0)
    down_delay_s: Number = Field(300, ge=0)
    policy: Annotated[str, _built_in_or_function("lending", "stock")] = "lending"

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.initial is not None and not self.min <= self.initial <= self.max:
            raise ValueError(f"initial is {self.initial}; use {self.min} to {self.max}")
        return self


class GatewayRange(_Range):
    target_requests: Number = Field(128, gt=0)


_Count = Annotated[Whole, Field(ge=1, le=MOST_REPLICAS), Tag("<count>")]
_COUNT_OR_RANGE = Discriminator(lambda v: "<range>" if isinstance(v, dict | Section) else "<count>")
Replicas = Annotated[_Count | Annotated[ScalingConfig, Tag("<range>")], _COUNT_OR_RANGE]
Gateways = Annotated[_Count | Annotated[GatewayRange, Tag("<range>")], _COUNT_OR_RANGE]


class CostKeys(Section):
    """What a pass costs, for an emulated model and for a scenario's."""

    gpu: str | None = None
    config: dict[str, Any] | None = None
    pass_ms: dict[Whole, Number] | None = None
    context_us: Number = 0
    kv_tokens: Whole | None = Field(None, ge=2, le=100_000_000)

    @field_validator("pass_ms", mode="before")
    @classmethod
    def _has_times(cls, timings: Any) -> Any:
        """YAML reads `{1:20}` as one number in base 60."""
        if isinstance(timings, dict) and None in timings.values():
            raise ValueError("put a space after each colon, as in {1: 20, 640: 24}")
        return timings


class EmulateConfig(CostKeys):
    place = "a model's emulate"

    acceptance: Chance = RandomScript.acceptance

    @model_validator(mode="after")
    def _has_one_kind_of_costs(self) -> Self:
        if (self.gpu is None) == (self.pass_ms is None):
            raise ValueError("give either `gpu` or `pass_ms`")
        if self.gpu is None and self.config:
            raise ValueError("config has no effect beside pass_ms; leave it out")
        if self.gpu is not None and self.context_us:
            raise ValueError("context_us has no effect beside gpu; leave it out")
        return self


class AdapterConfig(Section):
    name: Name
    source: str = Field(min_length=1)
    revision: str | None = None


class Tuning(Section):
    """A model's keys that a running replica can take up."""

    stream_interval_s: Number = Field(0, ge=0, le=1)
    speculation: SpeculationConfig = SpeculationConfig()
    drafting: DraftingConfig = DraftingConfig()
    latency_target: LatencyTargetConfig | None = None
    aliases: list[Name] = Field([], max_length=64)
    adapters: list[AdapterConfig] | None = Field(None, max_length=2000)

    def other_names(self) -> dict[str, AdapterSource | None]:
        """By which clients may ask for the model, or for it with an adapter."""
        adapters = (AdapterSource(**each.model_dump()) for each in self.adapters or ())
        return dict.fromkeys(self.aliases) | {each.name: each for each in adapters}

    def lending(self) -> Lending:
        keys, target = self.drafting, self.latency_target
        own_token_s = target.per_token_s if target else None
        return Lending(keys.fairness_steps, keys.max_step_s, keys.session_idle_s, own_token_s)

    def tuning(self) -> dict[str, Any]:
        """As a deployment's `user_config`. An int8 copy is made at the start or never."""
        keys, fixed = set(Tuning.model_fields), {"drafting": {"int8"}}
        return self.model_dump(mode="json", include=keys, exclude=fixed)

    def tuned(self, profile: Profile) -> Profile:
        drafters, targets = self.speculation.drafters, self.drafting.targets
        latency = self.latency_target
        return replace(
            profile,
            borrowing=self.speculation.borrowing(),
            drafters=None if drafters is None else frozenset(drafters),
            targets=None if targets is None else frozenset(targets),
            max_own_requests=self.drafting.max_own_requests,
            max_targets=self.drafting.max_targets,
            latency_target=latency and LatencyTarget(**latency.model_dump()),
        )


class ModelConfig(Tuning):
    place = "a model"

    name: Name
    source: str = Field(min_length=1)
    revision: str | None = None
    device: Annotated[Literal["auto", "cpu", "cuda", "emulated"], Word] = "auto"
    emulate: EmulateConfig | None = None
    dtype: Annotated[Literal["auto", "bfloat16", "float16", "float32"], Word] = "auto"
    quantization: Annotated[Quantization, Word] = EXACT
    tensor_parallel: Whole = Field(1, ge=1, le=64)
    num_gpus: Number | None = Field(None, ge=0.01)
    accelerator_type: str | None = Field(None, min_length=1)
    allow_slow_kernels: bool = False
    replicas: Replicas = 1
    threads: Whole | None = Field(None, ge=1, le=1024)
    num_cpus: Number = Field(0, ge=0)
    resources: dict[str, Annotated[Number, Field(gt=0)]] = {}
    max_model_len: Whole | None = Field(None, ge=2)
    kv_cache_gib: Number | None = Field(None, gt=0, le=1e6)
    max_running_requests: Whole | None = Field(None, ge=1, le=MAX_REQUESTS)
    max_queued_requests: Whole = Field(64, ge=0, le=4096)
    max_batch_tokens: Whole | None = Field(None, ge=2, le=16384)
    max_loaded_adapters: Whole | None = Field(None, ge=1, le=256)
    max_adapter_rank: Whole = Field(32, ge=1, le=512)
    chat_template: str | None = Field(None, min_length=1)
    tool_call_parser: Annotated[ToolFormatName | None, Word] = None
    remembered_tokens: Whole = Field(250_000, ge=0, le=2_000_000)

    @property
    def names(self) -> list[str]:
        return [self.name, *self.aliases, *(each.name for each in self.adapters or ())]

    @property
    def lora_slots(self) -> int:
        return self.max_loaded_adapters or _USUAL_LOADED_ADAPTERS * (self.adapters is not None)

    @property
    def most_replicas(self) -> int:
        return self.replicas if isinstance(self.replicas, int) else self.replicas.max

    @property
    def replica_ranks(self) -> int:
        """The processes of one replica. Emulated ranks are only a part of a pass's cost."""
        return 1 if self.emulate else self.tensor_parallel

    @property
    def ranks(self) -> int:
        """Over all the replicas that it may have."""
        return self.most_replicas * self.replica_ranks

    @property
    def wants_gpu(self) -> bool:
        return self.device == "cuda" or bool(self.num_gpus or self.accelerator_type)

    def has_gpu(self, cluster_gpus: int) -> bool:
        may = self.device == "auto" and not self.quantization.needs_cpu
        return self.wants_gpu or (may and cluster_gpus > 0)

    def batch_limits(self, on_gpu: bool) -> tuple[int, int]:
        return batch_limits(on_gpu, self.max_running_requests, self.max_batch_tokens)

    @field_validator("chat_template")
    @classmethod
    def _is_a_path(cls, path: str) -> str:
        if "{{" in path or "{%" in path:
            raise ValueError("put the template in a file, and give its path")
        return path

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.device == "cpu" and self.wants_gpu:
            raise ValueError("num_gpus and accelerator_type are for a GPU, and device is cpu")
        if self.quantization.needs_cpu and (self.wants_gpu or self.emulate):
            raise ValueError(
                f"quantization {self.quantization} runs only on a CPU; use int8, "
                "or leave out device, num_gpus and accelerator_type"
            )
        if (self.num_gpus or 1) > 1:
            raise ValueError(
                "num_gpus is each rank's share of one GPU; for more, use tensor_parallel"
            )
        if self.tensor_parallel > 1 and (self.num_gpus or 1) < 1:
            raise ValueError("with tensor_parallel each rank needs a whole GPU; leave out num_gpus")
        return self

    @model_validator(mode="after")
    def _emulates_consistently(self) -> Self:
        if self.emulate is None:
            if self.device == "emulated":
                raise ValueError("device is emulated; add its costs, as `emulate: {gpu: H200}`")
            return self
        if self.device != "emulated":
            raise ValueError(f"device is {self.device}; `emulate` needs `device: emulated`")
        if self.kv_cache_gib:
            raise ValueError("kv_cache_gib is for real memory; use emulate.kv_tokens")
        unused = ["num_gpus", "accelerator_type", "allow_slow_kernels", "dtype", "threads"]
        unused += ["remembered_tokens", "adapters", "max_loaded_adapters", "max_adapter_rank"]
        if self.emulate.pass_ms is not None:
            unused += ["tensor_parallel", "quantization"]
        given = [k for k in unused if getattr(self, k) != ModelConfig.model_fields[k].default]
        if given := given + ["drafting.int8"] * bool(self.drafting.int8):
            raise ValueError(f"{given[0]} has no effect on these emulated costs; leave it out")
        return self


class GatewayConfig(Section):
    """A fleet but for its models."""

    place = "args"

    version: Version = 1
    gateways: Gateways = 1
    keys_file: str | None = None
    api_keys_env: str | None = None
    admin_keys_env: str | None = None
    open_without_keys: bool = False
    cors_origins: list[Annotated[str, AfterValidator(lambda origin: origin.rstrip("/"))]] = []
    channel_ports: tuple[Port, Port] = CHANNEL_PORTS
    pairing_actors: bool = True
    placement: Annotated[str, _built_in_or_function("default")] = "default"
    gpu_prices: dict[str, Annotated[Number, Field(gt=0, le=1e6)]] = {}
    resume_timeout_s: Number = Field(120, ge=0, le=3600)

    @property
    def requires_keys(self) -> bool:
        return bool(self.keys_file or self.api_keys_env)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        # The value is not quoted, as it may be the keys themselves.
        if self.keys_file is not None and not (
            self.keys_file.startswith("/") and self.keys_file.isprintable()
        ):
            raise ValueError("keys_file must be an absolute path, which each gateway can read")
        if self.requires_keys and self.open_without_keys:
            asking = "keys_file" if self.keys_file else "api_keys_env"
            raise ValueError(f"{asking} asks for keys and open_without_keys for none; keep one")
        if "*" in self.cors_origins and not (self.requires_keys or self.open_without_keys):
            raise ValueError(
                "cors_origins has '*', so with no keys any web page could use the fleet; "
                "list the origins, or set keys_file, api_keys_env or `open_without_keys: true`"
            )
        for key in ("api_keys_env", "admin_keys_env"):
            # The value is not quoted, as it is probably the key itself.
            if (variable := getattr(self, key)) is not None and not variable.isidentifier():
                raise ValueError(f"{key} must be the name of a variable that holds the keys")
        if self.channel_ports[0] > self.channel_ports[1]:
            raise ValueError("channel_ports is [first, last]; put the lower one first")
        return self


class FleetConfig(GatewayConfig):
    models: list[ModelConfig] = Field(min_length=1, max_length=1000)
    join: str | None = None

    @property
    def own_policies(self) -> set[str]:
        """The user's functions that it names."""
        ranges = (model.replicas for model in self.models if not isinstance(model.replicas, int))
        return {name for name in (self.placement, *(each.policy for each in ranges)) if ":" in name}

    @model_validator(mode="after")
    def _has_consistent_models(self) -> Self:
        counts = Counter(name for model in self.models for name in model.names)
        [(name, count)] = counts.most_common(1)
        if count > 1:
            raise ValueError(
                f"{count} models have the name {name!r}; give each its own, "
                "and each alias and adapter too"
            )
        access = self.requires_keys, self.admin_keys_env, self.open_without_keys, self.cors_origins
        steers = self.gpu_prices or self.placement != "default"
        if self.join and (any(access) or self.gateways != 1 or steers):
            raise ValueError(
                "keys, open_without_keys, cors_origins, gateways, placement and gpu_prices belong "
                "to the application that is joined"
            )
        return self


class LoneModelConfig(Section):
    """The `args` of an application that is one of a fleet's own models."""

    version: Version = 1
    fleet: str
    model: ModelConfig
    gpu_share: Number = Field(1, ge=0.01, le=1)  # if it gets a GPU, and has no num_gpus
    channel_ports: tuple[Port, Port] = CHANNEL_PORTS
