"""A target and its drafter in one process, taking turns on one device."""

import time
from collections.abc import Callable, Sequence
from functools import partial

from spectre_ray.channel.lease import Lease
from spectre_ray.channel.messages import Message
from spectre_ray.engine.engine import Engine
from spectre_ray.engine.request import Output
from spectre_ray.speculation.settings import Borrowing, Lending
from spectre_ray.worker.commands import Assign
from spectre_ray.worker.worker import Worker

_Inbox = list[tuple[str, Message]]


class _Port:
    def __init__(
        self, inbox: _Inbox, outbox: _Inbox, meanwhile: Callable[[], None] = lambda: None
    ) -> None:
        self._inbox, self._outbox, self._meanwhile = inbox, outbox, meanwhile

    def set_leases(self, leases: Sequence[Lease]) -> None:
        pass

    def send(self, lease_id: str, message: Message) -> None:
        self._outbox.append((lease_id, message))

    def receive(self, timeout_s: float = 0) -> _Inbox:
        self._meanwhile()
        messages, self._inbox[:] = list(self._inbox), []
        return messages


class LocalPair:
    """The drafter works whenever the target listens for it."""

    def __init__(self, target: Engine, drafter: Engine | None, borrowing: Borrowing) -> None:
        asks: _Inbox = []
        replies: _Inbox = []
        self.engine = target
        self._outputs: list[Output] = []
        worker = partial(
            Worker,
            borrowing=borrowing,
            lending=Lending(),
            target_port=_Port(replies, asks, self.draft),
            drafter_port=_Port([], []),
            clock=time.monotonic,
            emit=self._outputs.extend,
        )
        self._target = worker(target)
        self._drafter = drafter and worker(drafter, drafter_port=_Port(asks, replies))
        if self._drafter:
            window = self._drafter.engine.limits.max_model_len
            leases = (Lease("", "target", "drafter", "ipc", "", "", window, shares_cores=True),)
            self._drafter.obey(Assign(borrowing.policy, (), leases))
            self._target.obey(Assign(borrowing.policy, leases, ()))

    def round(self) -> list[Output]:
        """On a GPU, the outputs are the last round's. With no request, it closes the sessions."""
        self._target.turn()
        outputs, self._outputs[:] = list(self._outputs), []
        return outputs

    def draft(self) -> None:
        if self._drafter:
            self._drafter.drafter.listen()
            while self._drafter.has_work:
                self._drafter.turn()
