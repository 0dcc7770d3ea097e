"""One real fleet under `spectre serve`, as its clients see it."""

import contextlib
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import pytest

from tests.support.real_fleet import Served, eventually

pytestmark = pytest.mark.fleet

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, steady):
    large = {"name": "org/large", "source": steady["target"], "threads": 1}
    large |= {"speculation": {"policy": "hybrid"}}  # which drafts whatever it costs
    small = {"name": "small", "source": steady["drafter"], "threads": 1}
    small |= {"max_running_requests": 2, "max_queued_requests": 1}
    with Served(tmp_path_factory.mktemp("serving"), {"models": [large, small]}) as fleet:
        fleet.wait_until_healthy()
        yield fleet


@pytest.fixture(autouse=True)
def _at_rest(fleet):
    eventually(lambda: fleet.is_idle() and fleet.drafters("org/large") == {"small"})


@pytest.fixture
def client(fleet):
    with openai.OpenAI(base_url=f"{fleet.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def test_it_says_what_it_waits_for_and_then_where_it_listens(fleet):
    eventually(lambda: f"Listening on {fleet.url}/v1" in fleet.output)
    assert 0 < fleet.output.index("Waiting for") < fleet.output.index("Listening on")


def test_it_lists_its_models_and_their_health(fleet, client):
    assert [model.id for model in client.models.list()] == ["org/large", "small"]
    for path in ("/health", "/health/live", "/health/org/large", "/v1/models/org/large"):
        assert fleet.http.get(path).status_code == 200
    assert fleet.http.get("/health/other").status_code == 404


@pytest.mark.parametrize("policy", ["auto", "ordinary", "parallel", "hybrid"])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.8, "top_p": 0.9, "seed": 7}])
def test_speculation_leaves_the_answer_unchanged(fleet, policy, sampling):
    fleet.change("policy", model="org/large", policy=policy)
    eventually(lambda: fleet.replica("org/large")["policy"] == policy)
    plain = fleet.complete("org/large", max_tokens=300, speculation=False, **sampling)
    fast = fleet.complete("org/large", max_tokens=300, **sampling)

    assert fast["choices"] == plain["choices"]
    assert set(plain["speculation"].values()) == {0}
    counts = fast["speculation"]
    if policy != "auto":
        assert counts["accepted"] > 0
    elif not sampling:  # it may rightly spurn a drafter of half the size, but greedy text repeats
        assert counts["accepted"] + counts["copied_accepted"] > 0


def test_the_status_describes_the_pairing(fleet):
    fleet.complete("org/large", max_tokens=300)
    (pairing,) = eventually(lambda: [each for each in fleet.pairings() if each["r_star"]])
    assert pairing["target"] == fleet.replica("org/large")["id"]
    assert pairing["drafter"] == fleet.replica("small")["id"]
    assert (pairing["transport"], pairing["gamma"]) == ("ipc", 5)
    assert 1 < pairing["accepted_length"] <= 5
    assert 0 <= pairing["rollback_ratio"] <= 1


def test_a_streamed_chat_joins_to_the_whole_one(client):
    ask = {"model": "org/large", "messages": HELLO, "seed": 3, "max_completion_tokens": 80}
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
        usage = fleet.complete("org/large", prompt="x" * 100, max_tokens=1, cache_salt=salt)[
            "usage"
        ]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached("a"), cached("a"), cached("b")] == [0, 96, 0]


def test_an_unknown_model_is_a_404_that_lists_the_known(client):
    with pytest.raises(openai.NotFoundError, match="org/large, small"):
        client.chat.completions.create(model="huge", messages=HELLO)


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_too_long_is_a_400_with_both_numbers(client, stream):
    with pytest.raises(openai.BadRequestError, match=r"4096.*5000") as refusal:
        client.completions.create(model="small", prompt="x" * 5000, stream=stream)
    assert refusal.value.code == "context_length_exceeded"


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_frees_target_and_drafter(fleet, stream):
    before = fleet.replica("org/large")["totals"]["rows"]
    body = {"model": "org/large", "prompt": "x", "max_tokens": 4000, "ignore_eos": True}

    def hang_up(_):
        with contextlib.suppress(httpx.ReadTimeout):
            url, patience = f"{fleet.url}/v1/completions", httpx.Timeout(30, read=1.5)
            with httpx.stream(
                "POST", url, json=body | {"stream": stream}, timeout=patience
            ) as reply:
                for _ in zip(reply.iter_lines(), range(20), strict=False):
                    pass

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(hang_up, range(16)))
    eventually(lambda: fleet.is_idle() and fleet.replica("org/large")["totals"]["rows"] > before)
    rows_to_finish = 16 * 4000 / 5
    assert fleet.replica("org/large")["totals"]["rows"] - before < rows_to_finish / 2


def test_overload_gets_429s_and_the_admitted_finish(fleet):
    body = {"model": "small", "prompt": "x", "max_tokens": 2000, "ignore_eos": True}
    with ThreadPoolExecutor(12) as pool:
        replies = list(pool.map(lambda _: fleet.http.post("/v1/completions", json=body), range(12)))

    assert {reply.status_code for reply in replies} == {200, 429}
    for reply in replies:
        if reply.is_success:
            assert reply.json()["usage"]["completion_tokens"] == 2000
        else:
            assert reply.headers["Retry-After"]


def spectre(fleet, *arguments):
    command = [Path(sys.executable).with_name("spectre"), *arguments, "--url", fleet.url]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_the_commands_pause_and_resume_speculation(fleet):
    assert json.loads(spectre(fleet, "pause"))["paused"]
    eventually(lambda: not fleet.pairings())
    eventually(lambda: fleet.replica("org/large")["policy"] == "off")
    assert fleet.complete("org/large")["speculation"]["rounds"] == 0
    assert fleet.replica("org/large")["unpaired_reason"] == "speculation is paused"

    spectre(fleet, "resume")
    eventually(lambda: fleet.complete("org/large")["speculation"]["accepted"])


def test_the_benchmark_runs_against_it(fleet, tmp_path):
    table = spectre(
        fleet, "bench", "--limit", "2", "--policy", "hybrid", "--json", tmp_path / "run.json"
    )
    assert "identical" in table
    assert "equation" in table
    assert json.loads((tmp_path / "run.json").read_text())["format_version"] == 2
