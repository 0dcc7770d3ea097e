"""Scoring a prompt costs the host time for every token, so a pass takes few of them."""

from spectre_ray.engine.scheduler import MAX_SCORED_TOKENS
from tests.engine.driving import answers
from tests.support.memory_fleet import make_request, scripted_engine


def test_a_pass_scores_few_prompt_tokens_and_other_prompts_take_the_rest_of_it():
    engine = scripted_engine(max_model_len=4096, kv_blocks=1024, max_batch_tokens=2048)
    scored = [make_request(n, 1, 1000, logprobs=20, score_prompt=True) for n in range(2)]
    passes = []
    whole = answers(engine, *scored, make_request(2, 1, 3000), watch=passes.append)

    counts = [sum(len(row.tokens) for row in rows if row.request != "r2") for rows in passes]
    assert max(counts) == MAX_SCORED_TOKENS
    assert sum(len(row.tokens) for row in passes[0]) == 2048
    for request in scored:
        assert [score.token for score in whole[request.id].scores][:-1] == request.prompt
