"""One real fleet under `spectre serve`, as its clients see it."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from tests.fleet.served import LARGE, MODELS, SMALL, TARGET
from tests.support.real_fleet import eventually

pytestmark = pytest.mark.fleet

HELLO = [{"role": "user", "content": "Hello"}]


def test_it_says_what_it_waits_for_and_then_where_it_listens(fleet):
    assert f"Listening on {fleet.url}/v1" in fleet.output
    assert 0 < fleet.output.index("Waiting for") < fleet.output.index("Listening on")


def test_it_lists_its_models_and_their_health(fleet, client):
    assert [model.id for model in client.models.list()] == MODELS
    for path in ("/health", "/health/live", "/health/org/large", "/v1/models/org/large"):
        assert fleet.http.get(path).status_code == 200
    assert fleet.http.get("/health/other").status_code == 404


@pytest.mark.parametrize("policy", ["auto", "ordinary", "parallel", "hybrid"])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.8, "top_p": 0.9, "seed": 7}])
def test_speculation_leaves_the_answer_unchanged(fleet, policy, sampling):
    fleet.change("policy", model=LARGE, policy=policy)
    eventually(lambda: fleet.replica(LARGE)["policy"] == policy)
    plain = fleet.complete(LARGE, max_tokens=300, speculation=False, **sampling)
    fast = fleet.complete(LARGE, max_tokens=300, **sampling)

    assert fast["choices"] == plain["choices"]
    assert set(plain["speculation"].values()) == {0}
    if policy == "auto":  # it may rightly spurn a drafter of half the size, but not a repetition
        fast = fleet.complete(LARGE, max_tokens=300, logit_bias={"70": 100}, **sampling)
        assert len(set(fast["choices"][0]["text"])) == 1
        assert fast["speculation"]["accepted"] + fast["speculation"]["copied_accepted"] > 0
    else:
        assert fast["speculation"]["accepted"] > 0


def test_the_status_describes_the_pairing(fleet):
    fleet.complete(LARGE, max_tokens=300)
    (pairing,) = eventually(lambda: [each for each in fleet.pairings(LARGE) if each["r_star"]])
    assert pairing["target"] == fleet.replica(LARGE)["id"]
    assert pairing["drafter"] == fleet.replica(SMALL)["id"]
    assert (pairing["transport"], pairing["gamma"]) == ("ipc", 5)
    assert 1 < pairing["accepted_length"] <= 5
    assert 0 <= pairing["rollback_ratio"] <= 1


def test_a_streamed_chat_joins_to_the_whole_one(client):
    ask = {"model": LARGE, "messages": HELLO, "seed": 3, "max_completion_tokens": 80}
    whole = client.chat.completions.create(**ask)
    *chunks, last = client.chat.completions.create(
        **ask, stream=True, stream_options={"include_usage": True}
    )

    text = "".join(chunk.choices[0].delta.content for chunk in chunks)
    assert text == whole.choices[0].message.content != ""
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason
    assert last.choices == []
    assert last.usage.completion_tokens == whole.usage.completion_tokens
    assert set(last.speculation) == {"drafted", "accepted", "rounds", "copied", "copied_accepted"}


def test_a_prefix_is_reused_only_under_the_same_salt(fleet):
    def cached(salt):
        usage = fleet.complete(LARGE, prompt="x" * 100, max_tokens=1, cache_salt=salt)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached("a"), cached("a"), cached("b")] == [0, 96, 0]


def test_an_unknown_model_is_a_404_that_lists_the_known(client):
    with pytest.raises(openai.NotFoundError, match="org/large, small"):
        client.chat.completions.create(model="huge", messages=HELLO)


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_too_long_is_a_400_with_both_numbers(client, stream):
    with pytest.raises(openai.BadRequestError, match=r"4096.*5000") as refusal:
        client.completions.create(model=SMALL, prompt="x" * 5000, stream=stream)
    assert refusal.value.code == "context_length_exceeded"


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_frees_target_and_drafter(fleet, stream):
    before = fleet.replica(TARGET)["totals"]["rows"]
    body = {"model": TARGET, "prompt": "x", "max_tokens": 4000, "stream": stream}

    def hang_up(_):
        patience = httpx.Timeout(30, read=1.5)
        with (
            contextlib.suppress(httpx.ReadTimeout),
            fleet.http.stream("POST", "/v1/completions", json=body, timeout=patience) as reply,
        ):
            for _ in zip(reply.iter_lines(), range(20), strict=False):
                pass

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(hang_up, range(4)))
    eventually(lambda: fleet.is_idle() and fleet.replica(TARGET)["totals"]["rows"] > before)
    rows_to_finish = 4 * 4000 / 5
    assert fleet.replica(TARGET)["totals"]["rows"] - before < rows_to_finish / 2


def test_overload_gets_429s_and_the_admitted_finish(fleet):
    body = {"model": TARGET, "prompt": "x", "max_tokens": 200, "speculation": False}
    with ThreadPoolExecutor(12) as pool:
        replies = list(pool.map(lambda _: fleet.http.post("/v1/completions", json=body), range(12)))

    assert {reply.status_code for reply in replies} == {200, 429}
    for reply in replies:
        if reply.is_success:
            assert reply.json()["usage"]["completion_tokens"] == 200
        else:
            assert reply.headers["Retry-After"]


def test_the_commands_pause_and_resume_speculation(fleet):
    assert json.loads(fleet.spectre("pause"))["paused"]
    eventually(lambda: not fleet.pairings())
    eventually(lambda: fleet.replica(LARGE)["policy"] == "off")
    assert fleet.complete(LARGE)["speculation"]["rounds"] == 0
    assert fleet.replica(LARGE)["unpaired_reason"] == "speculation is paused"

    fleet.spectre("resume")
    eventually(lambda: fleet.complete(LARGE)["speculation"]["accepted"])
