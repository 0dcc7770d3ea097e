import json

import pytest

from spectre_ray.tools import ToolError
from spectre_ray.tools.prompts import load_dataset

RECORDS = [
    {"turns": ["café\u2028one", "ignored"]},
    {"prompt": "two", "turns": None},
    {"messages": [{"role": "system", "content": "three"}, {"role": "user", "content": "four"}]},
]
TEXTS = [["café\u2028one"], ["two"], ["three", "four"]]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


@pytest.fixture
def load(tmp_path):
    def load(raw):
        path = tmp_path / "prompts.jsonl"
        path.write_bytes(raw)
        return load_dataset(path)

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize(
    "text",
    [
        "\n".join(LINES),
        "\r\n\r\n".join(LINES) + "\r\n",
        json.dumps(RECORDS, indent=2),
        "\n".join(["```jsonl", "// exported", *LINES, "# the end", "```"]),
    ],
    ids=["lines", "crlf-and-blank-lines", "array", "fence-and-comments"],
)
def test_every_layout_and_encoding_gives_the_same_prompts(load, text, encoding):
    prompts = load(text.encode(encoding))
    assert [[message["content"] for message in p.messages] for p in prompts] == TEXTS


def test_prompts_are_named_by_their_line(load):
    prompts = load(b'\n{"prompt": "a"}\r\n\r\n{"prompt": "b"}')
    assert [prompt.name for prompt in prompts] == ["line 2", "line 4"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "b"', "not valid JSON"),
        (b"a note", "not valid JSON .* at 'a note'"),
        (b'{"question": "b"}', 'expected an object with "turns"'),
        (b'{"prompt": " "}', '"prompt" must be a non-empty string'),
        (b'{"turns": "b"}', '"turns" must be a list'),
        (b'{"messages": [{"role": "user"}]}', '"messages" must list objects'),
        (b'{"prompt": "caf\xe9"}', "not valid UTF-8"),
        (b'{"prompt": "\\ud83d"}', ".* surrogate pair"),
        pytest.param(b"9" * 5000, "a number has too many digits", id="long"),
        pytest.param(b"[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_line_names_the_file_the_line_and_the_cause(load, line, cause):
    with pytest.raises(ToolError, match=f"prompts.jsonl: line 2: {cause}"):
        load(b'{"prompt": "a"}\n' + line + b'\n{"prompt": "c"}\n')


def test_a_cut_array_is_refused_at_its_cut(load):
    with pytest.raises(ToolError, match="line 1, entry 2: the array is cut off"):
        load(b'[{"prompt": "a"},')


def test_a_file_without_prompts_is_refused(load):
    with pytest.raises(ToolError, match="has no prompts"):
        load(b"\n")


def test_a_file_over_the_limit_is_refused(tmp_path):
    with (path := tmp_path / "large.jsonl").open("wb") as file:
        file.truncate((64 << 20) + 1)
    with pytest.raises(ToolError, match="limit of 64 MiB"):
        load_dataset(path)
