"""Where a request goes on after a loss, and how many replicas it can cost."""

import asyncio
from types import SimpleNamespace

import openai
import pytest

from spectre_ray.api import resuming
from spectre_ray.api.backend import ReplicaLostError
from spectre_ray.api.job import Dialect, Taken
from spectre_ray.config.schema import ModelConfig
from spectre_ray.deployments.replica import ModelReplica
from spectre_ray.engine.request import Output, Request, Usage
from tests.api.test_routes import COMPLETION, Script, events, serve


@pytest.fixture(autouse=True)
def _no_pause(monkeypatch):
    monkeypatch.setattr(resuming, "_RETRY_PAUSE_S", 0)


class Doomed(Script):
    """Jobs that start before any loss share a replica, and each later one reaches its own.

    Every replica dies after so many tokens.
    """

    def __init__(self, tokens=0):
        super().__init__()
        self.replicas, self._tokens, self._has_lost = set(), tokens, False

    async def attempt(self, model, job):
        self.jobs.append(job)
        self.replicas.add(replica := str(len(self.jobs)) if self._has_lost else "first")
        yield Taken("", [], "", Usage(2), replica=replica)
        for _ in range(self._tokens):
            yield Output("", [5], "a", Usage(2, completion_tokens=len(job.resume) + 1))
        await asyncio.sleep(0.01)
        self._has_lost = True
        raise ReplicaLostError("gone")


def fail_through_the_sdk(fleet, resume_timeout_s=30, **fields):
    """With its default retries."""
    http = serve(fleet, resume_timeout_s=resume_timeout_s)
    client = openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="none", http_client=http)
    with pytest.raises(openai.InternalServerError) as failure:
        client.post("/completions", body=COMPLETION | fields, cast_to=object)
    return failure.value.status_code


@pytest.mark.parametrize("tokens", [0, 1], ids=["in prefill", "in decoding"])
@pytest.mark.parametrize("fields", [{}, {"n": 20}, {"prompt": list("abcdefgh")}], ids=str)
def test_a_request_that_kills_each_replica_loses_three(tokens, fields):
    fleet = Doomed(tokens)
    assert fail_through_the_sdk(fleet, **fields) == 500
    assert len(fleet.replicas) == 3


def test_the_prompts_of_a_batch_do_not_wait_for_one_anothers_tokens():
    class Together(Script):
        def __init__(self):
            super().__init__()
            self._all_taken = asyncio.Barrier(4)

        async def attempt(self, model, job):
            self.jobs.append(job)
            yield Taken("", [], "", Usage(2))
            await asyncio.wait_for(self._all_taken.wait(), 5)
            yield Output("", [5], "a", Usage(2), "length")

    fleet = Together()
    response = serve(fleet).post("/v1/completions", json=COMPLETION | {"prompt": list("abcd")})
    assert len(response.json()["choices"]) == 4
    assert not any(job.stream for job in fleet.jobs)


def test_the_job_that_others_wait_for_after_a_loss_reports_each_round():
    fleet = Script((1, ReplicaLostError("gone")))
    serve(fleet).post("/v1/completions", json=COMPLETION)
    assert [job.stream for job in fleet.jobs] == [False, True]


def test_tokens_between_losses_buy_no_more_replicas():
    fleet = Doomed(tokens=5)
    assert fail_through_the_sdk(fleet) == 500
    assert len(fleet.jobs) == 3


def test_running_out_of_time_after_a_loss_is_not_retried_either():
    fleet = Doomed()
    assert fail_through_the_sdk(fleet, resume_timeout_s=0) == 503
    assert len(fleet.jobs) == 1


def test_a_request_that_reached_no_replica_may_be_retried():
    client = serve(Script((None, ReplicaLostError("none"))), resume_timeout_s=0)
    response = client.post("/v1/completions", json=COMPLETION)
    assert (response.status_code, response.headers.get("X-Should-Retry")) == (503, None)


def test_one_replica_lost_under_many_choices_is_one_loss():
    class DiesOnce(Script):
        def __init__(self):
            super().__init__()
            self._all_running = asyncio.Barrier(8)

        async def attempt(self, model, job):
            yield Taken("", [], "", Usage(2), replica="second" if job.resume else "first")
            yield Output("", [5], "a", Usage(2))
            yield Output("", [5], "b", Usage(2), "length" if job.resume else None)
            if not job.resume:
                await self._all_running.wait()
                raise ReplicaLostError("gone")

    answer = serve(DiesOnce()).post("/v1/completions", json=COMPLETION | {"n": 8}).json()
    assert [choice["text"] for choice in answer["choices"]] == ["abab"] * 8


class Redeployed(Script):
    """Its first replica has the `old` config, and is lost after so many tokens."""

    def __init__(self, old, new, tokens):
        super().__init__()
        self._replicas = [
            ScriptedReplica(old, Script((tokens, ReplicaLostError("gone")))),
            ScriptedReplica(new, Script()),
        ]

    def attempt(self, model, job):
        return self._replicas.pop(0)._run(job, "id")


class ScriptedReplica(ModelReplica):
    """A replica's own handling of a job, with a script for its engine."""

    def __init__(self, config, script):
        async def request(job):
            self._job = job
            return Request("", [1, 2], max_tokens=16), Dialect()

        def generate(request):
            return (each async for each in script.attempt("m", self._job) if each.tokens)

        self._id, self._config = "replica", ModelConfig(name="m", **config)
        self._tuning = self._config
        self._codec = SimpleNamespace(request=request, present=lambda job, output: output)
        self._engine = SimpleNamespace(check=lambda: None, generate=generate)
        self._metrics = SimpleNamespace(timed=lambda outputs, *_: outputs)

    def __del__(self):
        """Serve awaits the real one."""


ONE, TWO = ({"source": "org/m", "revision": commit} for commit in ("one", "two"))


@pytest.mark.parametrize(
    ("old", "new", "tokens", "text", "codes"),
    [
        (ONE, ONE, 1, "abc", []),
        (ONE, TWO, 0, "abc", []),
        (ONE, TWO, 1, "a", ["model_changed"]),
        ({"source": "/old"}, {"source": "/new"}, 1, "a", ["model_changed"]),
    ],
)
def test_an_answer_goes_on_only_with_the_weights_that_began_it(old, new, tokens, text, codes):
    client = serve(Redeployed(old, new, tokens))
    chunks = events(client.post("/v1/completions", json=COMPLETION | {"stream": True}))
    assert "".join(each["choices"][0]["text"] for each in chunks if "choices" in each) == text
    assert [each["error"]["code"] for each in chunks if "error" in each] == codes
