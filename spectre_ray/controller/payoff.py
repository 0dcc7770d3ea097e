"""What speculation earns a target, and whether it could. For operators and the autoscaler."""

import math

from spectre_ray.controller.cost import CostCurve
from spectre_ray.controller.running_mean import RunningMean
from spectre_ray.engine.plan import Shape

_HOPELESS_COST = 0.7  # of a plain token; a draft token that costs more cannot be right often enough
_MEMORY_S = 20.0


class SpeedUp:
    """Over plain decoding, lately. Being a ratio, it holds when the machine's speed drifts."""

    def __init__(self) -> None:
        self._tokens, self._passes = RunningMean(memory=64), RunningMean(memory=64)

    @property
    def value(self) -> float | None:
        tokens, passes = self._tokens.value, self._passes.value
        return tokens / passes if tokens and passes else None

    def add(self, tokens: float, passes: float) -> None:
        """A round gave each request `tokens`, in the time of that many plain `passes`."""
        self._tokens.add(tokens)
        self._passes.add(passes)


class Payoff:
    def __init__(self) -> None:
        self.speed_up = SpeedUp()
        self._helpable_s = self._busy_s = 0.0

    @property
    def is_compute_bound(self) -> bool:
        """Whether most of its time has lately gone to passes that no draft could shorten."""
        return self._helpable_s < self._busy_s / 2

    def observe_decoding(
        self, pass_cost: CostCurve, requests: int, context: int, committed: int, round_s: float
    ) -> None:
        plain_s = pass_cost.seconds(Shape(requests, context, context))
        (draft_token_s,) = pass_cost.token_seconds(requests, 1, context / requests)
        self.speed_up.add(committed / requests, round_s / plain_s)
        self._spend(round_s, is_helpable=bool(draft_token_s < _HOPELESS_COST * plain_s / requests))

    def observe_unhelpable(self, round_s: float) -> None:
        """Of a round with prefill, or one whose requests all refuse speculation."""
        self._spend(round_s, is_helpable=False)

    def _spend(self, seconds: float, is_helpable: bool) -> None:
        kept = math.exp(-seconds / _MEMORY_S)
        self._busy_s = kept * self._busy_s + seconds
        self._helpable_s = kept * self._helpable_s + seconds * is_helpable
