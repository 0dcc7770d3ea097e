"""Reads files within a limit, and writes them whole, to paths claimed first and over no other."""

import codecs
import io
import json
import os
import secrets
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec

from spectre_ray.tools import ToolError

MAX_INPUT_BYTES, MAX_RESULT_BYTES = 64 << 20, 1 << 30

T = TypeVar("T")
Formats = Mapping[tuple[str | None, int], Callable[[str], T]]  # a decoder, by kind and version


class _Head(msgspec.Struct):
    format_version: int
    kind: str | None = None


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Names the file in whatever is found wrong with it."""
    try:
        yield
    except OSError as error:
        raise ToolError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise ToolError(
            f"{path}: line {line}: not valid {error.encoding.upper()}; save the file as UTF-8"
        ) from error
    except ValueError as error:
        raise ToolError(f"{path}: {error}") from error


def read_text(path: Path, max_bytes: int = MAX_INPUT_BYTES, *, strict: bool = True) -> str:
    """Unless `strict`, bad UTF-8 and a cut last character spoil only their own record."""
    with reading(path), path.open("rb") as file:
        # A pipe or a device does not tell its size.
        if path.stat().st_size > max_bytes or len(raw := file.read(max_bytes + 1)) > max_bytes:
            raise ValueError(f"it is larger than the limit of {max_bytes >> 20} MiB")
        errors = "strict" if strict else "surrogateescape"
        decoder = codecs.getincrementaldecoder(json.detect_encoding(raw))(errors)
        return io.IncrementalNewlineDecoder(decoder, translate=True).decode(raw, final=strict)


def read_saved(path: Path, formats: Formats[T], what: str, max_bytes: int = MAX_RESULT_BYTES) -> T:
    """Opens JSON that a tool wrote. `what` is the file that is wanted, as in "a profile"."""
    text = read_text(path, max_bytes)
    try:
        head = msgspec.json.decode(text, type=_Head)
        if decode := formats.get((head.kind, head.format_version)):
            return decode(text)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise ToolError(f"{path} is not {what}: {error}") from error
    if versions := [version for kind, version in formats if kind == head.kind]:
        raise ToolError(
            f"{path} has format {head.format_version}; "
            f"this reads up to {max(versions)}, so upgrade spectre-ray"
        )
    raise ToolError(f"{path} is not {what}: it holds a {head.kind or 'sweep'} result")


def as_json(content: object) -> bytes:
    """A plain object, such as a set of figures, is written as its attributes."""
    return msgspec.json.encode(content, enc_hook=vars) + b"\n"


class OutputFiles:
    """The files of one command. It claims them before its work, so that it fails early."""

    def __init__(self, force: bool, **inputs: Iterable[Path | None]) -> None:
        """`inputs` are the files that not even `force` replaces, by their role."""
        self._force = force
        self._taken = {path: role for role, paths in inputs.items() for path in paths if path}
        self._written: set[Path] = set()

    def claim(self, option: str, path: Path | None) -> None:
        """Leaves the path as it was."""
        if path is None:
            return
        with _writing(path):
            for other, role in self._taken.items():
                both_exist = path.exists() and other.exists()
                if path.samefile(other) if both_exist else _real(path) == _real(other):
                    raise ToolError(
                        f"{option} would overwrite the {role} {other}; choose another file"
                    )
            if self._is_protected(path):
                raise ToolError(f"{option} would replace {path}; choose another, or add --force")
            if path.exists():
                path.open("ab").close()
            if not _is_stream(path):
                tempfile.TemporaryFile(dir=_real(path).parent).close()
        self._taken[path] = f"{option} file"

    def claim_in(self, option: str, folder: Path | None, names: Iterable[str]) -> None:
        if folder is None:
            return
        with _writing(folder):
            if folder.exists() and not folder.is_dir():
                raise ToolError(f"{option} takes a folder, and {folder} is a file; name a folder")
            folder.mkdir(parents=True, exist_ok=True)
        for name in names:
            self.claim(option, folder / name)

    def unclaimed(self, paths: Iterable[Path]) -> list[str]:
        """The names of those that exist, and are neither read nor written by this command."""
        own = set(map(_real, self._taken))
        return [path.name for path in paths if path.is_file() and _real(path) not in own]

    def write(self, path: Path, content: bytes) -> None:
        with _writing(path):
            if self._is_protected(path):  # another run has finished first
                beside = path.with_stem(f"{path.stem}-{secrets.token_hex(4)}")
                _replace(beside, content)
                raise ToolError(f"{path} appeared during the run, so this run wrote {beside}")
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
    partial = _real(path).with_name(f".spectre-{os.getpid()}")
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
        raise ToolError(f"cannot write {path}: {error.strerror}") from error
