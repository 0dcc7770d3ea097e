"""Shows the advice on a terminal, and progress on the way to it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from spectre_ray.engine.plan import Shape
from spectre_ray.tools.advise.result import Advice, DrafterAdvice, Finding
from spectre_ray.tools.advise.selection import is_same_model, listed
from spectre_ray.tools.bench.render import say, show
from spectre_ray.tools.bench.tables import Table
from spectre_ray.tools.bench.text import printable
from spectre_ray.tools.sim.profile import Profile

_SKIPPED_SHOWN = 10
_FEW_TOKENS = 2000
_PROFILE_TOKENS = (1, 4, 6, 8, 12, 24, 96)
_HEADER = [
    "Tag",
    "Answers",
    "Accepted",
    "Length",
    "Decode",
    "End to end",
    "Adds",
    "Ends at",
    "Verdict",
]


@contextmanager
def progress(console: Console) -> Iterator[Callable[[str], Callable[[float], None]]]:
    """Bars on a terminal, and a line for each stage anywhere else."""
    text = TextColumn("{task.description}", markup=False)
    columns = text, BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    bars = Progress(*columns, console=console, transient=True, refresh_per_second=2)

    def stage(name: str) -> Callable[[float], None]:
        if not console.is_terminal:
            say(console, name)
        return partial(bars.advance, bars.add_task(printable(name), total=1))

    if console.is_terminal:
        bars.start()
    try:
        yield stage
    finally:
        bars.live.stop()


def show_advice(console: Console, advice: Advice) -> None:
    used = advice.answers
    say(
        console,
        f"{advice.target}: {used} of {advice.logged_answers} logged answers, with on average "
        f"{advice.prompt_tokens / used:.0f} tokens of prompt and {advice.answer_tokens / used:.0f} "
        "of answer.",
    )
    if advice.logged_as:
        say(console, f"In the logs it is {', '.join(advice.logged_as)}.")
    for drafter in advice.drafters:
        if drafter.overall:
            show(console, _table(drafter, drafter.overall, advice.concurrency))
    if advice.assumptions:
        for line in ["", *_notes(advice)]:
            say(console, line, "dim")
    console.print()
    for line in _warnings(advice):  # beside the verdicts, which may be all that is read
        say(console, line, "yellow")
    for drafter in advice.drafters:
        say(console, f"{drafter.drafter}: {drafter.verdict.upper()}: {drafter.reason}.", "bold")


def show_profile(console: Console, profile: Profile) -> None:
    rows = [
        [label, *(f"{1e3 * passes.seconds(Shape(tokens)):.1f}" for tokens in _PROFILE_TOKENS)]
        for name, costs in profile.models.items()
        for label, passes in ((name, costs.exact), (f"{name}, int8 copy", costs.int8))
        if passes
    ]
    show(console, Table("A pass in ms, by its tokens", ["Model", *map(str, _PROFILE_TOKENS)], rows))


def _warnings(advice: Advice) -> Iterator[str]:
    if skipped := advice.skipped:
        yield f"Skipped {len(skipped)} record(s):"
        yield from (f"  {each}" for each in skipped[:_SKIPPED_SHOWN])
        if len(skipped) > _SKIPPED_SHOWN:
            yield f"  and {len(skipped) - _SKIPPED_SHOWN} more, which --json lists"
    if advice.other_models:
        yield f"Left out, as not its answers: {listed(advice.other_models)}."
    if others := [name for name in advice.logged_as if not is_same_model(name, advice.target)]:
        yield (
            f"The answers are logged as {', '.join(others)}; "
            f"this advice holds only if that is {advice.target}."
        )
    if advice.answer_tokens < _FEW_TOKENS:
        yield f"{advice.answer_tokens} tokens of answers are few; give {_FEW_TOKENS} or more."
    overall = next((each.overall for each in advice.drafters if each.overall), None)
    if overall and (most := overall.max_concurrency) < advice.concurrency:
        yield (
            f"--concurrency is {advice.concurrency}, but a replica runs about {most} of these "
            f"requests at once, so the rest queue; use {most} or less."
        )
    if advice.tags_left_out:
        yield f"The {advice.tags_left_out} rarest tag(s) have no row of their own."


def _table(drafter: DrafterAdvice, overall: Finding, concurrency: int) -> Table:
    copying = overall.copying_gain
    sweep = ", ".join(f"{g:.2f}x at {n}" for n, g in overall.drafter_gain_by_concurrency.items())
    return Table(
        f"{drafter.drafter}, {concurrency} request(s) at a time (simulated)",
        _HEADER,
        [_row(finding) for finding in (overall, *drafter.tags)],
        [
            f"With no drafter, copying gives {copying.decode:.2f}x decode and "
            f"{copying.end_to_end:.2f}x end to end.",
            f"What the drafter adds to that, by concurrency: {sweep}.",
        ],
    )


def _row(finding: Finding) -> list[str]:
    length, end = finding.accepted_length, finding.gain_ends_at
    reached = (n for n in finding.drafter_gain_by_concurrency if n <= finding.max_concurrency)
    return [
        "(all)" if finding.tag is None else finding.tag,
        str(finding.answers),
        f"{finding.acceptance:.0%}",
        f"{length:.2f}" if length else "-",
        f"{finding.gain.decode:.2f}x",
        f"{finding.gain.end_to_end:.2f}x",
        f"{finding.drafter_gain:.2f}x",
        str(end or f"over {max(reached)}"),
        finding.verdict,
    ]


def _notes(advice: Advice) -> Iterator[str]:
    yield "Accepted: logged tokens that the drafter guessed. Length: tokens for each drafted round."
    yield "Decode and End to end are over plain decoding, and include copying."
    yield "Adds: the drafter's own part, end to end, which decides the verdict."
    yield "Ends at: the concurrency at which it adds under 5%."
    yield (
        "Sampled logs understate acceptance, as a live drafter shares the target's noise; "
        f"{advice.sampled_answers} of these name a temperature above 0."
    )
    yield "Assumed:"
    yield from (f"  {line}" for line in advice.assumptions)
