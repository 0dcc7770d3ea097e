"""What a scenario's file and a study's have in common: how they are read, and their shared keys."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Self

import msgspec
from pydantic import BeforeValidator, Field, PlainValidator, ValidationError

from spectre_ray.config.validation import ConfigError, Section, Version, explain, unknown_key
from spectre_ray.config.yaml_file import read_yaml
from spectre_ray.emulation.costs import CostError, Host
from spectre_ray.models.fields import ModelError
from spectre_ray.tools.traffic.record import Slo, TokenPrice
from spectre_ray.tools.traffic.schedule import Poisson, TraceReplay, Traffic

_POISSON_KEYS = set(Poisson.__struct_fields__)
_TRACE_KEYS = set(TraceReplay.__struct_fields__) - {"trace"}


@contextmanager
def errors_under(where: str) -> Iterator[None]:
    """Names the key or the option that a fault lies under."""
    try:
        yield
    except (ConfigError, CostError, ModelError) as error:
        lines = (f"{where}: {line}" for line in str(error).splitlines())
        raise ConfigError("\n".join(lines)) from None


def _struct(kind: Any) -> PlainValidator:
    """For a section that `spectre bench` or a profile defines, in msgspec."""

    def convert(value: Any) -> Any:
        if isinstance(value, dict) and (fault := unknown_key(value, kind.__struct_fields__)):
            raise ValueError(fault)
        try:
            saved = msgspec.json.encode(msgspec.convert(value, kind, strict=False))
            return msgspec.json.decode(saved, type=kind)  # which an infinity does not survive
        except msgspec.ValidationError as error:
            cause, _, key = str(error).replace("`", "").partition(" - at $.")
            cause = cause.replace("Expected float, got null", "use a finite number")
            raise ValueError(f"{key}: {cause}" if key else cause) from None

    return PlainValidator(convert)


def _tagged_source(traffic: Any) -> Any:
    """The source says by its keys which kind it is, and a trace's path comes from the command."""
    if not (isinstance(traffic, dict) and isinstance(source := traffic.get("source"), dict)):
        return traffic
    if "trace" in source:
        raise ValueError("source.trace is not a key; give the trace with --trace")
    if fault := unknown_key(source, sorted(_POISSON_KEYS | _TRACE_KEYS)):
        raise ValueError(f"source: {fault}")
    if "rates" in source and (key := min(source.keys() - _POISSON_KEYS, default=None)):
        raise ValueError(
            f"source has `rates`, for Poisson traffic, and `{key}`, for a trace; "
            f"drop `{key}`, or keep only a trace's keys and give --trace"
        )
    kind = {"type": "poisson"} if source.keys() - _TRACE_KEYS else {"type": "replay", "trace": ""}
    return traffic | {"source": kind | source}


class WorkloadKeys(Section):
    traffic: Annotated[Traffic, _struct(Traffic), BeforeValidator(_tagged_source)]
    latency_target: Annotated[Slo, _struct(Slo)] = Slo()
    prices: dict[str, Annotated[TokenPrice, _struct(TokenPrice)]] = Field({})


class Document(Section):
    version: Version = 1
    host: Annotated[Host, _struct(Host)] = Host()

    @classmethod
    def read(cls, path: Path) -> Self:
        if not isinstance(document := read_yaml(path), dict):
            required = (key for key, field in cls.model_fields.items() if field.is_required())
            raise ConfigError(f"the file must be a mapping, with {' and '.join(required)}")
        try:
            return cls.model_validate(document)
        except ValidationError as error:
            raise ConfigError(explain(error, "the file")) from None
