"""How a command fails: its cause in plain lines, and no traceback."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import typer
from rich.console import Console

from spectre_ray.tools.bench.render import say


@contextmanager
def failing_plainly(*errors: type[Exception], about: Path | None = None) -> Iterator[None]:
    """`errors` are those whose messages are written for users. `about` is the file at fault."""
    try:
        yield
    except errors as error:
        where = f"{about}: " if about else ""
        for line in str(error).split("\n"):
            say(Console(stderr=True), f"error: {where}{line}", "red")
        raise typer.Exit(1) from None
