"""Where a replica's ranks listen, and how it hears of one that is lost."""

import asyncio
from types import SimpleNamespace

import psutil
import pytest
import ray
import torch

from spectre_ray.api.access import is_loopback
from spectre_ray.deployments import followers
from spectre_ray.engine.group import Group
from tests.support.real_fleet import free_port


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


@pytest.mark.parametrize(
    ("nodes", "hosts"), [("aa", ["127.0.0.1"] * 2), ("aab", ["host-a", "host-a", "host-b"])]
)
def test_ranks_leave_loopback_only_to_reach_another_node(nodes, hosts):
    ranks = followers.ranks_at([followers.Place(n, f"host-{n}", None, 1) for n in nodes], 7000)
    assert [rank.host for rank in ranks] == hosts
    assert {rank.meeting for rank in ranks} == {(hosts[0], 7000)}


def test_ranks_on_one_node_listen_on_loopback_whatever_the_environment_says(monkeypatch):
    def listening():
        return {c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"}

    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "between-nodes")
    (rank,) = followers.ranks_at([followers.Place("a", "host-a", None, 1)], free_port())
    before = listening()
    Group(rank, torch.device("cpu"))
    opened = listening() - before
    torch.distributed.destroy_process_group()

    assert len(opened) >= 2, "the store and gloo"
    assert all(is_loopback(address.ip) for address in opened)
