"""Prints a trial's report as it goes."""

import textwrap


def paragraph(text: str) -> None:
    print(f"\n{textwrap.fill(text, 100, break_on_hyphens=False)}")


def section(title: str, text: str, *columns: str) -> None:
    """Up to the head of its table."""
    print(f"\n## {title}")
    paragraph(text)
    print()
    row(*columns)
    print("|---" * len(columns) + "|")


def code(language: str, *lines: str) -> None:
    print("", f"```{language}", *lines, "```", sep="\n")


def row(*cells: object) -> None:
    print("| " + " | ".join(str(cell).replace("|", r"\|") for cell in cells) + " |")
