"""Checks the command's output paths before a run, and writes files whole or not at all."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from spectre_ray.bench.errors import BenchError


def check_outputs(
    json: Path | None, markdown: Path | None, plots: Path | None, inputs: Mapping[Path, str]
) -> None:
    if plots:
        make_folder(plots)
    taken = dict(inputs)
    for option, path in (("--json", json), ("--markdown", markdown)):
        if path:
            check_writable(option, path, taken)
            taken[path] = f"the {option} file"


def check_writable(option: str, path: Path, others: Mapping[Path, str]) -> None:
    """Fail before the run rather than after it, leaving the path as it was."""
    with _writing(path):
        for other, role in others.items():
            both_exist = path.exists() and other.exists()
            if path.samefile(other) if both_exist else _real(path) == _real(other):
                raise BenchError(f"{option} would overwrite {role} {other}; choose another file")
        if path.exists():
            path.open("ab").close()
        if not _is_stream(path):
            tempfile.TemporaryFile(dir=_real(path).parent).close()


def make_folder(path: Path) -> None:
    with _writing(path):
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()


def write(path: Path, content: bytes) -> None:
    """A run that is cut in the middle of a write keeps the file it had."""
    with _writing(path):
        if _is_stream(path):
            path.write_bytes(content)
            return
        partial = _real(path).with_name(f".spectre-bench-{os.getpid()}")
        try:
            partial.write_bytes(content)
            if path.exists():
                partial.chmod(path.stat().st_mode)
            partial.replace(_real(path))
        finally:
            partial.unlink(missing_ok=True)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _is_stream(path: Path) -> bool:
    return path.exists() and not path.is_file()


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BenchError(f"cannot write {path}: {error.strerror}") from error
