"""Chat formats, found from templates, and which vocabularies count as one."""

import pytest
from jinja2 import Template
from tokenizers import AddedToken, Tokenizer, decoders, models

from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.turns import NO_CHAT_FORMAT, ChatFormat
from tests.support.checkpoints import TEMPLATE, byte_tokenizer, write_checkpoint

MARKERS = ["<|im_start|>", "<|im_end|>", "<h>", "</h>", "<eot>", "<U>", "<A>", "<bos>"]
TEMPLATES = {
    "chatml": TEMPLATE,
    "headers": "<bos>{% for m in messages %}<h>{{ m.role }}</h>\n\n{{ m.content }}<eot>{% endfor %}"
    "<h>assistant</h>\n\n",
    "bare system": "<bos>{% for m in messages %}"
    "{{ {'user': '<U>', 'assistant': '<A>'}.get(m.role, '') }}"
    "{{ m.content }}{{ '<eot>' * (m.role == 'assistant') }}{% endfor %}<A>",
    "unclosed system": "{% for m in messages %}<h>{{ m.role }}\n{{ m.content }}"
    "{{ '' if m.role == 'system' else '<eot>' }}{% endfor %}<h>assistant\n",
}
CHAT = [
    {"role": role, "content": text}
    for role, text in zip(
        ("system", "user", "assistant", "user"),
        ("Be brief.", "Hi 你好", "Hello", "Why?"),
        strict=True,
    )
]


def renderer(source):
    return lambda messages: Template(source, keep_trailing_newline=True).render(messages=messages)


def chat_format(source):
    return ChatFormat.of(renderer(source), MARKERS)


@pytest.mark.parametrize("messages", [CHAT, CHAT[1:], CHAT[1:2]])
@pytest.mark.parametrize("drafter", TEMPLATES)
@pytest.mark.parametrize("target", TEMPLATES)
def test_a_prompt_becomes_what_the_other_template_would_write(target, drafter, messages):
    prompt, expected = (renderer(TEMPLATES[each])(messages) + "So" for each in (target, drafter))
    turns = chat_format(TEMPLATES[target]).split(prompt.encode())
    assert chat_format(TEMPLATES[drafter]).join(turns).decode() == expected


def test_a_template_that_refuses_a_system_message_gets_it_in_the_first_turn():
    strict = chat_format("{{ 1 / 0 if messages[0].role == 'system' else '' }}" + TEMPLATE)
    turns = chat_format(TEMPLATE).split(renderer(TEMPLATE)(CHAT[:2]).encode())
    merged = [{"role": "user", "content": "Be brief.\n\nHi 你好"}]
    assert strict.join(turns).decode() == renderer(TEMPLATE)(merged)


def test_text_that_is_no_conversation_stays_as_it_is():
    turns = chat_format(TEMPLATE).split(b"def f():")
    assert chat_format(TEMPLATES["headers"]).join(turns) == b"def f():"


@pytest.mark.parametrize("source", ["{{ 1 / 0 }}", "{{ messages[-1].content }}"])
def test_a_template_that_cannot_be_followed_has_no_format(source):
    assert chat_format(source) == NO_CHAT_FORMAT


def test_a_checkpoint_has_the_format_of_its_template(tiny):
    found = Checkpoint(tiny).tokenization.chat_format
    assert (
        found.to_assistant == b"<|im_end|>\n<|im_start|>assistant"
    )  # Jinja drops its last newline


def digest(folder, tokenizer):
    return Checkpoint(write_checkpoint(folder, tokenizer=tokenizer)).vocabulary_digest()


def test_added_and_renamed_markers_leave_a_vocabulary_the_same(tiny, tmp_path):
    padded, worded = byte_tokenizer(), byte_tokenizer()
    padded.add_special_tokens(["<pad>"])
    padded.add_tokens([AddedToken("<think>", special=False)])
    worded.add_tokens(["ibuprofen"])
    renamed = Tokenizer.from_str(byte_tokenizer().to_str().replace("<|pad|>", "<|tool|>"))
    usual = Checkpoint(tiny).vocabulary_digest()
    assert digest(tmp_path / "padded", padded) == digest(tmp_path / "renamed", renamed) == usual
    assert digest(tmp_path / "worded", worded) != usual


def test_a_tokenizer_of_whole_words_cannot_pair_through_text(tiny, tmp_path):
    words = Tokenizer(models.WordLevel({"a": 0, "b": 1, "c": 2}, "a"))
    words.decoder = decoders.WordPiece()
    assert not Checkpoint(write_checkpoint(tmp_path, tokenizer=words)).tokenization.spells_bytes
    assert Checkpoint(tiny).tokenization.spells_bytes
