"""What the two protocol ends need of a transport."""

from collections.abc import Sequence
from typing import Protocol

from spectre_ray.channel.lease import Lease
from spectre_ray.channel.messages import Message


class Port(Protocol):
    """Delivers messages on a best effort. Only frames under a current lease get through."""

    def set_leases(self, leases: Sequence[Lease]) -> None: ...

    def send(self, lease_id: str, message: Message) -> None:
        """Never blocks: past the queue's limit, the message is dropped."""

    def receive(self, timeout_s: float = 0) -> list[tuple[str, Message]]:
        """Returns what has arrived, by lease id, waiting up to `timeout_s` if nothing has."""
