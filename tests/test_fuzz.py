"""Whatever a parser of ours is given, it ends in a sound result or in its documented error."""

import json
import math
import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from msgspec import json as strict_json

from spectre_ray.api.job import Dialect, Tools
from spectre_ray.api.parsing import AnswerParser
from spectre_ray.api.tool_formats import TOOL_FORMATS
from spectre_ray.channel.messages import FrameError, Ready, decode, encode
from spectre_ray.config.validation import ConfigError
from spectre_ray.config.yaml_file import read_yaml
from spectre_ray.engine.request import Sampling
from spectre_ray.tools import ToolError
from spectre_ray.tools.advise.logs import read_logs
from spectre_ray.tools.traffic.trace import load_trace
from tests.channel.frames import ask, contents, cutoff, ints, opening, reply

thorough = settings(max_examples=120)


def spliced(*samples):
    """Sound inputs with a few stretches replaced, which get further than noise does."""

    def splice(content, edits):
        for at, length, patch in edits:
            at %= len(content) + 1
            content = content[:at] + patch + content[at + length :]
        return content

    marks = st.sampled_from([bytes([mark]) for mark in b'\r\n\0"\\,:#[]{}*&!-e\xff'])
    edit = st.tuples(st.integers(0, 999), st.integers(0, 3), marks | st.binary(max_size=4))
    return st.builds(splice, st.sampled_from(samples), st.lists(edit, min_size=1, max_size=3))


def documents(*words):
    word = st.sampled_from(words)
    return st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats() | word,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(word, inner, max_size=4),
        max_leaves=8,
    )


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("fuzz") / "input"

    def save(content):
        path.write_bytes(content)
        return path

    return save


@settings(max_examples=300)
@given(
    spliced(
        encode(opening(1, [5, 6], sampling=Sampling(0.8, logit_bias={3: 1.0}))),
        encode(ask([1, 2], 9, 4, [7], [8])),
        encode(ask([1], 9, 4, cutoff=cutoff())),
        encode(reply([1, 2], [[5], [6, 7]])),
        encode(reply([1], [[5]], [(5, 1.0)])),
        encode(Ready(ints(1), ints(9))),
    )
)
def test_a_frame(frame):
    try:
        message = decode(frame)
    except FrameError:
        return
    assert contents(decode(encode(message))) == contents(message)


CALL = b'{"name": "add", "arguments": {"a": [1.5, "\\u00e9"]}}'


@thorough
@given(
    spliced(
        CALL + b"; " + CALL,
        b"<think>a</think><tool_call>" + CALL + b"</tool_call>",
        b"[TOOL_CALLS][" + CALL + b", " + CALL + b"]",
        b"<tool_call><function=add><parameter=a>\n[1.5]\n</parameter></function></tool_call>",
        b"<tool_call>add<arg_key>a</arg_key><arg_value>[1.5]</arg_value></tool_call>",
    ),
    st.sampled_from(list(TOOL_FORMATS)),
)
@example(CALL.replace(b"1.5", b"1e999"), "llama3")
@example(CALL.replace(b"1.5", b"[" * 5000), "llama3")
def test_a_tool_call(text, tool_format):
    parser = AnswerParser(Dialect(tool_format), Tools({"add": {}}))
    for part, arguments, _ in parser.feed(text.decode(errors="replace"), is_final=True):
        if part.kind == "call":
            assert part.name == "add"
            assert isinstance(strict_json.decode(arguments), dict)


EVE = datetime(2024, 12, 31, 23, 58, tzinfo=UTC)
TIMES = [
    ("time_s", lambda ms: f"{ms / 1000:.4f}"),
    ("Arrival (ms)", str),
    ("created_at", lambda ms: str(1_700_000_000_000 + ms)),
    ("TIMESTAMP", lambda ms: (EVE + timedelta(milliseconds=ms)).isoformat()),
    ("Date", lambda ms: f"{EVE + timedelta(milliseconds=ms):%d %b %Y %I:%M:%S.%f %p}"),
    ("time", lambda ms: f"{EVE + timedelta(hours=9, milliseconds=ms):%H:%M:%S.%f}"),
]


@thorough
@given(
    st.lists(st.tuples(*[st.integers(0, 999_999)] * 3), min_size=1, max_size=5),
    st.sampled_from(TIMES),
    st.sampled_from([",", ";", "\t", "|", "lines", "array"]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_a_sound_trace_gives_its_requests(saved, requests, time, layout, line_end, encoding):
    name, spell = time
    records = [{name: spell(ms), "isl": str(a), "osl": str(b)} for ms, a, b in requests]
    if layout in ("lines", "array"):
        lines = map(json.dumps, records if layout == "lines" else [records])
    else:
        lines = map(layout.join, [records[0], *(each.values() for each in records)])

    trace = load_trace(saved(line_end.join(lines).encode(encoding)))
    first = min(ms for ms, _, _ in requests)
    expected = [((ms - first) / 1000, a, b) for ms, a, b in sorted(requests, key=lambda r: r[0])]
    assert [(each.at_s, each.prompt_tokens, each.answer_tokens) for each in trace] == expected


HEADER = b"time_s,prompt_tokens,output_tokens\n"


@thorough
@given(
    spliced(
        HEADER + b'0.5,"4,808",10\n1e3,110,27\n',
        HEADER + b"18:17:03.5,1,2\n18:19:00,3,4\n",
        HEADER + b"13/02/2024 6:17 PM +01:00,1,2\n2024-02-13T18:17:03Z,3,4\n",
        b'{"t_s": 1, "isl": 2, "osl": 3}\n{"t_s": 2, "usage": {"isl": 2, "osl": 3}}',
    )
)
@example(HEADER + b"9" * 400 + b":00:00,1,1")
@example(HEADER + b"-1e308,1,1\n-1,1,1\n1e308,1,1")
@example(HEADER + b"-1e308,1,1\n1e308,1,1")
def test_a_damaged_trace_is_sound_or_refused_by_its_line(saved, content):
    try:
        trace, refusal = load_trace(saved(content)), None
    except ToolError as error:
        refusal = str(error)
    if refusal:
        assert re.search(r"input: (line \d|there is no request)", refusal)
        return
    times = [each.at_s for each in trace]
    assert 0 == times[0] <= times[-1] < math.inf
    assert times == sorted(times)
    assert all(min(each.prompt_tokens, each.answer_tokens) >= 0 for each in trace)


PARTS = documents("messages", "choices", "message", "text", "body", "role", "content", "assistant")
KEYS = ["messages", "prompt", "instruction", "request", "body", "response", "custom_id", "tags"]
LOG_FORMS = [
    lambda q, a: {
        "messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]
    },
    lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]},
    lambda q, a: {"request": {"prompt": q}, "response": {"choices": [{"text": a}]}},
    lambda q, a: {"instruction": q, "output": a},
]
TEXTS = st.text(st.characters(codec="utf-8"), max_size=8).map("Say {}".format)


@thorough
@given(
    st.lists(st.tuples(st.sampled_from(LOG_FORMS), TEXTS, TEXTS), min_size=2, max_size=2),
    st.sampled_from([None, 2]),
    spliced(
        b'{"messages": [{"role": "user", "content": "a"}, {"from": "gpt", "value": "b"}]}\n' * 2,
        b'[\n {"prompt": "a",\n  "response": {"choices": [{"text": "b"}]}}\n]',
    )
    | st.dictionaries(st.sampled_from(KEYS), PARTS, max_size=3).map(json.dumps).map(str.encode),
)
def test_damage_in_a_log_spoils_no_record_around_it(saved, sound, indent, damage):
    before, after = (
        json.dumps(form(prompt, answer), indent=indent, ensure_ascii=False).encode()
        for form, prompt, answer in sound
    )
    log = read_logs([saved(b"\n".join([before, damage, after]))])

    prompts = [each.request.get("messages") or each.request["prompt"] for each in log.requests]
    assert all(prompts)
    assert len(log.requests) + len(log.skipped) > 2  # the damage is read or named, and not lost
    for index, (_, prompt, answer) in zip((0, -1), sound, strict=True):
        found = prompts[index]
        assert (found if isinstance(found, str) else found[0]["content"]) == prompt
        assert log.requests[index].answer["content"] == answer


@given(spliced(b"a: &a {b: !!bool yes, c: [!!int 1]}\nd: {<<: *a, b: !!timestamp 2024-01-01}\n"))
@example(b"!!bool x")
@example(b"!!timestamp x")
def test_a_yaml_file(saved, content):
    with suppress(ConfigError):
        read_yaml(saved(content))
