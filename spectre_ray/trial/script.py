"""Stands in for what random weights cannot give: a drafter that is right as often as a real one.

Every pass is run in full, sampling included. Then its tokens are replaced by the script's.
"""

from collections.abc import Callable

from msgspec.structs import replace

from spectre_ray.engine.plan import Outcome, Pick, Plan, Row

ACCEPTANCE = 0.75

Step = Callable[[Plan], list[Outcome]]


class Script:
    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size

    def token(self, seed: int, position: int) -> int:
        return _mix(seed, position) % self._vocab_size

    def verify(self, pick: Pick) -> Outcome:
        tokens = []
        for position, guess in enumerate([*pick.draft.tokens, None], pick.position):
            tokens.append(self.token(pick.sampling.seed, position))
            if tokens[-1] != guess:
                break
        return Outcome(tokens)

    def draft(self, pick: Pick) -> Outcome:
        seed, position = pick.sampling.seed, pick.position
        is_wrong = _mix(~seed, position) / 2**64 >= ACCEPTANCE
        token = (self.token(seed, position) + is_wrong) % self._vocab_size
        return Outcome([token], confidence=ACCEPTANCE if pick.with_confidence else None)


def scripted(step: Step, outcome_of: Callable[[Pick], Outcome], kv_blocks: int) -> Step:
    """Prefill is skipped, as only decoding is timed. Blocks past `kv_blocks` reuse the first."""

    def wrapped(row: Row) -> Row:
        if max(row.blocks) < kv_blocks:
            return row
        return replace(row, blocks=[block % kv_blocks for block in row.blocks])

    def run(plan: Plan) -> list[Outcome]:
        if decoding := [wrapped(row) for row in plan if row.pick]:
            step(decoding)
        return [outcome_of(row.pick) if row.pick else Outcome() for row in plan]

    return run


def _mix(seed: int, position: int) -> int:
    z = (seed << 32) + position
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        z = (z ^ z >> 31) * multiplier % 2**64
    return z ^ z >> 31
