"""A target and its drafter in one process, taking turns on one device."""

import time
from collections.abc import Callable, Sequence

from spectre_ray.channel.lease import Lease
from spectre_ray.channel.messages import Message
from spectre_ray.engine.engine import Engine
from spectre_ray.speculation.drafter import Drafter
from spectre_ray.speculation.settings import Borrowing, Lending
from spectre_ray.speculation.target import Target

_Inbox = list[tuple[str, Message]]


class _Port:
    def __init__(self, inbox: _Inbox, outbox: _Inbox, meanwhile: Callable[[], None]) -> None:
        self._inbox, self._outbox, self._meanwhile = inbox, outbox, meanwhile

    def set_leases(self, leases: Sequence[Lease]) -> None:
        pass

    def send(self, lease_id: str, message: Message) -> None:
        self._outbox.append((lease_id, message))

    def receive(self, timeout_s: float = 0) -> _Inbox:
        self._meanwhile()
        messages, self._inbox[:] = list(self._inbox), []
        return messages


class Pair:
    """The drafter works whenever the target listens for it."""

    def __init__(self, target: Engine, drafter: Engine | None, borrowing: Borrowing) -> None:
        asks: _Inbox = []
        replies: _Inbox = []
        self.engine = target
        self.target = Target(target, _Port(replies, asks, self.draft), borrowing, time.monotonic)
        self._drafter = None
        if drafter:
            window = drafter.limits.max_model_len
            lease = Lease("", "target", "drafter", "ipc", "", "", window, shares_cores=True)
            port = _Port(asks, replies, lambda: None)
            self._drafter = Drafter(drafter, port, Lending(), time.monotonic)
            self._drafter.set_leases([lease])
            self.target.remote.set_leases([lease])

    def draft(self) -> None:
        if self._drafter:
            self._drafter.listen()
            while self._drafter.has_work:
                self._drafter.step()
