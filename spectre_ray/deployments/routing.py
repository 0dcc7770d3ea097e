"""Plugs `router.requests` into Serve's choice of replica."""

from collections import Counter
from typing import Any

from ray.serve.request_router import (
    FIFOMixin,
    PendingRequest,
    ReplicaID,
    RequestRouter,
    RunningReplica,
)

from spectre_ray.api.job import Job
from spectre_ray.router.requests import Candidate, rank


class LendingAwareRouter(FIFOMixin, RequestRouter):
    """FIFO, because Serve otherwise matches calls by the id of their HTTP request.

    Choices and resumed jobs share that id, and a second call under it spins the routing loop.
    """

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        prefix = b""
        if pending_request:
            pending_request.routing_context.should_backoff = True
            prefix = next((arg.prefix for arg in pending_request.args if isinstance(arg, Job)), b"")
        replicas = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        candidates = [
            Candidate(id_, self._in_flight[id_], **replica.routing_stats)
            for id_, replica in replicas.items()
        ]
        return [[replicas[candidate.id]] for candidate in rank(candidates, prefix)]

    def initialize_state(self, **_: Any) -> None:
        self._in_flight: Counter[str] = Counter()

    def on_send_request(self, replica_id: ReplicaID) -> None:
        """Unlike `on_request_routed`, this comes before the next request of a burst is routed."""
        super().on_send_request(replica_id)
        self._in_flight += Counter([replica_id.unique_id])

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self._in_flight -= Counter([replica_id.unique_id])
