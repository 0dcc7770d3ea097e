import json

import pytest

from spectre_ray.tools import ToolError
from spectre_ray.tools.completions import Chunk, read_completion, summarise, token_gaps


def event(at_s, text="", tokens=None, finish=None):
    body = {"choices": [{"delta": {"content": text}, "finish_reason": finish}]}
    if tokens is not None:
        body["usage"] = {"completion_tokens": tokens}
    return at_s, json.dumps(body)


def usage(at_s, tokens, **extra):
    body = {"choices": [], "usage": {"prompt_tokens": 20, "completion_tokens": tokens}, **extra}
    return at_s, json.dumps(body)


ROUNDS = [
    event(0.25, tokens=0),
    event(1.0, "a", 1),
    event(2.0, "bcde", 5),
    event(2.5, "f", 6, "length"),
    usage(9.0, 6, speculation={"drafted": 8, "accepted": 3, "rounds": 2}),
]


def test_decoding_runs_from_the_first_chunk_with_tokens_to_the_last():
    reply = read_completion(ROUNDS)
    assert reply.chunks == [Chunk(1.0, 1), Chunk(2.0, 4), Chunk(2.5, 1)]
    assert (reply.text, reply.ttft_s, reply.decode_tokens, reply.decode_s) == ("abcdef", 1, 5, 1.5)


def test_tokens_count_even_when_their_text_is_held_back():
    reply = read_completion([event(1, "a", 1), event(2, "", 3), event(3, "b", 4, "stop")])
    assert [chunk.tokens for chunk in reply.chunks] == [1, 2, 1]


def test_without_running_counts_a_chunk_is_one_token_and_end_of_text_takes_its_time():
    reply = read_completion([event(1, "a"), event(2, "b"), event(3, finish="stop"), usage(4, 3)])
    assert reply.chunks == [Chunk(1, 1), Chunk(2, 1)]
    assert (reply.decode_tokens, reply.decode_s, reply.chunk_sizes_known) == (2, 2, False)


@pytest.mark.parametrize(
    ("payloads", "message"),
    [
        ([], "no stream events"),
        ([event(1, "a")], "cut off"),
        ([event(1, "a"), (2, '{"error": {"message": "replica died"}}')], "replica died"),
        ([(1, "<html>")], "unreadable chunk"),
    ],
)
def test_a_broken_stream_is_a_failure(payloads, message):
    with pytest.raises(ToolError, match=message):
        read_completion(payloads)


def test_a_summary_divides_sums_rather_than_averaging_rates():
    slow = read_completion([event(3, "a", 1), event(5.5, "b", 2, "stop"), usage(6, 2)])
    summary = summarise([read_completion(ROUNDS), slow], wall_s=16)
    assert summary.decode_tokens_per_s == 6 / 4
    assert summary.end_to_end_tokens_per_s == 8 / 16
    assert summary.prefill_tokens_per_s == 40 / 4
    assert summary.ttft_s.p50 == 2
    assert summary.inter_token_s.p50 == 0.25
    assert summary.longest_gap_s == 2.5
    assert summary.accepted_length == 2.5


def test_a_one_chunk_answer_has_no_decode_speed():
    summary = summarise([read_completion([event(1, "a", 1, "length")])], wall_s=1)
    assert summary.decode_tokens_per_s is summary.inter_token_s is summary.accepted_length is None


def test_a_gap_is_shared_among_the_tokens_of_its_chunk():
    assert token_gaps([Chunk(1, 3), Chunk(2, 2), Chunk(4, 1)]) == [0.5, 0.5, 2]


def test_chunks_of_unknown_size_give_inter_token_times_only_if_each_was_a_token():
    chunks = [event(1, "a"), event(2, "b"), event(3, "c", finish="stop")]
    single, several = (summarise([read_completion([*chunks, usage(3, n)])], 3) for n in (4, 9))
    assert (single.inter_token_s.p50, several.inter_token_s) == (1, None)
