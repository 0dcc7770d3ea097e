"""Which adapters are in memory. A request waits here until its adapter has a LoRA slot."""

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
class _LoraSlot:
    number: int
    reading: "Future[AdapterWeights] | None"
    digest: bytes = b""
    users: set[Generation] = field(default_factory=set)


class LoraSlots:
    """The adapter that was used longest ago gives up its slot, once no request needs it.

    No request passes one whose turn it is, so busy adapters cannot keep another out for ever.
    """

    def __init__(
        self,
        count: int,
        read: Callable[[str], "AdapterWeights"],
        install: Callable[[int, Sequence[Floats]], None],
    ) -> None:
        self._queue = FairQueue()
        self._loading: list[Generation] = []  # while their adapter is read
        self._unstarted: set[Generation] = set()  # users that are not yet in the batch
        self._count, self._read, self._install = count, read, install
        self._slots: dict[_Key, _LoraSlot] = {}  # the least recently asked for first
        self._blocked_at: tuple[int, int] | None = None  # none once a request or a slot changes
        self._thread = ThreadPoolExecutor(1, "adapters")

    @property
    def waiting(self) -> int:
        return len(self._queue) + len(self._loading)

    def add(self, generation: Generation) -> None:
        self._queue.add(generation)
        self._blocked_at = None

    def release(self, generation: Generation) -> bool:
        """Says whether it was still waiting."""
        slot, self._blocked_at = self._slots.get(_key(generation)), None
        self._unstarted.discard(generation)
        if slot and generation in slot.users:
            slot.users.remove(generation)
            if was_waiting := generation in self._loading:
                self._loading.remove(generation)
        elif was_waiting := generation in self._queue:
            self._queue.remove(generation)
        return was_waiting

    def collect(self, room: int, patience_s: float) -> Iterator[tuple[Generation, str | None]]:
        """The requests that wait no longer, each with its fault if any. Never during a pass.

        The batch has `room` for that many more.
        """
        self._unstarted = {each for each in self._unstarted if each.slot is None}
        if self._blocked_at != (room, len(self._unstarted)):
            self._assign(room)
            self._blocked_at = room, len(self._unstarted)
        for key, slot in list(self._slots.items()):
            if slot.reading and not wait([slot.reading], patience_s).done:
                continue
            if fault := self._settle(slot):
                del self._slots[key]
            for generation in [each for each in self._loading if each in slot.users]:
                self._loading.remove(generation)
                generation.lora_slot, generation.adapter_digest = slot.number, slot.digest
                yield generation, fault

    def _assign(self, room: int) -> None:
        """Only to requests that are next for the batch, or one backlog would hold every slot."""
        users = [user for slot in self._slots.values() for user in slot.users]
        unstarted = Counter(user.request.tenant for user in self._unstarted)
        while True:
            supplied = {tenant for tenant, count in unstarted.items() if count > room}
            generation = self._queue.first(users, but_for=supplied)
            if not (generation and self._claim(generation)):
                return
            self._queue.take(generation)
            self._loading.append(generation)
            self._unstarted.add(generation)
            users.append(generation)
            unstarted[generation.request.tenant] += 1

    def _claim(self, generation: Generation) -> bool:
        wanted, slots = _key(generation), self._slots
        if not (slot := slots.pop(wanted, None)):
            if len(slots) == self._count:
                idle = (key for key, each in slots.items() if not (each.users or each.reading))
                if (oldest := next(idle, None)) is None:
                    return False
                del slots[oldest]
            number = min({*range(1, self._count + 1)} - {each.number for each in slots.values()})
            slot = _LoraSlot(number, self._thread.submit(self._read, wanted[0]))
        slots[wanted] = slot
        slot.users.add(generation)
        return True

    def _settle(self, slot: _LoraSlot) -> str | None:
        """Installs what has been read for it. Returns the fault, if that failed."""
        reading, slot.reading = slot.reading, None
        if reading:
            self._blocked_at = None
            try:
                factors, slot.digest = reading.result()
            except Exception as error:  # whatever it is, the other requests can go on
                return str(error) or type(error).__name__
            self._install(slot.number, factors)
        return None


def _key(generation: Generation) -> _Key:
    return generation.request.adapter or "", generation.request.adapter_stamp
