"""A soak is worth only as much as its power to fail."""

import asyncio
import json
import random
from collections import Counter

import httpx
import psutil
import pytest

from spectre_ray.tools.soak.cases import Case
from spectre_ray.tools.soak.fleet import Holding, SoakError
from spectre_ray.tools.soak.reckoning import Rest, leaks, unrest
from spectre_ray.tools.soak.users import Outcome, Temper, Users

DONE, ERROR = "data: [DONE]\n\n", json.dumps({"error": {"message": "why"}})


def said(text):
    return json.dumps({"choices": [{"index": 0, "text": text}]})


@pytest.mark.parametrize(
    ("status", "body", "outcome"),
    [
        (200, f"data: {said('ab')}\n\ndata: {said('c')}\n\n{DONE}", Outcome.RIGHT),
        (200, f"data: {said('ab')}\n\n{DONE}", Outcome.WRONG),
        (200, f"data: {said('ax')}\n\ndata: {ERROR}\n\n{DONE}", Outcome.WRONG),
        (200, f"data: {said('ab')}\n\ndata: {ERROR}\n\n{DONE}", Outcome.ERROR),
        (200, f"data: {said('abc')}\n\n", Outcome.UNCLEAR),
        (429, ERROR, Outcome.REFUSED),
        (400, ERROR, Outcome.UNCLEAR),
        (500, "Internal Server Error", Outcome.UNCLEAR),
    ],
)
def test_a_stream_is_judged_against_its_reference(status, body, outcome):
    replies = [httpx.Response(status, text=body), httpx.Response(200, text=said("abc"))]
    transport = httpx.MockTransport(lambda _: replies.pop())
    users, case = Users(httpx.AsyncClient(transport=transport, base_url="http://x")), Case("c", {})
    asyncio.run(users.learn_references([case]))
    assert asyncio.run(users.visit(case, Temper.STREAMS, random.Random(0))) is outcome


def test_a_reference_that_is_refused_ends_the_soak_with_the_cause():
    transport = httpx.MockTransport(lambda _: httpx.Response(400, text=ERROR))
    users = Users(httpx.AsyncClient(transport=transport, base_url="http://x"))
    with pytest.raises(SoakError, match=r"c has no reference: .*400: why"):
        asyncio.run(users.learn_references([Case("c", {})]))


def rest(right=1, errors=0, replica="a", mib=200, files=30):
    outcomes = Counter({Outcome.RIGHT: right, Outcome.ERROR: errors})
    return Rest(outcomes, {replica}, {1: Holding("gateway", mib << 20, files)})


def test_a_process_holds_every_file_but_the_worker_logs_that_ray_follows(tmp_path):
    before = Holding.of(psutil.Process()).descriptors
    with (tmp_path / "worker-1.err").open("w"), (tmp_path / "other").open("w"):
        assert Holding.of(psutil.Process()).descriptors == before + 1


def test_growth_in_memory_or_sockets_is_a_leak():
    assert list(leaks(rest(), rest(mib=205, files=33))) == []
    assert list(leaks(rest(), rest(mib=240, files=90))) == [
        "gateway grew from 200 to 240 MiB",
        "gateway went from 30 to 90 open sockets and files",
    ]


def test_errors_and_lost_replicas_are_excused_only_while_there_are_faults():
    assert list(unrest(rest(errors=3), rest(right=9, errors=3))) == []
    assert list(unrest(rest(errors=3), rest(errors=5, replica="b"))) == [
        "2 request(s) failed after the faults had ended",
        "no request was answered after the faults had ended",
        "a was lost after the faults had ended",
    ]
