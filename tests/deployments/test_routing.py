import asyncio
from types import SimpleNamespace

from ray.serve._private.common import DeploymentHandleSource, DeploymentID, RequestMetadata
from ray.serve.request_router import PendingRequest, ReplicaID

from spectre_ray.api.job import Job
from spectre_ray.deployments.routing import LendingAwareRouter

DEPLOYMENT = DeploymentID("model", "fleet")


class Replica(SimpleNamespace):
    async def get_queue_len(self, deadline_s):
        await asyncio.sleep(0)
        return 0


def replica(name, **stats):
    details = {"node_id": "", "availability_zone": None, "multiplexed_model_ids": set()}
    return Replica(
        replica_id=ReplicaID(name, DEPLOYMENT),
        routing_stats=stats,
        max_ongoing_requests=99,
        **details,
    )


def route(replicas, calls):
    """Where Serve sends `calls` that one HTTP request makes at once."""

    async def run():
        router = LendingAwareRouter(DEPLOYMENT, DeploymentHandleSource.UNKNOWN)
        router.initialize_state()
        router.update_replicas(replicas)
        metadata = RequestMetadata(request_id="one", internal_request_id="one")
        pending = [PendingRequest([Job("Hi", 1, {})], {}, metadata) for _ in range(calls)]
        chosen = asyncio.gather(*map(router._choose_replica_for_request, pending))
        return [each.replica_id.unique_id for each in await asyncio.wait_for(chosen, 10)]

    return asyncio.run(run())


def test_every_call_of_one_http_request_is_routed():
    assert route([replica("only")], calls=3) == ["only"] * 3


def test_a_free_replica_is_chosen_over_a_lent_or_failed_one():
    replicas = [replica("lent", lent=True), replica("failed", failed=True), replica("free")]
    assert route(replicas, calls=1) == ["free"]
