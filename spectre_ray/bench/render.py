"""Shows a report on a terminal."""

from collections.abc import Callable

from rich import box
from rich.console import Console
from rich.table import Table

from spectre_ray.bench.equation import Equation
from spectre_ray.bench.report import Comparison, Mismatch, Report
from spectre_ray.bench.run import SPECULATIVE
from spectre_ray.bench.stats import Summary

MISMATCHES_SHOWN = 3

_FIGURES: dict[str, Callable[[Summary], str]] = {
    "Decode tokens/s": lambda s: _number(s.decode_tokens_per_s),
    "End-to-end tokens/s": lambda s: _number(s.end_to_end_tokens_per_s),
    "Prefill tokens/s": lambda s: _number(s.prefill_tokens_per_s),
    "First token p50, ms": lambda s: _ms(s.ttft_s.p50 if s.ttft_s else None),
    "Inter-token p50, ms": lambda s: _ms(s.inter_token_s.p50 if s.inter_token_s else None),
    "Inter-token p90, ms": lambda s: _ms(s.inter_token_s.p90 if s.inter_token_s else None),
    "Inter-token p99, ms": lambda s: _ms(s.inter_token_s.p99 if s.inter_token_s else None),
    "Longest gap, ms": lambda s: _ms(s.longest_gap_s),
    "Tokens generated": lambda s: str(s.completion_tokens),
    "Accepted length": lambda s: _number(s.accepted_length),
}

_COMPARISONS: dict[str, Callable[[Comparison], str]] = {
    "Decode speed-up": lambda c: _number(c.decode_speed_up, "x"),
    "  95% interval": lambda c: " to ".join(map(_number, c.decode_speed_up_95 or [None])),
    "End-to-end speed-up": lambda c: _number(c.end_to_end_speed_up, "x"),
    "Texts against plain": lambda c: f"{len(c.mismatches)} differ" if c.mismatches else "identical",
}


def say(console: Console, line: str, style: str | None = None) -> None:
    """Print one line in which neither markup nor control characters have any effect."""
    text = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in line)
    text = text.encode(console.encoding, "backslashreplace").decode(console.encoding)
    console.print(text, style=style, markup=False, emoji=False, highlight=False, soft_wrap=True)


def describe(arm: str, mismatch: Mismatch) -> str:
    return (
        f"prompt '{mismatch.prompt}' differs at character {mismatch.character}: "
        f"plain {mismatch.expected!r}, {arm} {mismatch.got!r}"
    )


def show(console: Console, report: Report) -> None:
    settings, speculative = report.settings, report.arms[SPECULATIVE]
    say(console, f"{settings.model} at {settings.url}", "bold")
    if settings.peer_url:
        say(console, f"Peer: {settings.peer_model} at {settings.peer_url}")
    say(
        console,
        f"Requests per arm {speculative.requests}, concurrency {settings.concurrency}, "
        f"max tokens {settings.max_tokens}, temperature {settings.temperature:g}",
    )
    console.print(_table(report))
    if report.equation:
        for line in _equation_lines(report.equation, speculative.decode_tokens_per_s):
            say(console, line)
    for arm, comparison in report.versus_plain.items():
        for mismatch in comparison.mismatches[:MISMATCHES_SHOWN]:
            say(console, describe(arm, mismatch), "red" if comparison.must_match else None)
    for note in report.notes:
        say(console, note, "yellow")


def _table(report: Report) -> Table:
    table = Table("", box=box.SIMPLE_HEAD)
    for arm in report.arms:
        table.add_column(arm, justify="right", overflow="fold")
    for label, figure in _FIGURES.items():
        table.add_row(label, *map(figure, report.arms.values()))
    table.add_section()
    for label, compared in _COMPARISONS.items():
        table.add_row(label, "", *map(compared, report.versus_plain.values()))
    return table


def _equation_lines(equation: Equation, measured: float | None) -> list[str]:
    costs = equation.costs
    lines = [
        f"Rounds: T_T {_ms(costs.target_pass_s)} ms, T_D {_ms(costs.draft_step_s)} ms, "
        f"L {costs.accepted_length:.2f}, r {costs.rollback_ratio:.2f}"
    ]
    if equation.predicted_tokens_per_s is not None:
        lines.append(
            f"The {equation.policy} equation at gamma {equation.gamma} predicts "
            f"{_number(equation.predicted_tokens_per_s)} tokens/s; measured {_number(measured)}, "
            f"ratio {_number(equation.measured_over_predicted)}"
        )
    return lines


def _number(value: float | None, unit: str = "") -> str:
    return "-" if value is None else f"{value:.2f}{unit}"


def _ms(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1000:.1f}"
