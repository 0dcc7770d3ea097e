"""Builds the report of a run: summaries, comparisons, caveats and the verdict on the texts."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from spectre_ray.bench import stats
from spectre_ray.bench.equation import Equation, costs_of, solve, totals_between
from spectre_ray.bench.machine import Machine
from spectre_ray.bench.run import PEER, PLAIN, SPECULATIVE, Row, Run, Settings

EXCERPT_CHARS = 24


class Mismatch(Struct, frozen=True):
    prompt: str
    repeat: int
    character: int
    expected: str
    got: str


class Comparison(Struct, frozen=True, kw_only=True):
    """An arm against plain decoding."""

    decode_speed_up: float | None
    decode_speed_up_95: tuple[float, float] | None
    end_to_end_speed_up: float | None
    must_match: bool
    mismatches: list[Mismatch]


class Report(Struct, frozen=True, kw_only=True):
    format_version: int = 1
    settings: Settings
    client: Machine
    arms: dict[str, stats.Summary]
    versus_plain: dict[str, Comparison]
    equation: Equation | None
    notes: list[str]
    requests: list[Row]


def build_report(run: Run, client: Machine) -> Report:
    rows = {arm: [row for row in run.rows if row.arm == arm] for arm in run.wall_s}
    arms = {arm: stats.summarise(rows[arm], run.wall_s[arm]) for arm in rows}
    versus_plain = {
        arm: Comparison(
            decode_speed_up=stats.ratio(
                arms[arm].decode_tokens_per_s, arms[PLAIN].decode_tokens_per_s
            ),
            decode_speed_up_95=stats.speed_up_interval(
                _work_by_prompt(rows[PLAIN]), _work_by_prompt(rows[arm]), run.settings.seed
            ),
            end_to_end_speed_up=stats.ratio(
                arms[arm].end_to_end_tokens_per_s, arms[PLAIN].end_to_end_tokens_per_s
            ),
            must_match=arm != PEER and not _samples_by_rejection(run),
            mismatches=list(_mismatches(rows[PLAIN], rows[arm])),
        )
        for arm in arms
        if arm != PLAIN
    }
    equation, equation_notes = _equation(run, arms[SPECULATIVE].decode_tokens_per_s)
    return Report(
        settings=run.settings,
        client=client,
        arms=arms,
        versus_plain=versus_plain,
        equation=equation,
        notes=[*_caveats(run, arms), *equation_notes],
        requests=run.rows,
    )


def _work_by_prompt(rows: Sequence[Row]) -> list[tuple[int, float]]:
    """Repeats of a prompt are not independent evidence, so they are resampled as one."""
    groups = defaultdict(list)
    for row in rows:
        groups[row.prompt].append(row)
    return [stats.decode_work(group) for group in groups.values()]


def _mismatches(plain: Sequence[Row], other: Sequence[Row]) -> Iterator[Mismatch]:
    for a, b in zip(plain, other, strict=True):
        if (at := stats.first_difference(a.text, b.text)) is not None:
            excerpt = slice(at, at + EXCERPT_CHARS)
            yield Mismatch(a.prompt, a.repeat, at, a.text[excerpt], b.text[excerpt])


def _samples_by_rejection(run: Run) -> bool:
    replicas = [r for reading in (run.before, run.after) if reading for r in reading.replicas]
    return run.settings.temperature > 0 and any(r.verification == "rejection" for r in replicas)


def _equation(run: Run, measured: float | None) -> tuple[Equation | None, list[str]]:
    if run.before is None or run.after is None:
        return None, []
    if not (run.before.settled and run.after.settled):
        return None, ["No throughput equation: the model never went idle, so it has other users."]
    totals = totals_between(run.before.replicas, run.after.replicas)
    if totals is None:
        return None, ["No throughput equation: a replica left or restarted during the run."]
    costs = costs_of(totals)
    if costs is None:
        return None, []
    return solve(run.after.replicas, costs, run.settings.concurrency, measured), []


def _caveats(run: Run, arms: Mapping[str, stats.Summary]) -> Iterator[str]:
    if not arms[SPECULATIVE].drafted:
        yield (
            "The speculative arm drafted nothing, or the server does not report it: "
            "the speed-up is no measure of speculation."
        )
    if arms[PLAIN].drafted:
        yield 'The plain arm drafted tokens: the server ignores "speculation": false.'
    for arm, summary in arms.items():
        if summary.cached_tokens:
            yield (
                f"The {arm} arm found {summary.cached_tokens} prompt tokens in a cache, "
                "which flatters its prefill, first-token and end-to-end figures."
            )
        if not all(row.chunk_sizes_known for row in run.rows if row.arm == arm):
            yield f"The {arm} arm gave no token counts per chunk; its gaps assume one token each."
    if remainder := arms[PLAIN].requests % run.settings.concurrency:
        yield (
            f"The last wave held {remainder} of {run.settings.concurrency} requests; "
            "change --limit or --repeats to fill it."
        )
    if _samples_by_rejection(run):
        yield "Rejection sampling keeps the distribution, not the seeded text: texts may differ."
