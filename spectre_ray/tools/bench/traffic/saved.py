"""Encodes a run of traffic as JSON, and opens a saved one."""

from pathlib import Path

import msgspec

from spectre_ray.tools.bench import files
from spectre_ray.tools.bench.errors import BenchError
from spectre_ray.tools.bench.traffic.economics import economics_of
from spectre_ray.tools.bench.traffic.figures import figures_of, interval_width_s, over_time
from spectre_ray.tools.bench.traffic.result import FORMAT_VERSION, KIND, Run


class _Head(msgspec.Struct):
    format_version: int
    kind: str = "sweep"


def encode(run: Run) -> bytes:
    """The figures are there for other programs; `load` ignores them."""
    content = msgspec.structs.asdict(run) | {
        "figures": figures_of(run),
        "economics": economics_of(run),
        "over_time": over_time(run, interval_width_s([run])),
    }
    return msgspec.json.encode(content) + b"\n"


def load(path: Path) -> Run:
    try:
        raw = files.read(path, files.MAX_RESULT_BYTES)
        head = msgspec.json.decode(raw, type=_Head)
        if (head.kind, head.format_version) == (KIND, FORMAT_VERSION):
            return msgspec.json.decode(raw, type=Run)
    except OSError as error:
        raise BenchError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise BenchError(f"{path} is not a file that --json wrote: {error}") from error
    if head.kind != KIND:
        raise BenchError(f"{path} holds a {head.kind}; only runs of traffic can be compared")
    raise BenchError(
        f"{path} has format {head.format_version}; this reads {FORMAT_VERSION}, "
        "so upgrade spectre-ray"
    )


def is_traffic(path: Path) -> bool:
    """False for a pipe, which a look would empty."""
    try:
        raw = files.read(path, files.MAX_RESULT_BYTES) if path.is_file() else b""
        return msgspec.json.decode(raw, type=_Head).kind == KIND
    except (OSError, ValueError, RecursionError, msgspec.DecodeError):
        return False
