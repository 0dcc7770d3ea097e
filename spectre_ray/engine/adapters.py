"""Which adapters are in memory. A request waits here until its adapter has a seat."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from spectre_ray.engine.generation import Generation
from spectre_ray.kernels.interface import Floats
from spectre_ray.models.fields import ModelError

if TYPE_CHECKING:
    from spectre_ray.models.adapter_bank import AdapterWeights


@dataclass
class _Seat:
    number: int
    reading: "Future[AdapterWeights] | None"
    digest: bytes = b""
    users: set[str] = field(default_factory=set)  # request ids


class AdapterSeats:
    """The adapter that was used longest ago gives up its seat, once no request needs it.

    Requests take their turns in order, so busy adapters cannot keep another out for ever.
    """

    def __init__(
        self,
        seats: int,
        read: Callable[[str], "AdapterWeights"],
        install: Callable[[int, Sequence[Floats]], None],
    ) -> None:
        self.waiting: dict[str, Generation] = {}  # by request id
        self._count, self._read, self._install = seats, read, install
        self._seats: dict[str, _Seat] = {}  # by folder, the least recently asked for first
        self._thread = ThreadPoolExecutor(1, "adapters")

    def release(self, generation: Generation) -> bool:
        """Says whether it was still waiting."""
        request = generation.request
        if seat := self._seats.get(request.adapter or ""):
            seat.users.discard(request.id)
        return bool(self.waiting.pop(request.id, None))

    def collect(self, patience_s: float) -> Iterator[tuple[Generation, str | None]]:
        """The requests that wait no longer, each with its fault if any. Never during a pass."""
        for generation in self.waiting.values():
            if not self._claim(generation):
                break
        for folder, seat in list(self._seats.items()):
            if seat.reading and not wait([seat.reading], patience_s).done:
                continue
            if fault := self._settle(seat):
                del self._seats[folder]
            for request_id in [each for each in self.waiting if each in seat.users]:
                generation = self.waiting.pop(request_id)
                generation.adapter_seat, generation.adapter_digest = seat.number, seat.digest
                yield generation, fault

    def _claim(self, generation: Generation) -> bool:
        folder, seats = str(generation.request.adapter), self._seats
        if not (seat := seats.pop(folder, None)):
            if len(seats) == self._count:
                idle = (key for key, each in seats.items() if not (each.users or each.reading))
                if (oldest := next(idle, None)) is None:
                    return False
                del seats[oldest]
            number = min({*range(1, self._count + 1)} - {each.number for each in seats.values()})
            seat = _Seat(number, self._thread.submit(self._read, folder))
        seats[folder] = seat
        seat.users.add(generation.request.id)
        return True

    def _settle(self, seat: _Seat) -> str | None:
        """Installs what has been read for it. Returns the fault, if that failed."""
        reading, seat.reading = seat.reading, None
        if reading:
            try:
                factors, seat.digest = reading.result()
            except ModelError as error:
                return str(error)
            self._install(seat.number, factors)
        return None
