import json

import pytest

from spectre_ray.tools.bench import stats
from spectre_ray.tools.bench.equation import (
    Costs,
    Replica,
    Rounds,
    Totals,
    predict,
    solve,
    totals_between,
)
from spectre_ray.tools.bench.errors import BenchError
from spectre_ray.tools.bench.stream import Chunk, read_reply


def event(at_s, text="", tokens=None, finish=None):
    body = {"choices": [{"delta": {"content": text}, "finish_reason": finish}]}
    if tokens is not None:
        body["usage"] = {"completion_tokens": tokens}
    return at_s, json.dumps(body).encode()


def usage(at_s, tokens, **extra):
    body = {"choices": [], "usage": {"prompt_tokens": 20, "completion_tokens": tokens}, **extra}
    return at_s, json.dumps(body).encode()


ROUNDS = [
    event(0.25, tokens=0),
    event(1.0, "a", 1),
    event(2.0, "bcde", 5),
    event(2.5, "f", 6, "length"),
    usage(9.0, 6, speculation={"drafted": 8, "accepted": 3, "rounds": 2}),
]


def test_decoding_runs_from_the_first_chunk_with_tokens_to_the_last():
    reply = read_reply(ROUNDS)
    assert reply.chunks == [Chunk(1.0, 1), Chunk(2.0, 4), Chunk(2.5, 1)]
    assert (reply.text, reply.ttft_s, reply.decode_tokens, reply.decode_s) == ("abcdef", 1, 5, 1.5)


def test_tokens_count_even_when_their_text_is_held_back():
    reply = read_reply([event(1, "a", 1), event(2, "", 3), event(3, "b", 4, "stop")])
    assert [chunk.tokens for chunk in reply.chunks] == [1, 2, 1]


def test_without_running_counts_a_chunk_is_one_token_and_end_of_text_takes_its_time():
    reply = read_reply([event(1, "a"), event(2, "b"), event(3, finish="stop"), usage(4, 3)])
    assert reply.chunks == [Chunk(1, 1), Chunk(2, 1)]
    assert (reply.decode_tokens, reply.decode_s, reply.chunk_sizes_known) == (2, 2, False)


@pytest.mark.parametrize(
    ("payloads", "message"),
    [
        ([], "no stream events"),
        ([event(1, "a")], "cut off"),
        ([event(1, "a"), (2, b'{"error": {"message": "replica died"}}')], "replica died"),
        ([(1, b"<html>")], "unreadable chunk"),
    ],
)
def test_a_broken_stream_is_a_failure(payloads, message):
    with pytest.raises(BenchError, match=message):
        read_reply(payloads)


def test_a_summary_divides_sums_rather_than_averaging_rates():
    slow = read_reply([event(3, "a", 1), event(5.5, "b", 2, "stop"), usage(6, 2)])
    summary = stats.summarise([read_reply(ROUNDS), slow], wall_s=16)
    assert summary.decode_tokens_per_s == 6 / 4
    assert summary.end_to_end_tokens_per_s == 8 / 16
    assert summary.prefill_tokens_per_s == 40 / 4
    assert summary.ttft_s.p50 == 2
    assert summary.inter_token_s.p50 == 0.25
    assert summary.longest_gap_s == 2.5
    assert summary.accepted_length == 2.5


def test_a_one_chunk_answer_has_no_decode_speed():
    summary = stats.summarise([read_reply([event(1, "a", 1, "length")])], wall_s=1)
    assert summary.decode_tokens_per_s is summary.inter_token_s is summary.accepted_length is None


def test_a_gap_is_shared_among_the_tokens_of_its_chunk():
    assert stats.token_gaps([Chunk(1, 3), Chunk(2, 2), Chunk(4, 1)]) == [0.5, 0.5, 2]


def test_percentiles_are_exact_on_a_uniform_sample():
    assert stats.percentiles(range(101)) == stats.Percentiles(50, 90, 99)


def test_chunks_of_unknown_size_give_inter_token_times_only_if_each_was_a_token():
    chunks = [event(1, "a"), event(2, "b"), event(3, "c", finish="stop")]
    single, several = (stats.summarise([read_reply([*chunks, usage(3, n)])], 3) for n in (4, 9))
    assert (single.inter_token_s.p50, several.inter_token_s) == (1, None)


@pytest.mark.parametrize(("other", "index"), [("abc", None), ("axc", 1), ("ab", 2), ("abcd", 3)])
def test_the_first_difference_includes_a_text_that_stops_early(other, index):
    assert stats.first_difference("abc", other) == index


COSTS = Costs(target_pass_s=0.5, draft_step_s=0.125, accepted_length=3, rollback_ratio=0.25)


@pytest.mark.parametrize(
    ("policy", "expected"), [("ordinary", 3), ("parallel", 5), ("hybrid", 4.8), ("auto", None)]
)
def test_each_policy_predicts_by_its_own_equation(policy, expected):
    assert predict(policy, 5, COSTS) == expected


def test_only_concurrency_one_gets_a_prediction():
    rounds = Rounds("ordinary", 5, COSTS)
    assert solve(rounds, 1, measured=1.5).measured_over_predicted == 0.5
    assert solve(rounds, 2, measured=1.5).predicted_tokens_per_s is None


def replicas(**rounds):
    return [Replica(name, "m", totals=Totals(rounds=count)) for name, count in rounds.items()]


def test_growth_is_summed_over_old_and_new_replicas():
    assert totals_between(replicas(a=5), replicas(a=7, b=4)) == Totals(rounds=6)


@pytest.mark.parametrize("after", [replicas(a=4), replicas(b=9)])
def test_a_restarted_or_lost_replica_voids_the_counters(after):
    assert totals_between(replicas(a=5), after) is None
