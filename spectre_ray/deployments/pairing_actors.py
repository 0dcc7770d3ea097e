"""Keeps one named `Pairing` actor for each live pairing. They die with the router."""

import logging
from dataclasses import dataclass
from typing import Any

import ray

from spectre_ray.deployments.names import HEAD_NODE
from spectre_ray.deployments.pairing import Pairing
from spectre_ray.router.snapshot import Pair

logger = logging.getLogger(__name__)

MAX_ACTORS = 32  # each is a process of about 60 MB
_LEAST_AGE_S = 2.0  # starting one takes a second of a core, which a passing pairing is not worth
_LINE_PERIOD_S = 10.0
_FIGURES = {"r": "rollback_ratio", "r*": "r_star", "L": "accepted_length", "speed-up": "speed_up"}


@dataclass
class _Shown:
    actor: Any
    line: str = ""
    logged_at: float = 0.0


class PairingActors:
    def __init__(self) -> None:
        self._class: Any = ray.remote(num_cpus=0, resources=HEAD_NODE)(Pairing)
        self._seen_at: dict[Pair, float] = {}
        self._shown: dict[Pair, _Shown] = {}

    def show(self, pairings: list[dict[str, Any]], endings: dict[Pair, str], now: float) -> None:
        """`pairings` are as in /fleet/status. Starting an actor blocks: call this in a thread."""
        live = {Pair(each["target"], each["drafter"]): each for each in pairings}
        self._seen_at = {pair: self._seen_at.get(pair, now) for pair in live}
        for pair in self._shown.keys() - live.keys():
            self._shown.pop(pair).actor.end.remote(
                f"Ended: {endings.get(pair, 'the lease is over')}"
            )
        for pair, pairing in live.items():
            if shown := self._shown.get(pair):
                line = _figures(pairing)
                if line != shown.line and now >= shown.logged_at + _LINE_PERIOD_S:
                    shown.line, shown.logged_at = line, now
                    shown.actor.log.remote(line)
            elif len(self._shown) < MAX_ACTORS and now >= self._seen_at[pair] + _LEAST_AGE_S:
                self._start(pair, pairing)

    def _start(self, pair: Pair, pairing: dict[str, Any]) -> None:
        name = f"{pair.drafter} drafts for {pair.target}"
        way = pairing["transport"] + ", through text" * pairing["through_text"]
        opening = f"{name} over {way}: {pairing['reason']}"
        try:
            self._shown[pair] = _Shown(self._class.options(name=name).remote(opening))
        except ValueError:
            logger.debug("The last actor named %r has yet to exit", name)


def _figures(pairing: dict[str, Any]) -> str:
    mode = pairing["mode"] + (f" ({pairing['off_reason']})" if pairing["off_reason"] else "")
    figures = [
        f"{label} {'-' if pairing[key] is None else format(pairing[key], '.2f')}"
        for label, key in _FIGURES.items()
    ]
    tokens = f"{pairing['accepted']} of {pairing['drafted']} drafts accepted"
    return ", ".join([f"mode {mode}", *figures, tokens, f"breaker {pairing['breaker']}"])
