"""Rehearses a drafter's guesses under `auto`, against plain decoding and against copying alone."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, cycle, islice

from spectre_ray.controller.policy import Policy
from spectre_ray.engine.slots import blocks_for
from spectre_ray.speculation.settings import Borrowing
from spectre_ray.tools.advise.result import Finding, Gain, Verdict
from spectre_ray.tools.completions import Summary
from spectre_ray.tools.measurement import ratio
from spectre_ray.tools.sim.rehearsal import PairSpec, Rehearsal, ReplicaSpec, rehearse
from spectre_ray.tools.sim.scripts import ScriptedRequest

_WORTH_IT, _NOTICEABLE = 1.2, 1.05
MIN_ANSWERS = 5  # for a verdict
_POOR_ACCEPTANCE = 0.4
# Of answers, for each place in the batch: at the concurrency that was asked for, and at the others.
_ASKED_TOKENS, _SWEEP_TOKENS = 8000, 1000
_MOST_SWEEP_TOKENS = 4000  # in all
_TURNOVER = 3  # requests for each place in the batch, so that it is mostly full
_WARM_UP_REQUESTS = 2


class Replay:
    """Of one set of examples. What needs no drafter is rehearsed once for them all."""

    def __init__(self, tag: str | None, concurrency: int) -> None:
        self.tag, self._concurrency = tag, concurrency
        self._baselines: dict[int, tuple[Summary, Summary]] = {}

    def finding(
        self, scripts: Sequence[ScriptedRequest], pair: PairSpec, likely_end: int | None
    ) -> Finding:
        """The search for where the gain ends starts from `likely_end`."""
        plain, copying, drafted = self._arms(scripts, pair, self._concurrency)
        gains = {self._concurrency: _drafter_gain(plain, copying, drafted)}

        def pays(concurrency: int) -> bool:
            if concurrency not in gains:
                gains[concurrency] = _drafter_gain(*self._arms(scripts, pair, concurrency))
            return gains[concurrency] >= _NOTICEABLE

        most = _max_concurrency(pair.target, scripts)
        level = 1 << (min(likely_end or 1, most).bit_length() - 1)
        if pays(level):
            while level <= most and pays(level):
                level *= 2
        else:
            while level > 1 and not pays(level // 2):
                level //= 2

        acceptance = sum(s.matches for s in scripts) / sum(len(s.answer) for s in scripts)
        gain, copying_gain = _gain(drafted.summary, plain), _gain(copying, plain)
        own_decode = gain.decode / max(1.0, copying_gain.decode)
        verdict, reason = judge(gains[self._concurrency], own_decode, acceptance, len(scripts))
        return Finding(
            tag=self.tag,
            answers=len(scripts),
            acceptance=acceptance,
            accepted_length=drafted.summary.accepted_length,
            gain=gain,
            copying_gain=copying_gain,
            drafter_gain=gains[self._concurrency],
            drafter_busy_share=drafted.drafter_busy_share,
            drafter_gain_by_concurrency=dict(sorted(gains.items())),
            max_concurrency=most,
            gain_ends_at=level if level <= most else None,
            verdict=verdict,
            reason=reason,
        )

    def _arms(
        self, scripts: Sequence[ScriptedRequest], pair: PairSpec, concurrency: int
    ) -> tuple[Summary, Summary, Rehearsal]:
        if concurrency == self._concurrency:
            budget, fewest = _ASKED_TOKENS * concurrency, min(MIN_ANSWERS, len(scripts))
        else:
            budget, fewest = min(_SWEEP_TOKENS * concurrency, _MOST_SWEEP_TOKENS), 0
        ends = accumulate(len(each.answer) for each in scripts)
        count = max(sum(end <= budget for end in ends), fewest)
        requests = list(islice(cycle(scripts), max(count, _TURNOVER * concurrency)))

        def run(drafter: ReplicaSpec | None, policy: Policy) -> Rehearsal:
            spec, borrowing = replace(pair, drafter=drafter), Borrowing(policy)
            warm_up = scripts[-_WARM_UP_REQUESTS:]
            return rehearse(requests, spec, borrowing, concurrency, waves=False, warm_up=warm_up)

        if concurrency not in self._baselines:
            plain, copying = (run(None, policy).summary for policy in (Policy.OFF, Policy.AUTO))
            self._baselines[concurrency] = plain, copying
        return *self._baselines[concurrency], run(pair.drafter, Policy.AUTO)


def judge(end_to_end: float, decode: float, acceptance: float, answers: int) -> tuple[Verdict, str]:
    """From what the drafter adds to the best that can be had without it."""
    if answers < MIN_ANSWERS:
        return Verdict.TOO_FEW, f"a verdict takes {MIN_ANSWERS} answers, and this has {answers}"
    adds = f"{end_to_end:.2f}x end to end over having no drafter"
    if end_to_end >= _WORTH_IT:
        return Verdict.USE, f"it gives {adds}"
    if acceptance < _POOR_ACCEPTANCE:
        cause = f"only {acceptance:.0%} of its guesses are right"
    elif decode >= _WORTH_IT:
        cause = f"decoding is {decode:.2f}x as fast, but the time goes to reading prompts"
    else:
        cause = "drafting and verifying cost about as much as they save"
    if end_to_end >= _NOTICEABLE:
        return Verdict.MARGINAL, f"{cause}, for {adds}"
    return Verdict.DONT, f"{cause}, so it adds under {_NOTICEABLE - 1:.0%} end to end"


def _max_concurrency(target: ReplicaSpec, scripts: Sequence[ScriptedRequest]) -> int:
    """What the batch has places for, and the KV has room for at the requests' mean length."""
    most = target.limits.max_running_requests
    if not target.kv_tokens:
        return most
    blocks = sum(blocks_for(len(s.prompt) + len(s.answer)) for s in scripts)
    return max(1, min(most, blocks_for(target.kv_tokens) * len(scripts) // blocks))


def _gain(arm: Summary, plain: Summary) -> Gain:
    return Gain(
        ratio(arm.decode_tokens_per_s, plain.decode_tokens_per_s) or 1.0, plain.wall_s / arm.wall_s
    )


def _drafter_gain(plain: Summary, copying: Summary, drafted: Rehearsal) -> float:
    """Rounded as it is shown, so that the figure and its verdict never disagree."""
    return round(min(plain.wall_s, copying.wall_s) / drafted.summary.wall_s, 2)
