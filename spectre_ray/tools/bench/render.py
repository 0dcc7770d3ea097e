"""Shows lines and tables on a terminal, where neither markup nor control characters may act."""

from rich import box, table
from rich.console import Console
from rich.text import Text

from spectre_ray.tools.bench.tables import Table
from spectre_ray.tools.bench.text import printable

UNWRAPPED = 240


def open_stdout() -> Console:
    """A file or a pipe has no edge at which to fold a table."""
    console = Console()
    return console if console.is_terminal else Console(width=UNWRAPPED)


def say(console: Console, line: str, style: str | None = None) -> None:
    console.print(_text(console, line), style=style, soft_wrap=True)


def show(console: Console, content: Table) -> None:
    grid = table.Table(box=box.SIMPLE_HEAD, show_edge=False)
    for index, name in enumerate(content.header):
        grid.add_column(_text(console, name), justify="right" if index else "left", overflow="fold")
    for row in content.rows:
        grid.add_row(*(_text(console, entry) for entry in row))
    console.print()
    say(console, content.title, "bold")
    console.print(grid)
    for line in content.remarks:
        say(console, line)
    for line in content.warnings:
        say(console, line, "yellow")


def _text(console: Console, line: str) -> Text:
    encoding = console.encoding
    return Text(printable(line).encode(encoding, "backslashreplace").decode(encoding))
