"""Computes a cell's figures from its samples: summaries, comparisons, caveats and changed texts."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from os.path import commonprefix

from msgspec import Struct, structs

from spectre_ray.controller.policy import Policy
from spectre_ray.tools.bench.equation import Equation, solve
from spectre_ray.tools.bench.record import PEER, PLAIN, Sweep, SweepCell, Wave, requests_of
from spectre_ray.tools.completions import Summary, decode_work, summarise
from spectre_ray.tools.files import as_json
from spectre_ray.tools.measurement import TimedTokens, ratio, speed_up_interval

_EXCERPT_CHARS = 24
_FIXED = (Policy.ORDINARY, Policy.PARALLEL, Policy.HYBRID)
_NO_CATEGORY = "(none)"

_Arms = Mapping[str, list[Wave]]


class Mismatch(Struct, frozen=True):
    prompt: str
    repeat: int
    character: int
    expected: str
    got: str


class Ratio(Struct, frozen=True):
    value: float | None
    interval_95: tuple[float, float] | None


_WITHHELD = Ratio(None, None)


class SpeedUps(Struct, frozen=True):
    end_to_end: Ratio
    decode: Ratio


class Comparison(Struct, frozen=True, kw_only=True):
    """Every arm over the same waves."""

    arms: dict[str, Summary]
    speed_ups: dict[str, dict[str, SpeedUps]]  # by the arm compared against, then by arm


class CellFigures(Comparison, frozen=True, kw_only=True):
    dataset: str | None
    temperature: float
    concurrency: int
    best_fixed: str | None
    tasks: dict[str, Comparison]
    mismatches: dict[str, list[Mismatch]]
    must_match: list[str]
    equations: dict[str, Equation]
    notes: list[str]


def cell_figures(cell: SweepCell) -> CellFigures:
    summaries = _summaries(cell.arms)
    others = [arm for arm in cell.arms if arm != PLAIN]
    ours = [arm for arm in others if arm != PEER]
    against = {PLAIN: others}
    if PEER in cell.arms:
        against[PEER] = [PLAIN, *ours]
    fixed = [arm for arm in ours if arm in _FIXED]
    best = max(fixed, key=lambda arm: summaries[arm].end_to_end_tokens_per_s or 0, default=None)
    if best and Policy.AUTO in ours:
        against[best] = [Policy.AUTO.value]
    return CellFigures(
        dataset=cell.dataset,
        temperature=cell.temperature,
        concurrency=cell.concurrency,
        arms=summaries,
        speed_ups=_speed_ups(cell.arms, against, summaries),
        best_fixed=best,
        tasks={
            task: Comparison(
                arms=_summaries(arms), speed_ups=_speed_ups(arms, {PLAIN: others}, summaries)
            )
            for task, arms in _by_task(cell).items()
        },
        mismatches={arm: list(_mismatches(cell.arms[PLAIN], cell.arms[arm])) for arm in others},
        must_match=[] if cell.samples_by_rejection or cell.on_gpu else ours,
        equations={
            arm: solve(cell.rounds[arm], cell.concurrency, summaries[arm].decode_tokens_per_s)
            for arm in ours
            if arm in cell.rounds
        },
        notes=[*_caveats(cell, summaries), *cell.notes],
    )


def encode_sweep(sweep: Sweep, figures: Sequence[CellFigures]) -> bytes:
    """The figures are there for other programs; a sweep that is opened gets them anew."""
    return as_json(structs.asdict(sweep) | {"figures": figures})


def _summaries(arms: _Arms) -> dict[str, Summary]:
    return {
        arm: summarise(requests_of(waves), sum(wave.wall_s for wave in waves))
        for arm, waves in arms.items()
    }


def _speed_ups(
    arms: _Arms, against: Mapping[str, list[str]], cell: Mapping[str, Summary]
) -> dict[str, dict[str, SpeedUps]]:
    """A speed-up is withheld if the whole `cell` shows that it would not mean what it says."""

    def compare(base: str, arm: str, work: Callable[[list[Wave]], TimedTokens]) -> Ratio:
        value = ratio(ratio(*work(arms[arm])), ratio(*work(arms[base])))
        base_work, arm_work = ([work(each) for each in _samples(arms[a])] for a in (base, arm))
        picked_from = sum(name in _FIXED for name in arms) if base in _FIXED else 1
        return Ratio(value, speed_up_interval(base_work, arm_work, picked_from))

    def speed_up(base: str, arm: str) -> SpeedUps:
        if PLAIN in (base, arm) and (cell[PLAIN].drafted or cell[PLAIN].copied):
            return SpeedUps(_WITHHELD, _WITHHELD)
        was_cached = cell[base].cached_tokens or cell[arm].cached_tokens
        end_to_end = _WITHHELD if was_cached else compare(base, arm, _whole_work)
        return SpeedUps(end_to_end, compare(base, arm, _decode_work))

    return {base: {arm: speed_up(base, arm) for arm in others} for base, others in against.items()}


def _whole_work(waves: list[Wave]) -> TimedTokens:
    return sum(row.completion_tokens for row in requests_of(waves)), sum(w.wall_s for w in waves)


def _decode_work(waves: list[Wave]) -> TimedTokens:
    return decode_work(requests_of(waves))


def _samples(waves: list[Wave]) -> list[list[Wave]]:
    """What an interval rests on: waves, but a lone prompt's repeats as one piece of evidence."""
    groups = defaultdict(list)
    for index, wave in enumerate(waves):
        groups[wave.requests[0].prompt if len(wave.requests) == 1 else index].append(wave)
    return list(groups.values())


def _by_task(cell: SweepCell) -> dict[str, _Arms]:
    """Only a wave of one request has a single task, and a wall time that is that task's."""
    if cell.concurrency > 1 or not any(row.category for row in requests_of(cell.arms[PLAIN])):
        return {}
    tasks: dict[str, dict[str, list[Wave]]] = defaultdict(lambda: defaultdict(list))
    for arm, waves in cell.arms.items():
        for wave in waves:
            tasks[wave.requests[0].category or _NO_CATEGORY][arm].append(wave)
    return dict(tasks)


def _mismatches(plain: list[Wave], other: list[Wave]) -> Iterator[Mismatch]:
    for a, b in zip(requests_of(plain), requests_of(other), strict=True):
        if a.text != b.text:
            at = len(commonprefix([a.text, b.text]))  # noqa: RUF071 (these are no paths)
            excerpt = slice(at, at + _EXCERPT_CHARS)
            yield Mismatch(a.prompt, a.repeat, at, a.text[excerpt], b.text[excerpt])


def _caveats(cell: SweepCell, summaries: Mapping[str, Summary]) -> Iterator[str]:
    if cell.emulated:
        yield "These figures are emulated: a pass took the time that a cost model gave it."
    for arm, summary in summaries.items():
        if arm == PLAIN and (summary.drafted or summary.copied):
            yield (
                'The plain arm drafted tokens: the server ignores "speculation": false, '
                "so there is no speed-up over plain."
            )
        if arm not in (PLAIN, PEER) and not summary.drafted:
            yield (
                f"The {arm} arm only copied drafts: its speed-up owes nothing to a drafter."
                if summary.copied
                else f"The {arm} arm drafted nothing, or the server does not report it: "
                "the speed-up is no measure of speculation."
            )
        if summary.cached_tokens:
            yield (
                f"The {arm} arm found {summary.cached_tokens} prompt tokens in a cache, "
                "which flatters its prefill and first token, so it has no end-to-end speed-up."
            )
        if not all(row.chunk_sizes_known for row in requests_of(cell.arms[arm])):
            yield f"The {arm} arm gave no token counts per chunk; its gaps assume one token each."
    if remainder := summaries[PLAIN].requests % cell.concurrency:
        yield f"The last wave held {remainder} of {cell.concurrency} requests."
    if cell.samples_by_rejection:
        yield "Rejection sampling keeps the distribution, not the seeded text: texts may differ."
    if cell.on_gpu:
        yield "A GPU's rounding depends on the size of a pass: texts may differ at a near tie."
