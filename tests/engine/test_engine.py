"""Scheduling, caching and drafts change how a request runs, and never its answer."""

import pytest
from msgspec.structs import replace

from spectre_ray.engine.request import Request, Sampling, merged
from tests.engine.driving import advance, answers, decoding, drafts_of
from tests.kernels.passes import random_tokens
from tests.support.checkpoints import VOCAB_SIZE, write_checkpoint
from tests.support.memory_fleet import make_engine, scripted_engine

SEEDED = Sampling(temperature=0.8, seed=7)


def requests(*lengths, max_tokens=20):
    return [
        Request(f"r{i}", prompt, max_tokens, SEEDED, ignore_eos=True)
        for i, prompt in enumerate(random_tokens(*lengths))
    ]


def alone(folder, request):
    return answers(make_engine(folder), request)[request.id]


def foreseeing(tokens, right=4, wrong=0):
    """Drafts the next `right` of `tokens`, then `wrong` that differ."""

    def draft(generation):
        ahead = tokens[generation.usage.completion_tokens :][: right + wrong]
        return ahead[:right] + [(token + 1) % VOCAB_SIZE for token in ahead[right:]]

    return draft


def prefilled(engine, *started):
    for request in started:
        engine.add(request)
    while len(decoding(engine)) < len(started):
        advance(engine)
    return engine


def size(plan):
    return sum(len(row.tokens) + len(row.draft) for row in plan)


def test_a_long_prompt_is_prefilled_in_chunks_with_one_pick_at_the_end(tiny):
    (request,), plans = requests(40, max_tokens=1), []
    answer = answers(make_engine(tiny, max_batch_tokens=16), request, watch=plans.append)["r0"]

    chunks = [(row.start, len(row.tokens), row.picks) for (row,) in plans]
    assert chunks == [(0, 16, False), (16, 16, False), (32, 8, True)]
    assert answer == alone(tiny, request)


def test_decodes_drafts_and_prefill_share_one_budget(tiny):
    batch, plans = requests(3, 5, 90, 33), []
    engine = make_engine(tiny, max_batch_tokens=16)
    results = answers(engine, *batch, draft=lambda _: [5] * 9, watch=plans.append)

    assert max(map(size, plans)) == 16
    assert any(any(r.draft for r in plan) and not all(r.picks for r in plan) for plan in plans)
    for request in batch:
        assert results[request.id].tokens == alone(tiny, request).tokens


def test_every_decode_gets_its_row_even_past_the_budget():
    engine = prefilled(scripted_engine(), *requests(3, 3, 3))

    plan = engine.scheduler.plan(2, drafts_of(engine, {"r0": [5, 5]}))

    assert plan.counts.tolist() == [1, 1, 1]


def test_ragged_drafts_are_never_padded():
    engine = prefilled(scripted_engine(), *requests(3, 3, 3))
    drafts = {"r0": [5, 6, 7], "r1": [], "r2": [8]}

    plan, _ = advance(engine, lambda generation: drafts[generation.request.id])

    assert [row.draft for row in plan] == [[5, 6, 7], [], [8]]
    assert size(plan) == 7


@pytest.mark.parametrize(("kv_blocks", "lengths"), [(2, [2, 2]), (3, [2, 2]), (4, [15, 15])])
def test_drafts_within_the_stated_room_are_never_cut(kv_blocks, lengths):
    """A draft's length depends on its tokens, so a cut would bias rejection sampling."""
    engine = prefilled(scripted_engine(max_model_len=64, kv_blocks=kv_blocks), *requests(29, 29))
    drafts = drafts_of(engine, {"r0": [5] * 15, "r1": [5] * 15})

    assert drafts.counts[:2].tolist() == lengths
    assert engine.scheduler.plan(32, drafts).draft_counts.tolist() == lengths


def test_drafts_past_the_budget_lose_their_last_tokens_first():
    engine = prefilled(scripted_engine(), *requests(3, 3, 3))
    drafts = drafts_of(engine, {"r0": [5] * 9, "r1": [5], "r2": [5] * 9})

    assert engine.scheduler.draft_budget(11) == 8
    assert engine.scheduler.plan(11, drafts).draft_counts.tolist() == [4, 1, 3]


def test_no_more_than_max_running_run_and_the_rest_start_in_order():
    plans, engine = [], scripted_engine(max_running_requests=2)
    results = answers(engine, *requests(4, 4, 4, 4, 4), watch=plans.append)

    assert max(map(len, plans)) == 2
    assert list(results) == ["r0", "r1", "r2", "r3", "r4"]


@pytest.mark.parametrize("draft", [None, lambda _: [5, 6, 7]], ids=["plain", "drafted"])
def test_preemption_in_a_tiny_pool_leaves_answers_unchanged(tiny, draft):
    batch, preempted = requests(20, 25, 30, max_tokens=70), set()
    engine = make_engine(tiny, max_model_len=128, kv_blocks=4)

    def watch(_):
        preempted.update(each.request.id for each in engine.scheduler.waiting if each.was_preempted)

    results = answers(engine, *batch, draft=draft, watch=watch)

    assert preempted == {"r1", "r2"}
    assert engine.pool.used == 0
    for request in batch:
        answer, expected = results[request.id], alone(tiny, request)
        assert (answer.tokens, answer.text) == (expected.tokens, expected.text)
        assert answer.usage.cached_tokens == 0


def test_a_prompt_preempted_in_prefill_does_not_count_its_own_blocks_as_cached(tiny):
    engine = make_engine(
        tiny, max_model_len=128, kv_blocks=4, max_running_requests=2, max_batch_tokens=20
    )
    short, long = requests(29, 90, max_tokens=8)
    prefilled(engine, short).add(long)
    generation = engine.generations[long.id]
    while engine.generations:
        advance(engine)
    assert (generation.was_preempted, generation.usage.cached_tokens) == (True, 0)


@pytest.mark.parametrize(("state", "passes"), [("waiting", 0), ("prefilling", 1), ("decoding", 4)])
def test_cancelling_frees_the_kv_and_spares_the_others(tiny, state, passes):
    kept, cancelled = requests(5, 40)
    engine = prefilled(make_engine(tiny, max_batch_tokens=16), kept)
    engine.add(cancelled)
    for _ in range(passes):
        advance(engine)
    generation = engine.generations["r1"]
    assert (generation in engine.scheduler.waiting) == (state == "waiting")
    assert (generation in decoding(engine)) == (state == "decoding")

    engine.remove("r1")
    engine.remove("r1")  # a hang-up can race with the end

    assert engine.pool.used == 1
    rest = answers(engine)
    assert list(rest) == ["r0"]
    assert rest["r0"].tokens == alone(tiny, kept).tokens[1 + passes :]
    assert engine.pool.used == 0


@pytest.mark.parametrize(("salt", "cached"), [(b"", 64), (b"another key", 0)])
def test_a_prefix_hit_is_reported_skips_its_work_and_changes_nothing(tiny, salt, cached):
    (request,), engine, plans = requests(70), make_engine(tiny), []
    first = answers(engine, request)["r0"]
    second = answers(engine, replace(request, cache_salt=salt), watch=plans.append)["r0"]

    assert (first.usage.cached_tokens, second.usage.cached_tokens) == (0, cached)
    assert size(plans[0]) == 70 - cached
    assert second.tokens == first.tokens


def test_rejected_drafts_never_enter_the_prefix_cache(tiny):
    (request,) = requests(29)
    first, *rest = alone(tiny, request).tokens
    wrong = [(token + 1) % VOCAB_SIZE for token in rest[:4]]
    engine = prefilled(make_engine(tiny), request)
    (row,), (output,) = advance(engine, lambda _: wrong)  # fills the first block
    assert (row.draft, output.tokens) == (wrong, rest[:1])
    engine.remove("r0")

    for tail in (wrong, [rest[0], *wrong[1:]], rest[:4]):
        follow_up = replace(request, prompt=[*request.prompt, first, *tail])
        assert answers(engine, follow_up)["r0"] == alone(tiny, follow_up)


def test_an_answer_written_over_rejected_drafts_serves_the_next_turn_from_cache(tiny):
    (request,), engine = requests(20, max_tokens=50), make_engine(tiny)
    tokens = alone(tiny, request).tokens
    usage = answers(engine, request, draft=foreseeing(tokens, right=2, wrong=3))["r0"].usage
    follow_up = replace(request, prompt=request.prompt + tokens)
    answer = answers(engine, follow_up)["r0"]

    assert 0 < usage.accepted < usage.drafted
    assert answer.usage.cached_tokens == 64
    assert answer.tokens == alone(tiny, follow_up).tokens


def test_no_draft_is_placed_past_the_context_limit(tiny):
    (request,), plans = requests(20, max_tokens=12), []
    tokens = alone(tiny, replace(request, max_tokens=30)).tokens
    engine = make_engine(tiny, max_model_len=32, kv_blocks=1)
    answer = answers(engine, request, draft=foreseeing(tokens), watch=plans.append)["r0"]

    assert (answer.tokens, answer.finish_reason) == (tokens[:12], "length")
    assert answer.usage.accepted == answer.usage.drafted > 0
    assert max(plan[0].start + size(plan) for plan in plans) == 31


def test_an_end_token_inside_an_accepted_run_ends_the_answer_there(tiny, tmp_path):
    (request,) = requests(10)
    tokens = alone(tiny, request).tokens
    engine = make_engine(write_checkpoint(tmp_path, eos_token_id=tokens[3]))
    answer = answers(engine, replace(request, ignore_eos=False), draft=foreseeing(tokens, 6))["r0"]

    assert (answer.tokens, answer.finish_reason) == (tokens[:4], "stop")
    assert (answer.usage.completion_tokens, answer.usage.accepted) == (4, 3)


def test_a_draft_beyond_the_vocabulary_is_rejected(tiny):
    (request,) = requests(10)
    answer = answers(make_engine(tiny), request, draft=lambda _: [2**31 - 1, 5])["r0"]

    assert answer.tokens == alone(tiny, request).tokens
    assert answer.usage.drafted > answer.usage.accepted == 0


def test_another_engine_resumes_a_seeded_answer_from_any_token(tiny):
    (request,) = requests(25)
    first, second = make_engine(tiny), make_engine(tiny)
    first.add(request)
    sent = [output for _ in range(20) for output in advance(first)[1]]
    whole = merged(sent)

    for cut in range(1, 20):
        resumed = replace(request, resume=whole.tokens[:cut], cache_salt=bytes([cut]))
        rest = answers(second, resumed)["r0"]

        assert rest.tokens == whole.tokens[cut:]
        assert merged(sent[:cut]).text + rest.text == whole.text
        assert (rest.usage, rest.finish_reason) == (whole.usage, "length")
