"""A cell's figures, from its samples. Their attributes are the JSON's keys."""

from collections.abc import Iterator, Mapping, Sequence
from os.path import commonprefix

from msgspec import Struct

from spectre_ray.controller.policy import Policy
from spectre_ray.tools.bench.equation import solve
from spectre_ray.tools.bench.record import PEER, PLAIN, SweepCell, Wave, requests_of
from spectre_ray.tools.completions import Summary, decode_work, summarise
from spectre_ray.tools.measurement import TimedTokens, grouped, ratio, speed_up_interval

SPEEDS = {"end_to_end": "End-to-end", "decode": "Decode"}

_EXCERPT_CHARS = 24
_FIXED = (Policy.ORDINARY, Policy.PARALLEL, Policy.HYBRID)

_Arms = Mapping[str, list[Wave]]


class Mismatch(Struct, frozen=True):
    prompt: str
    repeat: int
    character: int
    expected: str
    got: str

    def describe(self, arm: str) -> str:
        where = f"prompt '{self.prompt}' differs at character {self.character}"
        return f"{where}: plain {self.expected!r}, {arm} {self.got!r}"


class Ratio(Struct, frozen=True):
    value: float | None = None
    interval_95: tuple[float, float] | None = None


class Comparison:
    """Every arm over the same waves. A task's is part of its `cell`'s."""

    arms: dict[str, Summary]

    def __init__(self, waves: _Arms, cell: "Comparison | None" = None) -> None:
        self.arms = arms = {
            arm: summarise(requests_of(own), sum(wave.wall_s for wave in own))
            for arm, own in waves.items()
        }
        fixed = [arm for arm in arms if arm in _FIXED]
        best = max(fixed, key=lambda arm: arms[arm].end_to_end_tokens_per_s or 0, default=None)
        against = {base: [a for a in arms if a != base] for base in (PLAIN, PEER) if base in arms}
        if best and Policy.AUTO in arms:
            against[best] = [Policy.AUTO.value]
        self.best_fixed = best
        self.speed_ups = {
            base: {arm: _speed_ups(waves, base, arm, (cell or self).arms) for arm in others}
            for base, others in against.items()
        }

    def speed_up(self, base: str, arm: str, speed: str) -> Ratio:
        return self.speed_ups[base].get(arm, {}).get(speed, Ratio())


class CellFigures(Comparison):
    def __init__(self, cell: SweepCell) -> None:
        super().__init__(cell.arms)
        self.dataset, self.temperature, self.concurrency = cell.key
        self.tasks = {task: Comparison(waves, self) for task, waves in _by_task(cell).items()}
        self.mismatches = {arm: list(_mismatches(cell, arm)) for arm in cell.arms if arm != PLAIN}
        ours = [arm for arm in self.mismatches if arm != PEER]
        self.must_match = [] if cell.samples_by_rejection or cell.on_gpu else ours
        self.equations = {
            arm: solve(cell.rounds[arm], cell.concurrency, self.arms[arm].decode_tokens_per_s)
            for arm in ours
            if arm in cell.rounds
        }
        self.notes = [*_caveats(cell, self.arms), *cell.notes]


def _speed_ups(waves: _Arms, base: str, arm: str, cell: Mapping[str, Summary]) -> dict[str, Ratio]:
    """A speed-up is withheld if the whole `cell` shows that it would not mean what it says."""
    picked_from = sum(name in _FIXED for name in waves) if base in _FIXED else 1

    def compare(speed: str) -> Ratio:
        if PLAIN in (base, arm) and (cell[PLAIN].drafted or cell[PLAIN].copied):
            return Ratio()
        if speed == "end_to_end" and (cell[base].cached_tokens or cell[arm].cached_tokens):
            return Ratio()
        value = ratio(ratio(*_work(waves[arm], speed)), ratio(*_work(waves[base], speed)))
        theirs, own = ([_work(each, speed) for each in _samples(waves[a])] for a in (base, arm))
        return Ratio(value, speed_up_interval(theirs, own, picked_from))

    return {speed: compare(speed) for speed in SPEEDS}


def _work(waves: list[Wave], speed: str) -> TimedTokens:
    if speed == "decode":
        return decode_work(requests_of(waves))
    return sum(row.completion_tokens for row in requests_of(waves)), sum(w.wall_s for w in waves)


def _samples(waves: list[Wave]) -> Sequence[list[Wave]]:
    """What an interval rests on: waves, but a lone prompt's repeats as one piece of evidence."""
    if len(waves[0].requests) > 1:
        return [[wave] for wave in waves]
    return list(grouped(waves, lambda wave: wave.requests[0].prompt).values())


def _by_task(cell: SweepCell) -> dict[str, _Arms]:
    """Only a wave of one request has a single task, and a wall time that is that task's."""
    if cell.concurrency > 1 or not any(row.category for row in requests_of(cell.arms[PLAIN])):
        return {}
    split = {
        arm: grouped(waves, lambda wave: wave.requests[0].category or "(none)")
        for arm, waves in cell.arms.items()
    }
    return {task: {arm: split[arm][task] for arm in split} for task in split[PLAIN]}


def _mismatches(cell: SweepCell, arm: str) -> Iterator[Mismatch]:
    for a, b in zip(requests_of(cell.arms[PLAIN]), requests_of(cell.arms[arm]), strict=True):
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
