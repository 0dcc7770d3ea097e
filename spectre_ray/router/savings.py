"""Adds up the replicas' ledgers over the last hour, day and week. Prometheus has longer history."""

import math
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from spectre_ray.engine.slots import Reals
from spectre_ray.router.prices import given_price
from spectre_ray.router.reports import Report
from spectre_ray.router.snapshot import Pair
from spectre_ray.speculation.ledger import COPYING

PERIODS_S = {"hour": 3600.0, "day": 86_400.0, "week": 604_800.0}
_MARKS = 60  # in each period, which is so at most a sixtieth too long
_REMEMBERED_S = 600.0  # a replica that has fallen silent, in case it comes back

_Totals = dict[Pair, Reals]  # by models: the target's seconds saved, and the drafter's spent
_NOTHING = np.zeros(2)


class _Mark(NamedTuple):
    at: float
    totals: _Totals


class Savings:
    def __init__(self, gpu_prices: Mapping[str, float]) -> None:
        self.prices: dict[str, float | None] = {}  # of a replica's hour, by model
        self._gpu_prices = gpu_prices
        self._totals: _Totals = {}
        self._emulated: dict[str, bool] = {}
        self._last: dict[str, _Mark] = {}  # by replica id
        self._marks = {name: deque[_Mark](maxlen=_MARKS + 1) for name in PERIODS_S}
        self._marked_at = -math.inf

    def add(self, report: Report, now: float) -> None:
        """A replica's first report only sets its starting point: it may be older than we are."""
        profile, totals = report.profile, _totals_of(report)
        if now >= self._marked_at + min(PERIODS_S.values()) / _MARKS:
            self._mark(now)
        self.prices[profile.model] = given_price(profile.hardware, self._gpu_prices)
        self._emulated[profile.model] = profile.is_emulated
        if last := self._last.get(profile.id):
            for pair, total in totals.items():
                rise = total - last.totals.get(pair, _NOTHING)
                self._totals[pair] = self._totals.get(pair, _NOTHING) + rise
        self._last[profile.id] = _Mark(now, totals)

    def view(self, now: float) -> dict[str, Any]:
        return {name: self._period(name, now) for name in PERIODS_S}

    def _mark(self, now: float) -> None:
        mark, self._marked_at = _Mark(now, dict(self._totals)), now
        for name, marks in self._marks.items():
            if not marks or now >= marks[-1].at + PERIODS_S[name] / _MARKS:
                marks.append(mark)
        self._last = {
            id_: last for id_, last in self._last.items() if now < last.at + _REMEMBERED_S
        }

    def _period(self, name: str, now: float) -> dict[str, Any]:
        """No mark is made while no replica is awake, and nothing is saved then either."""
        marks, period_s = self._marks[name], PERIODS_S[name]
        earliest = now - period_s * (1 + 1 / _MARKS)
        start = next((mark for mark in marks if mark.at > earliest), _Mark(now, self._totals))
        lines = [
            self._line(pair, *rise.tolist())
            for pair, total in sorted(self._totals.items())
            if (rise := total - start.totals.get(pair, _NOTHING)).any()
        ]
        money = [line["net_money"] for line in lines]
        return {
            "covers_s": min(period_s, now - marks[0].at) if marks else 0.0,
            **{key: sum(line[key] for line in lines) for key in ("saved_s", "drafter_s", "net_s")},
            "net_money": sum(money) if money and None not in money else None,
            "lines": lines,
        }

    def _line(self, pair: Pair, saved_s: float, drafter_s: float) -> dict[str, Any]:
        price = self.prices.get(pair.target)
        rent = 0.0 if pair.drafter == COPYING else self.prices.get(pair.drafter)
        money = None if price is None or rent is None else saved_s * price - drafter_s * rent
        return {
            "model": pair.target,
            "drafter": None if pair.drafter == COPYING else pair.drafter,
            "emulated": self._emulated.get(pair.target, False),
            "saved_s": saved_s,
            "drafter_s": drafter_s,
            "net_s": saved_s - drafter_s,
            "net_money": None if money is None else money / 3600,
        }


def _totals_of(report: Report) -> _Totals:
    model, status = report.profile.model, report.status
    totals = {
        Pair(model, drafter): np.array([account.plain_s - account.target_s, 0])
        for drafter, account in status.accounts.items()
    }
    for target, lent_s in status.lent_s_by_model.items():  # a model may draft for itself
        totals[Pair(target, model)] = np.add(totals.get(Pair(target, model), 0), [0, lent_s])
    return totals
