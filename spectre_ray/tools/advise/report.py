"""Shows the advice on a terminal."""

from collections.abc import Callable, Iterator

from spectre_ray.tools.advise.result import AdviceReport, DrafterAdvice, Finding
from spectre_ray.tools.advise.selection import counted, is_same_model
from spectre_ray.tools.report import ReportWriter, Table, fixed, tabulate

_SKIPPED_SHOWN = 10
_FEW_TOKENS = 2000
_COLUMNS: dict[str, Callable[[Finding], str]] = {
    "Tag": lambda f: "(all)" if f.tag is None else f.tag,
    "Answers": lambda f: str(f.answers),
    "Accepted": lambda f: f"{f.acceptance:.0%}",
    "Length": lambda f: fixed(f.accepted_length),
    "Decode": lambda f: f"{f.gain.decode:.2f}x",
    "End to end": lambda f: f"{f.gain.end_to_end:.2f}x",
    "Adds": lambda f: f"{f.drafter_gain:.2f}x",
    "Ends at": lambda f: _ends_at(f),
    "Verdict": lambda f: f.verdict,
}


def show_advice(advice: AdviceReport) -> None:
    report, used = ReportWriter(), advice.answers
    opening = (
        f"{advice.target}: {used} of {advice.logged_answers} logged answers, with on average "
        f"{advice.prompt_tokens / used:.0f} tokens of prompt and {advice.answer_tokens / used:.0f} "
        "of answer."
    )
    report.say([opening])
    if advice.logged_as:
        report.say([f"In the logs it is {', '.join(advice.logged_as)}."])
    report.show(*(_table(d, d.overall, advice.concurrency) for d in advice.drafters if d.overall))
    if advice.assumptions:
        report.say(["", *_notes(advice)], "dim")
    # Beside the verdicts, which may be all that is read.
    report.say(["", *_warnings(advice)], "yellow")
    report.say((f"{d.drafter}: {d.verdict.upper()}: {d.reason}." for d in advice.drafters), "bold")


def _warnings(advice: AdviceReport) -> Iterator[str]:
    if skipped := advice.skipped:
        yield f"Skipped {len(skipped)} record(s):"
        yield from (f"  {each}" for each in skipped[:_SKIPPED_SHOWN])
        if len(skipped) > _SKIPPED_SHOWN:
            yield f"  and {len(skipped) - _SKIPPED_SHOWN} more, which --json lists"
    if advice.other_models:
        yield f"Left out, as not its answers: {counted(advice.other_models)}."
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
        tabulate([overall, *drafter.tags], _COLUMNS),
        [
            f"With no drafter, copying gives {copying.decode:.2f}x decode and "
            f"{copying.end_to_end:.2f}x end to end.",
            f"What the drafter adds to that, by concurrency: {sweep}.",
        ],
    )


def _ends_at(finding: Finding) -> str:
    reached = (n for n in finding.drafter_gain_by_concurrency if n <= finding.max_concurrency)
    return str(finding.gain_ends_at or f"over {max(reached)}")


def _notes(advice: AdviceReport) -> Iterator[str]:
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
