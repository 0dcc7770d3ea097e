"""Which adapters are in memory. A request waits here until its adapter has a seat."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from spectre_ray.engine.fair_queue import FairQueue
from spectre_ray.engine.generation import Generation
from spectre_ray.kernels.interface import Floats

if TYPE_CHECKING:
    from spectre_ray.models.adapter_bank import AdapterWeights

_Key = tuple[str, int]


@dataclass
class _Seat:
    number: int
    reading: "Future[AdapterWeights] | None"
    digest: bytes = b""
    users: set[Generation] = field(default_factory=set)


class AdapterSeats:
    """The adapter that was used longest ago gives up its seat, once no request needs it.

    No request passes one whose turn it is, so busy adapters cannot keep another out for ever.
    """

    def __init__(
        self,
        seats: int,
        read: Callable[[str], "AdapterWeights"],
        install: Callable[[int, Sequence[Floats]], None],
    ) -> None:
        self._queue = FairQueue()
        self._seated: list[Generation] = []  # while their adapter is read
        self._count, self._read, self._install = seats, read, install
        self._seats: dict[_Key, _Seat] = {}  # the least recently asked for first
        self._thread = ThreadPoolExecutor(1, "adapters")

    @property
    def waiting(self) -> int:
        return len(self._queue) + len(self._seated)

    def add(self, generation: Generation) -> None:
        self._queue.add(generation)

    def release(self, generation: Generation) -> bool:
        """Says whether it was still waiting."""
        seat = self._seats.get(_key(generation))
        if seat and generation in seat.users:
            seat.users.remove(generation)
            if was_waiting := generation in self._seated:
                self._seated.remove(generation)
        elif was_waiting := generation in self._queue:
            self._queue.remove(generation)
        return was_waiting

    def collect(
        self, free_slots: int, patience_s: float
    ) -> Iterator[tuple[Generation, str | None]]:
        """The requests that wait no longer, each with its fault if any. Never during a pass."""
        self._seat_next(free_slots)
        for key, seat in list(self._seats.items()):
            if seat.reading and not wait([seat.reading], patience_s).done:
                continue
            if fault := self._settle(seat):
                del self._seats[key]
            for generation in [each for each in self._seated if each in seat.users]:
                self._seated.remove(generation)
                generation.adapter_seat, generation.adapter_digest = seat.number, seat.digest
                yield generation, fault

    def _seat_next(self, free_slots: int) -> None:
        """Only requests that are next for a slot, or a tenant's backlog would hold every seat."""
        users = [user for seat in self._seats.values() for user in seat.users]
        unstarted = Counter(user.request.tenant for user in users if user.slot is None)
        while True:
            supplied = {tenant for tenant, count in unstarted.items() if count > free_slots}
            generation = self._queue.first(users, but_for=supplied)
            if not (generation and self._claim(generation)):
                return
            self._queue.take(generation)
            self._seated.append(generation)
            users.append(generation)
            unstarted[generation.request.tenant] += 1

    def _claim(self, generation: Generation) -> bool:
        wanted, seats = _key(generation), self._seats
        if not (seat := seats.pop(wanted, None)):
            if len(seats) == self._count:
                idle = (key for key, each in seats.items() if not (each.users or each.reading))
                if (oldest := next(idle, None)) is None:
                    return False
                del seats[oldest]
            number = min({*range(1, self._count + 1)} - {each.number for each in seats.values()})
            seat = _Seat(number, self._thread.submit(self._read, wanted[0]))
        seats[wanted] = seat
        seat.users.add(generation)
        return True

    def _settle(self, seat: _Seat) -> str | None:
        """Installs what has been read for it. Returns the fault, if that failed."""
        reading, seat.reading = seat.reading, None
        if reading:
            try:
                factors, seat.digest = reading.result()
            except Exception as error:  # whatever it is, the other requests can go on
                return str(error) or type(error).__name__
            self._install(seat.number, factors)
        return None


def _key(generation: Generation) -> _Key:
    return generation.request.adapter or "", generation.request.adapter_stamp
