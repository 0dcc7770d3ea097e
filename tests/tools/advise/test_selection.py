import json

import pytest

from spectre_ray.tools import ToolError
from spectre_ray.tools.advise.logs import read_logs
from spectre_ray.tools.advise.selection import check_varied, split_by_model

TARGET = "Qwen/Qwen3-32B"


@pytest.fixture
def read(tmp_path):
    def read(records):
        (path := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, records)))
        return read_logs([path])

    return read


def chat(prompt="Why?", answer="Because.", asked=None, answered=None):
    return {
        "request": {"model": asked, "messages": [{"role": "user", "content": prompt}]},
        "response": {"model": answered, "choices": [{"message": {"content": answer}}]},
    }


@pytest.mark.parametrize(
    ("names", "logged_as", "kept"),
    [
        ([TARGET, "gpt-4o", None], [], [TARGET]),
        (["qwen3:32b", f"hosted_vllm/{TARGET}", "Qwen3-32B-AWQ", "acme/Qwen3-32B"], [], 2),
        (["big", "large", TARGET], ["big", "large"], 2),
        (["big", "big"], [], 2),
        ([TARGET, None], [], 2),
        (["gpt-4o", None], ["(no name)"], [None]),
    ],
)
def test_only_the_targets_records_count(read, names, logged_as, kept):
    exchanges = read([chat(asked=name) for name in names]).requests
    own, others = split_by_model(exchanges, TARGET, logged_as)
    assert [each.model for each in own] == (names[:kept] if isinstance(kept, int) else kept)
    assert sum(others.values()) == len(names) - len(own)


def test_the_model_that_answered_counts_and_not_the_one_that_was_asked(read):
    flat = {"prompt": "a", "completion": "b", "model": "flat"}
    batch = {
        "body": chat(asked="a")["request"],
        "response": {"body": chat(answered="b")["response"]},
    }
    log = read([chat(asked=TARGET, answered="fallback"), flat, batch])
    assert [each.model for each in log.requests] == ["fallback", "flat", "b"]


@pytest.mark.parametrize(
    ("logged_as", "message"),
    [([], r"'big' \(2\), 'small' \(1\).* --logged-as"), (["bog"], "is 'bog'; use one of 'big'")],
)
def test_a_mixed_log_that_does_not_name_the_target_is_refused(read, logged_as, message):
    exchanges = read([chat(asked=name) for name in ("big", "small", "big")]).requests
    with pytest.raises(ToolError, match=message):
        split_by_model(exchanges, TARGET, logged_as)


@pytest.mark.parametrize(
    "text",
    [
        "redacted-by-litellm",
        "[REDACTED]",
        "<masked>",
        "[content removed: 12 chars]",
        "****",
        "f0" * 32,
    ],
)
def test_a_record_with_a_redacted_text_is_skipped(read, text):
    log = read([chat(prompt=text), chat(answer=text), chat([{"type": "text", "text": text}])])
    assert log.requests == []
    assert all("is redacted" in each.reason for each in log.skipped)


@pytest.mark.parametrize("text", ["Dear [REDACTED], thanks.", "Why was it redacted?", "hidden"])
def test_a_text_that_only_speaks_of_redaction_is_kept(read, text):
    assert len(read([chat(text, text)]).requests) == 1


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        (["a-", "b-", "c-"], "all 3 answers are '-'"),
        (["-a", "-b", "-c"], "all 3 prompts are '-'"),
        (["pq", "pq", "pq", "ab", "cd"], "3 of 5 records are one exchange"),
    ],
)
def test_texts_that_are_alike_are_refused(read, pairs, message):
    with pytest.raises(ToolError, match=message):
        check_varied(read([chat(*pair) for pair in pairs]).requests)
    check_varied(read([chat(*pair) for pair in [*pairs, "wx", "yz"]]).requests)
