"""A replica hears of a rank that is lost, with the cause."""

import asyncio
from types import SimpleNamespace

import pytest
import ray

from spectre_ray.deployments import followers


async def freeze(*_):
    await asyncio.Event().wait()


async def die(*_):
    raise ray.exceptions.RayError("its node is gone\nand much else")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(freeze, "rank 1 has not answered"), (die, "rank 1 failed: its node is gone")],
)
def test_a_lost_rank_fails_its_replica(monkeypatch, fault, cause):
    monkeypatch.setattr(followers, "_PING_TIMEOUT_S", 0.01)
    method = SimpleNamespace(remote=fault)
    group = followers.Followers.__new__(followers.Followers)
    group._actors = [SimpleNamespace(follow=method, ping=method)]
    group._ranks, group._tasks = [None, None], []

    async def scenario():
        causes = asyncio.Queue()
        group.start(None, None, causes.put_nowait)
        group.watch(causes.put_nowait)
        return await causes.get()

    assert asyncio.run(scenario()).startswith(cause)
