"""A soak is worth only as much as its power to fail."""

import asyncio
import json
import random
from collections import Counter

import httpx2
import psutil
import pytest

from spectre_ray.tools import ToolError
from spectre_ray.tools.client import Server
from spectre_ray.tools.soak.clients import Case, ClientKind, Clients, Ending
from spectre_ray.tools.soak.fleet import ProcessUsage
from spectre_ray.tools.soak.run import IdleState, failures_without_faults, leaks

DONE, ERROR = "data: [DONE]\n\n", json.dumps({"error": {"message": "why"}})


def clients(*replies):
    queue = iter(replies)
    http = httpx2.AsyncClient(transport=httpx2.MockTransport(lambda _: next(queue)))
    return Clients(Server(http, "http://127.0.0.1", timeout_s=60))


def said(text):
    return json.dumps({"choices": [{"index": 0, "text": text}]})


@pytest.mark.parametrize(
    ("status", "body", "outcome"),
    [
        (200, f"data: {said('ab')}\n\ndata: {said('c')}\n\n{DONE}", Ending.RIGHT),
        (200, f"data: {said('ab')}\n\n{DONE}", Ending.WRONG),
        (200, f"data: {said('ax')}\n\ndata: {ERROR}\n\n{DONE}", Ending.WRONG),
        (200, f"data: {said('ab')}\n\ndata: {ERROR}\n\n{DONE}", Ending.ERROR),
        (200, f"data: {said('abc')}\n\n", Ending.UNCLEAR),
        (429, ERROR, Ending.REFUSED),
        (400, ERROR, Ending.UNCLEAR),
        (503, ERROR, Ending.ERROR),
        (500, "Internal Server Error", Ending.UNCLEAR),
    ],
)
def test_a_stream_is_judged_against_its_reference(status, body, outcome):
    answer = httpx2.Response(status, text=body, headers={"Content-Type": "text/event-stream"})
    users, case = clients(httpx2.Response(200, text=said("abc")), answer), Case("c", {})
    asyncio.run(users.learn_references([case]))
    assert asyncio.run(users.visit(case, ClientKind.STREAMS, random.Random(0))) is outcome


def test_a_client_that_runs_out_of_patience_has_hung_up():
    async def stalled():
        yield f"data: {said('ab')}\n\n".encode()
        await asyncio.Event().wait()

    answer = httpx2.Response(200, content=stalled(), headers={"Content-Type": "text/event-stream"})
    users, case = clients(httpx2.Response(200, text=said("abc")), answer), Case("c", {})
    asyncio.run(users.learn_references([case]))
    impatient = random.Random(31)  # whose first draw is 0.012
    assert asyncio.run(users.visit(case, ClientKind.HANGS_UP, impatient)) is Ending.HUNG_UP


def test_a_reference_that_is_refused_ends_the_soak_with_the_cause():
    users = clients(httpx2.Response(400, text=ERROR))
    with pytest.raises(ToolError, match=r"c has no reference: .*400: why"):
        asyncio.run(users.learn_references([Case("c", {})]))


def rest(right=1, errors=0, replica="a", mib=200, files=30):
    outcomes = Counter({Ending.RIGHT: right, Ending.ERROR: errors})
    return IdleState(outcomes, {replica}, {1: ProcessUsage("gateway", mib << 20, files)})


def test_a_process_holds_every_file_but_the_worker_logs_that_ray_follows(tmp_path):
    before = ProcessUsage.of(psutil.Process()).descriptors
    with (tmp_path / "worker-1.err").open("w"), (tmp_path / "other").open("w"):
        assert ProcessUsage.of(psutil.Process()).descriptors == before + 1


def test_growth_in_memory_or_sockets_is_a_leak():
    assert list(leaks(rest(), rest(mib=205, files=33))) == []
    assert list(leaks(rest(), rest(mib=240, files=90))) == [
        "gateway grew from 200 to 240 MiB",
        "gateway went from 30 to 90 open sockets and files",
    ]


def test_errors_and_lost_replicas_are_excused_only_while_there_are_faults():
    assert list(failures_without_faults(rest(errors=3), rest(right=9, errors=3))) == []
    assert list(failures_without_faults(rest(errors=3), rest(errors=5, replica="b"))) == [
        "2 request(s) failed after the faults had ended",
        "no request was answered after the faults had ended",
        "a was lost after the faults had ended",
    ]
