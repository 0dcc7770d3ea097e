"""Prints to a terminal, where neither markup nor control characters in a name may act."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import typer
from rich.console import Console
from rich.text import Text

_UNWRAPPED = 240


def printable(text: str) -> str:
    """Spells control characters and broken Unicode as escapes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def open_stdout() -> Console:
    """A file or a pipe has no edge at which to fold a table."""
    console = Console()
    return console if console.is_terminal else Console(width=_UNWRAPPED)


def plain_text(console: Console, line: str) -> Text:
    encoding = console.encoding
    return Text(printable(line).encode(encoding, "backslashreplace").decode(encoding))


def say(console: Console, line: str, style: str | None = None) -> None:
    console.print(plain_text(console, line), style=style, soft_wrap=True)


def announce(step: str) -> None:
    """A line of progress. An animation would take processor time from a local server."""
    say(Console(stderr=True), step, "dim")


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
