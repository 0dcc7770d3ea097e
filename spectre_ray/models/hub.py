"""Downloads a model's files from the Hugging Face hub, and words its failures."""

import errno
import logging
import math
import os
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, get_cached_repo_tree, snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars

from spectre_ray.models.fields import ModelError, first_line

logger = logging.getLogger(__name__)

_PATIENCE_S, _UNCACHED_PATIENCE_S = 3.0, 60.0  # for the hub's first answer
_SILENCE_S = 60.0  # a hub that has stalled is not waited for again, for each of a fleet's models
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_LFS_POINTER = b"version https://git-lfs"

_stalled_at: dict[str, float] = {}  # by endpoint


def local_folder(source: str, revision: str | None) -> Path | None:
    """None if it may be a name on the hub."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        if revision is not None:
            raise ModelError(f"{source!r} is a folder, which has no revision {revision!r}")
        return folder.resolve()
    if folder.is_file():
        raise ModelError(f"{source!r} is a file; give a folder with safetensors weights")
    if source.startswith((".", "/", "~")) or source.count("/") > 1:
        raise ModelError(f"there is no folder {source!r}")
    return None


def download(source: str, revision: str | None, patterns: list[str], progress: bool) -> Path:
    """Returns a folder in the cache, whose name is the commit."""
    cached = _cached(source, revision, patterns)
    if cached and _will_do(cached, source, revision):
        return cached
    try:
        if not cached and not _ask_commit(source, revision, _UNCACHED_PATIENCE_S).done():
            raise errors.LocalEntryNotFoundError(f"no answer in {_UNCACHED_PATIENCE_S:g} s")
        with nullcontext() if progress and sys.stderr.isatty() else disable_progress_bars():
            return Path(snapshot_download(source, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the hub client lets its transport's errors through
        raise ModelError(_download_fault(source, revision, error)) from error


def _cached(source: str, revision: str | None, patterns: list[str]) -> Path | None:
    """Unless a file is known to be missing from it."""
    with suppress(OSError, errors.HFValidationError):
        return Path(
            snapshot_download(
                source, revision=revision, allow_patterns=patterns, local_files_only=True
            )
        )
    return None


def _will_do(cached: Path, source: str, revision: str | None) -> bool:
    """Whether the hub has nothing to add to a folder of the cache, or is not there to say."""
    is_whole = bool(downloadable(source, cached.name))  # since `_cached` then checked the list
    if constants.HF_HUB_OFFLINE or _has_stalled() or (is_whole and revision == cached.name):
        return True
    commit = _ask_commit(source, revision, _PATIENCE_S)
    if not commit.done():
        _stalled_at[constants.ENDPOINT], cause = time.monotonic(), f"none in {_PATIENCE_S:g} s"
    elif (error := commit.exception()) is None:
        return is_whole and commit.result() == cached.name
    elif isinstance(error, errors.RevisionNotFoundError):
        return False
    else:
        cause = first_line(error)
    logger.warning(
        "Taking %s at %s from the cache, for want of an answer from %s (%s)",
        source, cached.name[:8], constants.ENDPOINT, cause,
    )  # fmt: skip
    return True


def _ask_commit(source: str, revision: str | None, patience_s: float) -> Future[str | None]:
    """Done, unless the hub has stalled. It takes a thread, as no timeout covers a name's lookup."""
    commit = Future[str | None]()

    def ask() -> None:
        try:
            info = HfApi().repo_info(source, revision=revision, timeout=2 * _UNCACHED_PATIENCE_S)
            commit.set_result(info.sha)
        except Exception as error:  # the hub client lets its transport's errors through
            commit.set_exception(error)

    asking = threading.Thread(target=ask, name="hub", daemon=True)
    asking.start()
    asking.join(patience_s)
    return commit


def answers(source: str) -> bool:
    """Whether the hub says, within a few seconds, what it has of a model."""
    if constants.HF_HUB_OFFLINE or _has_stalled():
        return False
    commit = _ask_commit(source, None, _PATIENCE_S)
    return commit.done() and not commit.exception()


def snapshots(source: str) -> list[Path]:
    """Those in the cache that may be of the main branch, the newest first."""
    home = Path(constants.HF_HUB_CACHE, f"models--{source.replace('/', '--')}")
    refs = {path: path.read_text() for path in home.glob("refs/**/*") if path.is_file()}
    others = set(refs.values()) - {refs.get(home / "refs" / "main")}
    found = (path for path in home.glob("snapshots/*") if path.name not in others)
    return sorted(found, key=lambda path: -path.stat().st_mtime)


def _has_stalled() -> bool:
    return time.monotonic() < _stalled_at.get(constants.ENDPOINT, -math.inf) + _SILENCE_S


def downloadable(source: str, commit: str) -> frozenset[str]:
    """The files of a commit that `download` has seen. Offline there are none."""
    if constants.HF_HUB_OFFLINE:
        return frozenset()
    try:
        return frozenset(file.path for file in get_cached_repo_tree(source, revision=commit))
    except errors.CachedRepoTreeNotFoundError:  # the hub is away, and the cache is all there is
        return frozenset()


def hub_id(folder: Path) -> str | None:
    """Of a folder that `download` returned."""
    kind, _, name = folder.parent.parent.name.partition("--")
    return (
        name.replace("--", "/") if (kind, folder.parent.name) == ("models", "snapshots") else None
    )


def check_not_placeholder(path: Path) -> None:
    """Refuses what a clone, or a copy out of the cache, leaves in place of a file."""
    with suppress(OSError):  # whoever reads the file reports that
        if path.is_symlink() and not path.exists():
            raise ModelError(
                f"{path} is a link to {path.readlink()}, which does not exist; "
                "copy the model again with `cp -rL`, which follows links"
            )
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise ModelError(f"{path} is a Git LFS pointer; run `git lfs pull` in its folder")


def _download_fault(source: str, revision: str | None, error: Exception) -> str:
    for fault in map(os.strerror, _DISK_FAULTS):
        if fault in str(error):  # the hub's native downloader passes on only the words
            return (
                f"cannot download {source!r} into {constants.HF_HUB_CACHE} ({fault}); "
                "make room there, or set HF_HUB_CACHE to another folder"
            )
    match error:
        case errors.GatedRepoError():
            return (
                f"{source!r} is gated; accept its terms at {constants.ENDPOINT}/{source}, "
                "and set HF_TOKEN to a token of that account"
            )
        case errors.RepositoryNotFoundError():
            return (
                f"{source!r} is neither a folder nor a model on the Hugging Face hub; "
                "check the name, or set HF_TOKEN if it is private"
            )
        case errors.RevisionNotFoundError():
            return f"{source!r} has no revision {revision!r}; use a branch, a tag or a commit"
        case errors.LocalEntryNotFoundError():
            return (
                f"{source!r} is neither a folder nor whole in the cache, and the hub at "
                f"{constants.ENDPOINT} did not give it ({first_line(error.__cause__ or error)}); "
                "check the network and HF_HUB_OFFLINE, or give a folder"
            )
    return (
        f"{source!r} is not a folder, and the Hugging Face hub did not give it: "
        f"{first_line(error).rstrip('.')}. Check the name and HF_TOKEN, or give a folder"
    )
