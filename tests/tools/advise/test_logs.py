import json

import pytest

from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.tools import ToolError
from spectre_ray.tools.advise import logs
from spectre_ray.tools.advise.examples import choose_examples
from spectre_ray.tools.advise.logs import read_logs
from tests.support.checkpoints import HERMES_TEMPLATE, write_checkpoint

USER, ANSWER = {"role": "user", "content": "Où?"}, {"role": "assistant", "content": "Là."}
REQUEST, RESPONSE = {"messages": [USER]}, {"choices": [{"message": ANSWER}]}
GOOD = json.dumps({"messages": [USER, ANSWER]}, ensure_ascii=False)
CHAT = "<|im_start|>user\nOù?<|im_end|>\n<|im_start|>assistant"
SHAREGPT = [{"from": "human", "value": "Où?"}, {"from": "gpt", "value": "Là."}]


@pytest.fixture
def read(tmp_path):
    def read(*contents):
        paths = [tmp_path / f"{index}.jsonl" for index in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(
                content if isinstance(content, bytes) else json.dumps(content).encode()
            )
        return read_logs(paths)

    return read


def texts(log, folder, window=400):
    checkpoint = Checkpoint(folder)
    examples, skipped = choose_examples(log, checkpoint, window, 10)
    decode = checkpoint.tokenizer().decode
    spelt = [(decode(each.prompt, False), decode(each.answer, False)) for each in examples]
    return spelt + [each.reason for each in log.skipped + skipped]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [USER, ANSWER], "response": None},
        {"messages": [USER | {"content": [{"type": "text", "text": "Où?"}]}, ANSWER]},
        [USER, ANSWER],
        {"request": REQUEST, "response": RESPONSE},
        {"request": json.dumps(REQUEST), "response": json.dumps(RESPONSE)},
        {"custom_id": 1, "request": {"body": REQUEST}, "response": {"body": RESPONSE}},
        REQUEST | {"response": RESPONSE},
        REQUEST | RESPONSE,
        {"prompt": [USER], "completion": [ANSWER]},
        {"instruction": "Où?", "input": "", "output": "Là."},
        [{"id": "a", "conversations": SHAREGPT}],
    ],
)
def test_each_form_gives_the_same_tokens(read, tiny, record):
    assert texts(read(record), tiny) == [(CHAT, "Là.<|im_end|>")]


def test_a_completion_takes_no_template_and_a_cut_answer_no_end_token(read, tiny):
    cut = {"choices": [{"text": "b c", "finish_reason": "length"}]}
    assert texts(read({"request": {"prompt": "a"}, "response": cut}), tiny) == [("a", "b c")]
    answer = '{"role": "admin", "error": "none"}'
    log = read({"prompt": "a", "completion": answer})
    assert texts(log, tiny) == [("a", answer + "<|im_end|>")]


def test_batch_files_are_joined_and_a_lone_half_is_named(read, tiny):
    inputs = [{"custom_id": key, "url": "/v1/chat/completions", "body": REQUEST} for key in "abc"]
    outputs = [
        {"id": "x", "custom_id": "b", "response": {"body": RESPONSE}, "error": None},
        {"id": "y", "custom_id": "a", "response": None, "error": {"code": "expired"}},
    ]
    good, failed, lone = texts(read(inputs, outputs), tiny)
    assert good == (CHAT, "Là.<|im_end|>")
    assert "failed" in failed
    assert "half of a Batch API" in lone


def test_reasoning_and_tool_calls_are_spelt_as_the_model_wrote_them(read, tmp_path):
    folder = write_checkpoint(tmp_path / "hermes", template=HERMES_TEMPLATE)
    call = {"function": {"name": "f", "arguments": '{"x":1}'}}
    answer = {"role": "assistant", "content": None, "reasoning_content": "Hm", "tool_calls": [call]}
    [(_, text)] = texts(read({"messages": [USER, answer]}), folder)
    assert text == (
        "<think>\nHm\n</think>\n\n"
        '<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call><|im_end|>'
    )


def test_bad_lines_are_named_and_the_rest_are_kept(read):
    lines = [GOOD, GOOD[:30], GOOD, "[INFO] started", "", '{"a": 1},', json.dumps(REQUEST), GOOD]
    raw = "\n".join(lines).encode() + b"\n" + GOOD.encode("latin-1") + b"\n" + b"[" * 100_000
    log = read(raw)
    assert [each.place[8:] for each in log.requests] == ["line 1", "line 3", "line 8"]
    assert [(each.place[8:], each.reason[:12]) for each in log.skipped] == [
        ("line 2", "not valid JS"),
        ("line 4", "not valid JS"),
        ("line 6", "no prompt: e"),
        ("line 7", "no answer: e"),
        ("line 9", "its text is "),
        ("line 10", "nested too d"),
    ]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_indented_records_from_windows_are_read(read, tiny, encoding):
    text = json.dumps(json.loads(GOOD), indent=2, ensure_ascii=False).replace("\n", "\r\n")
    log = read(f"{text}\r\n{text}".encode(encoding))
    assert texts(log, tiny) == [(CHAT, "Là.<|im_end|>")] * 2


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        ([USER | {"content": [{"type": "image_url"}]}, ANSWER], "messages.0.content.0"),
        ([USER, ANSWER | {"content": ""}], "its answer is empty"),
        ([USER | {"content": "x" * 400}, ANSWER], "maximum context length is 400"),
    ],
)
def test_what_the_target_could_not_have_served_is_named(read, tiny, messages, reason):
    [found] = texts(read({"messages": messages}), tiny)
    assert reason in found


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [USER, ANSWER, USER]},
        {"messages": [USER, ANSWER, {"role": "tool", "content": "1"}], "choices": []},
        {"request": {"messages": [USER, ANSWER, USER]}, "response": None},
        {"conversations": [*SHAREGPT, SHAREGPT[0]]},
    ],
)
def test_an_earlier_turn_is_not_taken_for_a_missing_answer(read, record):
    log = read(record)
    assert (log.requests, [each.reason[:9] for each in log.skipped]) == ([], ["no answer"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("indent", [None, 0, 2])
def test_an_array_cut_anywhere_keeps_its_whole_entries(read, indent, encoding):
    text = json.dumps([{"prompt": "é", "output": "b"}] * 3, indent=indent, ensure_ascii=False)
    raw = text.encode(encoding)
    for size in range(len(raw) // 2, len(raw)):
        log = read(raw[:size])
        assert len(log.requests) == raw[:size].decode(encoding, "ignore").count("}")
        assert log.skipped[0].place == f"0.jsonl line 1, entry {len(log.requests) + 1}"


def test_a_broken_entry_spoils_no_other_line(read):
    log = read(f"[\n  {GOOD},\n  {GOOD[:20]}\n  {GOOD}\n]\n[{GOOD}, oops, {GOOD}]\n{GOOD}".encode())
    places = [each.place[8:] for each in log.requests]
    assert places == ["line 1, entry 1", "line 1, entry 3", "line 6, entry 1", "line 7"]
    assert ["no further" in each.reason for each in log.skipped] == [False, True]


def test_a_cut_list_of_messages_is_one_broken_record(read):
    log = read(f"{json.dumps([USER, ANSWER])[:-9]}\n{GOOD}".encode())
    assert [each.place[8:] for each in log.skipped + log.requests] == ["line 1", "line 2"]


def test_tags_come_from_the_record_or_its_metadata(read):
    extras = [{"tag": "a"}, {"tags": ["a", " b", "a"]}, {"metadata": {"category": 7}}, {}]
    log = read([json.loads(GOOD) | extra for extra in extras])
    assert [each.tags for each in log.requests] == [("a",), ("a", "b"), ("7",), ()]


def test_a_prompt_whose_text_was_dropped_is_skipped(read):
    log = read([{"messages": [USER | {"content": text}, ANSWER]} for text in ("", None)])
    assert [each.reason for each in log.skipped] == ["its prompt has no text"] * 2


def test_numbers_may_be_spelt_as_a_table_exports_them(read):
    (exchange,) = read(json.loads(GOOD) | {"temperature": "0.7", "max_tokens": 12.0}).requests
    assert repr([exchange.was_sampled, exchange.max_tokens]) == "[True, 12]"


def test_a_file_over_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(logs, "MAX_BYTES", 10)
    with pytest.raises(ToolError, match="larger than the limit"):
        read(GOOD.encode())
