"""Reads files within a limit, and writes them whole, to paths claimed first and over no other."""

import errno
import os
import secrets
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from spectre_ray.tools.bench.errors import BenchError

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


class Outputs:
    """The files of one command. It claims them before its work, so that it fails early."""

    def __init__(self, inputs: Mapping[Path, str], force: bool) -> None:
        """`inputs` are the files that not even `force` replaces, each with its role."""
        self._taken, self._force = dict(inputs), force
        self._written: set[Path] = set()

    def claim(self, option: str, path: Path | None) -> None:
        """Leaves the path as it was."""
        if path is None:
            return
        with _writing(path):
            for other, role in self._taken.items():
                both_exist = path.exists() and other.exists()
                if path.samefile(other) if both_exist else _real(path) == _real(other):
                    raise BenchError(
                        f"{option} would overwrite {role} {other}; choose another file"
                    )
            if self._is_protected(path):
                raise BenchError(f"{option} would replace {path}; choose another, or add --force")
            if path.exists():
                path.open("ab").close()
            if not _is_stream(path):
                tempfile.TemporaryFile(dir=_real(path).parent).close()
        self._taken[path] = f"the {option} file"

    def claim_in(self, option: str, folder: Path, names: Iterable[str]) -> None:
        with _writing(folder):
            if folder.exists() and not folder.is_dir():
                raise BenchError(f"{option} takes a folder, and {folder} is a file; name a folder")
            folder.mkdir(parents=True, exist_ok=True)
        for name in names:
            self.claim(option, folder / name)

    def write(self, path: Path, content: bytes) -> None:
        with _writing(path):
            if self._is_protected(path):  # another run has finished first
                beside = path.with_stem(f"{path.stem}-{secrets.token_hex(4)}")
                _replace(beside, content)
                raise BenchError(f"{path} appeared during the run, so this run wrote {beside}")
            _replace(path, content)
        self._written.add(path)

    def _is_protected(self, path: Path) -> bool:
        """An empty file, as from mktemp, has nothing to lose."""
        has_content = path.is_file() and path.stat().st_size > 0
        return has_content and not self._force and path not in self._written


def _replace(path: Path, content: bytes) -> None:
    """A run that is cut in the middle of a write keeps the file it had."""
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
