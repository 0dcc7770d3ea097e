"""A soak is worth only as much as its power to fail."""

import asyncio
import json
import random

import httpx
import pytest

from spectre_ray.soak.cases import Case
from spectre_ray.soak.fleet import Holding
from spectre_ray.soak.run import _leaks
from spectre_ray.soak.users import Outcome, Temper, Users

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


def test_growth_in_memory_or_sockets_is_a_leak():
    before = {1: Holding("gateway", 200 << 20, 30)}
    assert list(_leaks(before, {1: Holding("gateway", 205 << 20, 33)})) == []
    assert list(_leaks(before, {1: Holding("gateway", 240 << 20, 90)})) == [
        "gateway grew from 200 to 240 MiB",
        "gateway went from 30 to 90 open sockets and files",
    ]
