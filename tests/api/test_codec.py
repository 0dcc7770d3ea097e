import asyncio
import threading

import pytest

from spectre_ray.api import grammar_check
from spectre_ray.api.codec import Codec
from spectre_ray.api.errors import ApiError
from spectre_ray.api.job import Chat, Job, Tools
from spectre_ray.api.logprobs import ScoreEncoder
from spectre_ray.api.template import ChatTemplate
from spectre_ray.engine.request import Output, Score, Tenant, Usage
from spectre_ray.models.checkpoint import Checkpoint
from tests.support.checkpoints import (
    HERMES_TEMPLATE,
    LLAMA3_TEMPLATE,
    byte_tokenizer,
    write_checkpoint,
)

HELLO = [{"role": "user", "content": "Hello"}]


def codec_of(folder):
    return Codec(Checkpoint(folder), max_model_len=256)


def test_a_prediction_is_cut_to_the_window(tiny):
    codec = codec_of(tiny)
    request, _ = asyncio.run(codec.request(Job("Hi", 1, {}, prediction="ab" * 10**6)))

    assert codec.prompts.decode(request.prediction) == "ab" * 128


def reference_chain(length):
    links = {str(index): {"$ref": f"#/$defs/{index + 1}"} for index in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}


@pytest.mark.parametrize(
    ("template", "variables", "expected"),
    [
        (HERMES_TEMPLATE, {}, ("hermes", False)),
        (HERMES_TEMPLATE, {"think": True}, ("hermes", True)),
        (LLAMA3_TEMPLATE, {}, ("llama3", False)),
    ],
)
def test_the_template_sets_the_dialect(tmp_path, template, variables, expected):
    codec = codec_of(write_checkpoint(tmp_path, template=template))
    _, dialect = asyncio.run(codec.request(Job(Chat(HELLO, variables), 5, {})))
    assert (dialect.tool_format, dialect.is_thinking) == expected


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}",
        "{% if tools is none and documents is none %}Hello{% endif %}",
        "{% set ns = namespace(a=1) %}{% set ns.a = dict(b='Hello') %}{{ ns.a.b }}",
    ],
)
def test_a_template_has_what_transformers_gives_it(template):
    assert ChatTemplate(template, {}).render(HELLO, {}) == "Hello"


@pytest.mark.parametrize("template", ["{{ messages.__class__.__mro__ }}", "{{ namespace(_a=1) }}"])
def test_a_template_cannot_leave_its_sandbox(tmp_path, template):
    codec = codec_of(write_checkpoint(tmp_path, template=template))
    with pytest.raises(ApiError, match="unsafe"):
        asyncio.run(codec.request(Job(Chat(HELLO), 5, {})))


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        (Job("", 5, {}), "empty"),
        (Job([5, 259], 5, {}), "token id 259"),
        (Job("Hi", 5, {"logit_bias": {259: 1.0}}), "token id 259"),
        (Job("x" * 250, 7, {}), "256 tokens, but the prompt has 250 and the answer needs 7"),
        (Job("x" * 250, None, {}, resume=[5] * 6), "needs 7"),
        (Job("x" * 100_000, 5, {}), "at least"),
        (Job("Hi", 5, {}, stop_token_ids=frozenset([259])), "token id 259"),
        (Job("Hi", 5, {}, schema={"uniqueItems": True}, is_strict=True), "uniqueItems"),
        (Job("Hi", 5, {}, schema=reference_chain(4000)), "too deep"),
        (Job(Chat(HELLO, {"tools": [{}]}, Tools({"f": {}})), 5, {}), "no tool support"),
    ],
)
def test_a_job_that_cannot_be_served_is_a_400_with_the_cause(tiny, job, cause):
    with pytest.raises(ApiError, match=cause) as refusal:
        asyncio.run(codec_of(tiny).request(job))
    assert refusal.value.status == 400


def test_a_schema_is_checked_for_each_salt_and_a_flood_of_them_delays_only_its_key(
    tiny, monkeypatch
):
    codec, checked = codec_of(tiny), []
    monkeypatch.setattr(grammar_check, "_faults", {})
    monkeypatch.setattr(grammar_check, "_try", lambda each: checked.append(each) or [""])

    async def run():
        async with grammar_check._turns.setdefault("anonymous", asyncio.Lock()):  # as by a flood
            for salt in (b"a", b"a", b"b"):
                await codec.request(
                    Job("Hi", 5, {}, schema={}, cache_salt=salt, tenant=Tenant("x"))
                )
            assert len(checked) == 2
            waiting = asyncio.ensure_future(codec.request(Job("Hi", 5, {}, schema={})))
            assert not (await asyncio.wait([waiting], timeout=0.05))[0]
        await waiting

    asyncio.run(run())


def test_schemas_that_are_being_checked_hold_up_no_other_request(tiny, monkeypatch):
    codec, release = codec_of(tiny), threading.Event()
    monkeypatch.setattr(grammar_check, "_faults", {})
    monkeypatch.setattr(grammar_check, "_try", lambda _: ["" if release.wait(60) else "late"])

    async def run():
        jobs = [Job("Hi", 5, {}, schema={"const": number}) for number in range(40)]
        checking = asyncio.gather(*map(codec.request, jobs))
        await asyncio.sleep(0)
        await codec.request(Job("Hi", 5, {}))
        release.set()
        return await checking

    assert all(request.grammar for request, _ in asyncio.run(run()))


def test_a_schema_that_cannot_be_checked_in_time_is_a_503_and_is_tried_again(tiny, monkeypatch):
    job = Job("Hi", 5, {}, schema={"const": "starved"})
    with monkeypatch.context() as patch:
        patch.setattr(grammar_check, "_TIMEOUT_S", 0)
        with pytest.raises(ApiError, match="could not be checked") as refusal:
            asyncio.run(codec_of(tiny).request(job))
    assert refusal.value.status == 503
    assert asyncio.run(codec_of(tiny).request(job))[0].grammar


def test_token_spellings_join_to_the_texts_bytes():
    tokenizer, text = byte_tokenizer(), "a 🙂\né<|im_end|>"
    encoder = ScoreEncoder(tokenizer)
    scores = [encoder.encode(Score(token, 0.0), False) for token in tokenizer.encode(text).ids]
    assert b"".join(score.spelling for score in scores) == text.encode()


def test_an_output_with_nothing_to_add_is_presented_as_it_is(tiny):
    output = Output("r", [5], "a", Usage(2, completion_tokens=1))
    assert codec_of(tiny).present(Job("Hi", 5, {}), output) is output


@pytest.mark.parametrize(
    ("job", "is_inline"),
    [
        (Job("Hi", 5, {}), True),
        (Job([5] * 100, 5, {}), True),
        (Job(Chat(HELLO), 5, {}), True),
        (Job("x" * 2000, 5, {}), False),
        (Job([5] * 5000, 5, {}), False),
        (Job("Hi", 5, {}, schema={}), False),
        (Job(Chat(HELLO * 9), 5, {}), False),
        (Job(Chat(HELLO, {"think": True}), 5, {}), False),
        (Job(Chat([HELLO[0] | {"name": "x" * 2000}]), 5, {}), False),
        (Job(Chat([HELLO[0] | {"tool_calls": [{}]}]), 5, {}), False),
    ],
)
def test_only_a_short_plain_job_is_translated_on_the_event_loop(tiny, monkeypatch, job, is_inline):
    codec, threads = codec_of(tiny), []

    def encode(prompt):
        threads.append(threading.current_thread())
        return [5]

    monkeypatch.setattr(codec.prompts, "encode", encode)
    asyncio.run(codec.request(job))
    assert (threads == [threading.current_thread()]) == is_inline


def test_documents_need_a_template_that_reads_them():
    documents, deaf = {"documents": ["a"]}, ChatTemplate("No documents", {})
    assert ChatTemplate("{{ documents[0] }}", {}).render(HELLO, documents) == "a"
    assert deaf.render(HELLO, {"documents": [], "enable_thinking": False}) == "No documents"
    with pytest.raises(ApiError, match="reads no documents"):
        deaf.render(HELLO, documents)
