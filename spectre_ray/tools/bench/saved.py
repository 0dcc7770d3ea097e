"""Encodes a result as JSON, and opens a saved one of any format."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from spectre_ray.tools.bench import files, format_1
from spectre_ray.tools.bench.errors import BenchError
from spectre_ray.tools.bench.report import Figures
from spectre_ray.tools.bench.result import FORMAT_VERSION, Result


class _Version(msgspec.Struct):
    format_version: int


def encode(result: Result, figures: Sequence[Figures]) -> bytes:
    """The figures are there for other programs; `load` ignores them."""
    content = msgspec.structs.asdict(result) | {"figures": figures}
    return msgspec.json.encode(content) + b"\n"


def load(path: Path) -> Result:
    try:
        raw = bytes(files.read(path, files.MAX_RESULT_BYTES))
        version = msgspec.json.decode(raw, type=_Version).format_version
        if version == 1:
            return format_1.read(raw)
        if version == FORMAT_VERSION:
            return msgspec.json.decode(raw, type=Result)
    except OSError as error:
        raise BenchError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise BenchError(f"{path} is not a file that --json wrote: {error}") from error
    raise BenchError(
        f"{path} has format {version}; this reads 1 to {FORMAT_VERSION}, so upgrade spectre-ray"
    )
