"""Reads files within a limit, and writes them whole or not at all, to paths checked first."""

import errno
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from spectre_ray.bench.errors import BenchError

MAX_RESULT_BYTES = 1 << 30
_PART_BYTES = 1 << 20


def read(path: Path, max_bytes: int) -> bytearray:
    """In parts, since a pipe or a device does not tell its size."""
    content = bytearray()
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        while size <= max_bytes and (part := file.read(_PART_BYTES)):
            content += part
            size = len(content)
    if size > max_bytes:
        raise OSError(errno.EFBIG, f"it is larger than the limit of {max_bytes >> 20} MiB")
    return content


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
