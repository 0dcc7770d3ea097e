"""One replica's requests as a fluid: between events, prefill and decoding run at fixed rates."""

import heapq
import math
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from spectre_ray.tools.completions import DraftCounts
from spectre_ray.tools.sim.fleet.model import ModelSpec
from spectre_ray.tools.traffic.record import Outcome, RequestRecord
from spectre_ray.tools.traffic.schedule import Arrival

_DONE = 1e-6  # tokens


class Rates(NamedTuple):
    """Per second. All but `prefill` are for each decoding row."""

    prefill: float = 0.0
    tokens: float = 0.0
    drafted_rounds: float = 0.0
    drafted: float = 0.0
    accepted: float = 0.0


@dataclass(slots=True)
class _Decoding:
    arrival: Arrival
    first_token_at: float
    counts: tuple[float, float, float]  # the batch's, as it began
    last_token: float  # where the batch's progress will be when it ends

    def __lt__(self, other: "_Decoding") -> bool:
        return self.last_token < other.last_token


class FluidBatch:
    """Every decoding row moves at one rate, so one counter serves them all."""

    def __init__(self, model: ModelSpec, now: float) -> None:
        self.rates = Rates()
        self.requests = 0  # running or waiting
        self.request_s = 0.0
        self.prefilling: deque[Arrival] = deque()
        self.prompt_tokens = 0  # of those
        self.admitted: list[int] = []  # their prompts, until someone has charged a drafter for them
        self._waiting: deque[Arrival] = deque()
        self._decoding: list[_Decoding] = []
        self._most_running = model.limits.max_running_requests
        self._free_tokens = self._kv_tokens = model.kv_tokens or math.inf
        self._at = now
        self._prefilled = self._progress = self._context_at_zero = 0.0
        self._rounds = self._drafted = self._accepted = 0.0

    @property
    def rows(self) -> int:
        return len(self._decoding)

    @property
    def context(self) -> float:
        """Of all the decoding rows."""
        return self._context_at_zero + self.rows * self._progress

    @property
    def batch_capacity(self) -> float:
        running, held = self.requests - len(self._waiting), self.context + self.prompt_tokens
        return min(self._most_running, running * self._kv_tokens / held if running else math.inf)

    def add(self, arrival: Arrival) -> None:
        self.requests += 1
        self._waiting.append(arrival)
        self._admit()

    def next_event_s(self) -> float:
        """Until a prefill or an answer ends."""
        soonest = math.inf
        if self.prefilling:
            soonest = (self.prefilling[0].prompt_tokens - self._prefilled) / self.rates.prefill
        if self._decoding:
            left = self._decoding[0].last_token - self._progress
            soonest = min(soonest, left / self.rates.tokens)
        return max(0.0, soonest)

    def advance(self, now: float) -> list[RequestRecord]:
        """To a time no later than the next event. Returns the requests that end there."""
        elapsed_s, self._at, rates = now - self._at, now, self.rates
        self.request_s += self.requests * elapsed_s
        self._prefilled += rates.prefill * elapsed_s
        self._progress += rates.tokens * elapsed_s
        self._rounds += rates.drafted_rounds * elapsed_s
        self._drafted += rates.drafted * elapsed_s
        self._accepted += rates.accepted * elapsed_s
        slack = _DONE + 4 * math.ulp(now) * max(rates)  # what the clock is too coarse to reach
        if self.prefilling and self._prefilled >= self.prefilling[0].prompt_tokens - slack:
            self._begin_decoding(self.prefilling.popleft(), now)
        ended = []
        while self._decoding and self._decoding[0].last_token <= self._progress + slack:
            ended.append(self._end(heapq.heappop(self._decoding), now))
        if ended:
            self._admit()
        return ended

    def _admit(self) -> None:
        """A request holds KV for its whole length from the start, and so is never preempted."""
        while self._waiting and self.requests - len(self._waiting) < self._most_running:
            arrival = self._waiting[0]
            if (length := arrival.prompt_tokens + arrival.answer_tokens) > self._free_tokens:
                break
            self._free_tokens -= length
            self.prefilling.append(self._waiting.popleft())
            self.prompt_tokens += arrival.prompt_tokens
            self.admitted.append(arrival.prompt_tokens)

    def _begin_decoding(self, arrival: Arrival, now: float) -> None:
        self._prefilled = 0.0
        self.prompt_tokens -= arrival.prompt_tokens
        self._context_at_zero += arrival.prompt_tokens + 1 - self._progress
        counts = self._rounds, self._drafted, self._accepted
        last_token = self._progress + arrival.answer_tokens - 1
        heapq.heappush(self._decoding, _Decoding(arrival, now, counts, last_token))

    def _end(self, row: _Decoding, now: float) -> RequestRecord:
        arrival = row.arrival
        length, later = arrival.prompt_tokens + arrival.answer_tokens, arrival.answer_tokens - 1
        self.requests -= 1
        self._free_tokens += length
        self._context_at_zero -= length - row.last_token
        rounds, drafted, accepted = row.counts
        speculation = DraftCounts(
            drafted=round(self._drafted - drafted),
            accepted=round(self._accepted - accepted),
            rounds=round(self._rounds - rounds),
        )
        return RequestRecord.of(
            arrival,
            Outcome.OK,
            now,
            answer_tokens=arrival.answer_tokens,
            first_token_s=row.first_token_at - arrival.at_s,
            per_token_s=(now - row.first_token_at) / later if later else None,
            speculation=speculation if speculation.rounds else None,
        )
