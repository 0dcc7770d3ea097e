"""Limits and stop rules hold at every position of a pass, whatever the drafter sends."""

import pytest
from msgspec.structs import replace

from spectre_ray.channel.messages import Ask, Reply
from spectre_ray.controller.policy import Policy
from spectre_ray.engine.request import Sampling
from spectre_ray.engine.slots import blocks_for
from spectre_ray.speculation.settings import Verification
from tests.support.checkpoints import VOCAB_SIZE, byte_tokenizer, write_checkpoint
from tests.support.memory_fleet import make_engine, make_request, paired, plain, scripted_engine

PRINTABLE = range(3, 97)
MID_RUN = 8  # the twin's second run holds this token and more after it, under every policy


@pytest.fixture(params=[Policy.ORDINARY, Policy.PARALLEL, Policy.HYBRID])
def policy(request):
    return request.param


@pytest.fixture(params=["tiny", "poor"])
def drafter(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def serve(tiny, drafter, policy):
    """Runs requests, and checks that the twin's drafts were accepted and poor ones were not."""

    def serve(*requests, target=tiny, window=256, draft_step_s=0.01, **limits):
        engines = make_engine(target, **limits), make_engine(drafter, max_model_len=window)
        fleet, node, _ = paired(*engines, policy=policy, draft_step_s=draft_step_s)
        node.submit(*requests)
        fleet.run()
        totals = node.status.totals
        if drafter == tiny:
            assert totals.accepted > 0
        else:
            assert totals.draft_steps > 0
            assert totals.rollbacks > totals.rows / 2
        return fleet

    return serve


def request_whose_answer(expected, suits):
    candidates = (make_request(0, 20, sampling=Sampling(1.0, seed=seed)) for seed in range(500))
    return next((each, answer) for each in candidates if suits((answer := expected(each)).tokens))


@pytest.fixture(scope="module")
def ending(expected, tmp_path_factory):
    """A target whose end-of-sequence is token `MID_RUN` of the answer to this request."""
    request, answer = request_whose_answer(expected, lambda t: t.index(t[MID_RUN]) == MID_RUN)
    folder = tmp_path_factory.mktemp("ending")
    write_checkpoint(folder, eos_token_id=answer.tokens[MID_RUN])
    return folder, replace(request, ignore_eos=False), answer.tokens


@pytest.fixture(scope="module")
def legible(expected):
    return request_whose_answer(
        expected, lambda tokens: all(token in PRINTABLE for token in tokens[5 : MID_RUN + 1])
    )


def test_end_of_sequence_in_mid_run_ends_the_answer_there(serve, ending, drafter, tiny):
    target, request, tokens = ending
    answer = serve(request, target=target).answer("r0")

    assert (answer.tokens, answer.finish_reason) == (tokens[: MID_RUN + 1], "stop")
    assert answer.usage.completion_tokens == MID_RUN + 1
    if drafter == tiny:
        assert answer.usage.accepted < answer.usage.drafted  # the rest of the run is not counted


def test_max_tokens_wins_over_an_end_of_sequence_just_past_it(serve, ending):
    target, request, tokens = ending
    answer = serve(replace(request, max_tokens=MID_RUN), target=target).answer("r0")
    assert (answer.tokens, answer.finish_reason) == (tokens[:MID_RUN], "length")


@pytest.mark.parametrize("first", [MID_RUN - 1, 5], ids=["within a run", "across two rounds"])
def test_no_part_of_a_stop_string_is_streamed(serve, legible, first):
    request, whole = legible
    stop = byte_tokenizer().decode(whole.tokens[first : MID_RUN + 1])
    answer = serve(replace(request, stop=(stop,))).answer("r0")

    assert answer.text == whole.text[: whole.text.index(stop)]
    assert (answer.tokens, answer.finish_reason) == (whole.tokens[: MID_RUN + 1], "stop")


def test_no_draft_is_placed_past_the_context_limit(serve, expected):
    request = make_request(prompt_tokens=10, max_tokens=54)
    fleet = serve(request, max_model_len=64, kv_blocks=blocks_for(64))

    answer = fleet.answer("r0")
    assert (answer.tokens, answer.finish_reason) == (expected(request).tokens, "length")
    ends = [(a.bases + a.committed + a.assumed + a.counts).max() for a in fleet.messages(Ask)]
    assert max(ends) == 63


def test_a_drafter_whose_window_is_shorter_than_the_prompt_still_serves(serve, expected):
    request = make_request(0, 30, prompt_tokens=140, sampling=Sampling(1.5, seed=1))
    assert serve(request, window=128).answer("r0").tokens == expected(request).tokens


def test_a_seed_gives_the_same_text_under_any_load(serve, expected):
    request = make_request(max_tokens=30, sampling=Sampling(0.8, seed=7))
    crowd = [make_request(n, 10 + 3 * n, 9 * n, sampling=Sampling(1, seed=n)) for n in range(1, 5)]
    alone, crowded = serve(request).answer("r0"), serve(*crowd, request).answer("r0")
    assert alone.text == crowded.text == expected(request).text


def test_a_drafter_slower_than_the_target_changes_no_token(serve, expected):
    request = make_request(max_tokens=30)
    fleet = serve(request, draft_step_s=0.04)  # a look-ahead takes two passes
    assert fleet.answer("r0").tokens == expected(request).tokens


@pytest.fixture(scope="module")
def padded(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("padded"), vocab_size=VOCAB_SIZE + 61)


@pytest.mark.parametrize("verification", list(Verification))
@pytest.mark.parametrize("larger", ["target", "drafter"])
def test_embedding_tables_padded_to_different_sizes_pair(
    tiny, padded, larger, policy, verification
):
    target, drafter = (padded, tiny) if larger == "target" else (tiny, padded)
    # Sampled, so that proposals travel, yet with one possible answer under either verification.
    request = make_request(sampling=Sampling(1.0, top_k=1))
    fleet, node, _ = paired(
        make_engine(target), make_engine(drafter), policy=policy, verification=verification
    )
    node.submit(request)
    fleet.run()

    answer = fleet.answer("r0")
    assert answer.tokens == plain(make_engine(target), request).tokens
    assert 0 < answer.usage.accepted < answer.usage.drafted
    if larger == "target":
        crossed = [token for ask in fleet.messages(Ask) for token in ask.tokens]
    else:
        crossed = [token for plan in node.plans for row in plan for token in row.draft]
    assert max(crossed) >= VOCAB_SIZE
    proposed = any(reply.proposals for reply in fleet.messages(Reply))
    assert proposed == (verification is Verification.REJECTION)


def test_a_request_that_declines_speculation_never_reaches_the_drafter(policy):
    fleet, target, _ = paired(scripted_engine(), scripted_engine(), policy=policy)
    request = make_request(speculation=False)
    target.submit(request)
    fleet.run()
    assert fleet.answer("r0").tokens == plain(scripted_engine(), request).tokens
    assert (fleet.sent, fleet.answer("r0").usage.drafted) == ([], 0)

    target.submit(make_request(1, speculation=False), make_request(2))
    fleet.run()
    assert fleet.answer("r1").usage.drafted == 0 < fleet.answer("r2").usage.accepted


def test_the_off_policy_sends_nothing():
    fleet, target, _ = paired(scripted_engine(), scripted_engine(), policy=Policy.OFF)
    target.submit(make_request())
    fleet.run()
    assert fleet.sent == []
