"""Scores on their way from an engine to a response, which must hold up no event loop."""

import asyncio
import gc
import json
import threading

import pytest
from msgspec import msgpack

from spectre_ray.api import answers, logprobs
from spectre_ray.api.logprobs import ScoreEncoder
from spectre_ray.api.wire.completions import ChatRequest, CompletionRequest
from spectre_ray.engine.request import Logprob, Output, Score, Usage
from tests.api.test_routes import CHAT, COMPLETION
from tests.support.checkpoints import byte_tokenizer

TOKENIZER = byte_tokenizer()
A, HALF, OTHER_HALF = TOKENIZER.encode("aé").ids


def sent(output):
    return msgpack.decode(msgpack.encode(output), type=Output)


def presented(scores, is_chat=False, finish_reason="length"):
    encoder = ScoreEncoder(TOKENIZER)
    scores = [encoder.encode(score, is_chat) for score in scores]
    return sent(Output("r", [A], "a", Usage(), finish_reason, scores))


async def write(request, *outputs):
    """The body, or the first event, of a request whose first choice has these outputs."""

    async def arrivals():
        for output in outputs:
            yield 0, output

    writer = request.writer(request.jobs(b""))
    if not request.stream:
        return json.loads(await writer.whole(arrivals()))
    events = [event async for event in writer.events([], arrivals()) if event]
    return json.loads(events[0].removeprefix(b"data: "))


def test_a_completions_logprobs_are_joined_over_its_outputs():
    first = presented([Score(A, None), Score(HALF, -2.0, [Logprob(A, -1.0)])], finish_reason=None)
    second = presented([Score(OTHER_HALF, -3.0), Score(A, -0.5, [Logprob(A, -0.5)])])
    body = asyncio.run(write(CompletionRequest(**COMPLETION), first, second))
    assert body["choices"][0]["logprobs"] == {
        "tokens": ["a", r"bytes:\xc3", r"bytes:\xa9", "a"],
        "token_logprobs": [None, -2, -3, -0.5],
        "top_logprobs": [None, {"a": -1, r"bytes:\xc3": -2}, {r"bytes:\xa9": -3}, {"a": -0.5}],
        "text_offset": [0, 1, 2, 2],
    }


@pytest.mark.parametrize("stream", [False, True])
def test_a_chats_logprobs_have_each_tokens_bytes(stream):
    output = presented([Score(A, -2.0, [Logprob(HALF, -1.0)]), Score(A, -3.0)], is_chat=True)
    body = asyncio.run(write(ChatRequest(**CHAT, stream=stream), output))
    half = {"token": r"bytes:\xc3", "logprob": -1, "bytes": [0xC3]}
    assert body["choices"][0]["logprobs"]["content"] == [
        {"token": "a", "logprob": -2, "bytes": [97], "top_logprobs": [half]},
        {"token": "a", "logprob": -3, "bytes": [97], "top_logprobs": []},
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_the_event_loop_gets_turns_while_a_long_prompts_scores_are_written(monkeypatch, stream):
    output = presented([Score(A, -1.0, [Logprob(HALF, -2.0)])] * 32_000)
    written, name = [0], logprobs._name

    def counted(spelling):
        written[-1] += 1
        return name(spelling)

    async def run():
        writing = asyncio.create_task(write(CompletionRequest(**COMPLETION, stream=stream), output))
        while not writing.done():
            written.append(0)
            await asyncio.sleep(0)
        return writing.result()["choices"][0]["logprobs"]

    monkeypatch.setattr(logprobs, "_name", counted)
    assert asyncio.run(run())["text_offset"] == list(range(32_000))
    assert sum(written) == 32_000  # and none of their alternatives
    assert max(written) <= 2048


def test_alternatives_give_the_garbage_collector_nothing_to_walk():
    scores = [Score(A, -1.0, [Logprob(HALF, -2.0)] * 20)] * 1000
    frame = msgpack.encode(Output("r", [], "", Usage(), scores=scores))
    gc.collect()
    before = len(gc.get_objects())
    output = msgpack.decode(frame, type=Output)
    assert len(gc.get_objects()) - before < 2 * len(output.scores)


@pytest.mark.parametrize(("tokens", "is_inline"), [(16, True), (5000, False)])
def test_only_a_long_answer_is_written_in_a_thread(monkeypatch, tokens, is_inline):
    threads = []

    def merged(outputs):
        threads.append(threading.current_thread())
        return outputs[0]

    monkeypatch.setattr(answers, "merged", merged)
    output = Output("r", [A] * tokens, "a" * tokens, Usage(), "length")
    asyncio.run(write(ChatRequest(**CHAT), output))
    assert (threads == [threading.current_thread()]) == is_inline
