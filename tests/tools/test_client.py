"""The tools' client against the product's real routes, over a socket."""

import asyncio
import random

import pytest

from spectre_ray.tools.client import StatusError, connect
from spectre_ray.tools.soak.clients import Case, ClientKind, Clients, Ending
from tests.support.local_model import LocalModel, listening

TEXT = "one\u2028two\r\nthree 日本"


@pytest.fixture(scope="module")
def ask(tiny):
    async def connected(url, work):
        async with connect(url, 60, None) as server:
            return await work(server)

    with listening(LocalModel(tiny, TEXT).app) as url:
        yield lambda work: asyncio.run(connected(url, work))


def test_a_stream_gives_its_text_and_the_tokens_of_each_chunk(ask):
    body = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
    reply = ask(lambda server: server.chat(body))
    assert (reply.text, reply.finish_reason, reply.chunk_sizes_known) == (TEXT, "stop", True)
    assert sum(chunk.tokens for chunk in reply.chunks) == len(TEXT.encode()) + 1


def test_a_refusal_has_its_status_and_the_servers_message(ask):
    with pytest.raises(StatusError, match=r"answered 404: .*other"):
        ask(
            lambda server: server.chat(
                {"model": "other", "messages": [{"role": "user", "content": "a"}]}
            )
        )


@pytest.mark.parametrize("kind", [ClientKind.WAITS, ClientKind.STREAMS, ClientKind.READS_SLOWLY])
def test_a_soaks_client_finds_the_reference_again(ask, kind):
    async def visit(server):
        clients, case = Clients(server), Case("c", {"model": "m", "prompt": "a", "max_tokens": 9})
        await clients.learn_references([case])
        return await clients.visit(case, kind, random.Random(0))

    assert ask(visit) is Ending.RIGHT
