"""Downloads a model's files from the Hugging Face hub, and words its failures."""

import errno
import os
import sys
from contextlib import nullcontext, suppress
from pathlib import Path

from huggingface_hub import constants, errors, get_cached_repo_tree, snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars

from spectre_ray.models.fields import ModelError, first_line

_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_LFS_POINTER = b"version https://git-lfs"


def download(source: str, revision: str | None, patterns: list[str], progress: bool) -> Path:
    """Returns a folder in the cache, whose name is the commit."""
    try:
        with nullcontext() if progress and sys.stderr.isatty() else disable_progress_bars():
            return Path(snapshot_download(source, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the hub client lets its transport's errors through
        raise ModelError(_download_fault(source, revision, error)) from error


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
