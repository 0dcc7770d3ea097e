"""Shows how far a slow step has come."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import track

from spectre_ray.terminal import announce

_T = TypeVar("_T")


def tracked(step: str, items: Sequence[_T]) -> Iterable[_T]:
    """A line, and on a terminal a bar under it."""
    announce(step)
    console = Console(stderr=True)
    hidden = not console.is_terminal
    return track(items, "", console=console, transient=True, refresh_per_second=2, disable=hidden)
