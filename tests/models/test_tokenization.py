"""A folder gives the tokens that transformers gives for it, and its answers end with its turns."""

import asyncio
import subprocess
import sys

import pytest
from huggingface_hub import constants
from tokenizers.pre_tokenizers import Digits, Sequence
from transformers import AutoTokenizer

from spectre_ray.api.codec import Codec
from spectre_ray.api.errors import ApiError
from spectre_ray.api.job import Chat, Job
from spectre_ray.api.prompts import PromptEncoder
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.fields import ModelError
from tests.support.checkpoints import (
    END_TOKEN,
    VOCAB_SIZE,
    byte_tokenizer,
    update_json,
    write_checkpoint,
)
from tests.support.memory_fleet import make_engine, make_request, plain

CONFIG = "tokenizer_config.json"
UNMARKED = "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
MESSAGES = [{"role": "user", "content": "It's 2024 <tool> é"}]


@pytest.fixture
def folder(tmp_path):
    """Nothing in it names an end token but config.json."""
    return write_checkpoint(tmp_path / "model", template=UNMARKED, vocab_size=VOCAB_SIZE + 5)


def assert_tokens_are_transformers(folder):
    """Returns those of the chat."""
    ours, theirs = PromptEncoder(Checkpoint(folder), 512), AutoTokenizer.from_pretrained(folder)
    text, chat = MESSAGES[0]["content"], ours.encode(Chat(MESSAGES))
    assert ours.encode(text) == theirs(text)["input_ids"]
    assert chat == theirs.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    return chat


def test_tokens_named_only_in_the_special_tokens_map_are_in_the_prompt(folder):
    (folder / CONFIG).unlink()
    update_json(folder / CONFIG, tokenizer_class="TokenizersBackend", chat_template=UNMARKED)
    names = {"bos_token": "<|im_start|>", "eos_token": {"content": "<|im_end|>"}}
    update_json(folder / "special_tokens_map.json", **names)

    tokens = assert_tokens_are_transformers(folder)

    assert (tokens[0], tokens[-1]) == (1, END_TOKEN)


@pytest.mark.parametrize(
    ("file", "keys"),
    [
        (CONFIG, {"added_tokens_decoder": {VOCAB_SIZE: {"content": "<tool>", "special": False}}}),
        ("added_tokens.json", {"<tool>": VOCAB_SIZE}),
    ],
)
def test_a_token_that_only_another_file_lists_is_one_token(folder, file, keys):
    assert VOCAB_SIZE not in Checkpoint(folder).tokenizer().encode("<tool>").ids
    update_json(folder / file, **keys)

    assert Checkpoint(folder).tokenizer().encode("<tool>").ids == [VOCAB_SIZE]


def test_the_tokenizers_class_has_its_say(folder):
    before = assert_tokens_are_transformers(folder)
    update_json(folder / CONFIG, tokenizer_class="GPT2Tokenizer", add_prefix_space=True)

    assert assert_tokens_are_transformers(folder) != before


def test_a_class_drops_no_step_of_the_pre_tokenizer_that_the_model_was_trained_with(tmp_path):
    trained = byte_tokenizer()
    trained.pre_tokenizer = Sequence([Digits(individual_digits=True), trained.pre_tokenizer])
    folder = write_checkpoint(tmp_path, tokenizer=trained)
    update_json(folder / CONFIG, tokenizer_class="GPT2Tokenizer")

    pieces = Checkpoint(folder).tokenizer().pre_tokenizer.pre_tokenize_str("a  12")

    assert [piece for piece, _ in pieces] == ["a", "ĠĠ", "1", "2"]


def test_a_prompt_with_a_token_that_the_model_has_no_row_for_is_refused(tmp_path):
    update_json(write_checkpoint(tmp_path) / CONFIG, pad_token="<pad>")
    job = Job("a <pad>", max_tokens=1, sampling={})

    with pytest.raises(ApiError, match=f"token id {VOCAB_SIZE} is beyond the vocabulary"):
        asyncio.run(Codec(Checkpoint(tmp_path), 512).request(job))


def test_templates_in_files_come_before_the_configs(folder):
    (folder / "chat_template.jinja").write_text("plain")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("tools")

    assert Checkpoint(folder).tokenization.templates == {"default": "plain", "tool_use": "tools"}


@pytest.mark.parametrize(
    ("file", "keys", "ends"),
    [
        ("generation_config.json", {"eos_token_id": [5, 6]}, {5, 6}),
        ("generation_config.json", {"eos_token_id": None}, {END_TOKEN}),
        ("generation_config.json", {"eos_token_id": []}, {END_TOKEN}),
        ("generation_config.json", {"eos_token_id": 0}, {0}),
        (CONFIG, {"eos_token": "<|pad|>"}, {END_TOKEN, 0}),
        (CONFIG, {"eot_token": "<|pad|>"}, {END_TOKEN, 0}),
    ],
)
def test_end_tokens_are_the_configs_and_the_tokenizers(folder, file, keys, ends):
    update_json(folder / file, **keys)

    assert Checkpoint(folder).end_tokens == ends


def test_the_marker_that_closes_the_templates_turns_is_an_end_token(tmp_path):
    assert Checkpoint(write_checkpoint(tmp_path, eos_token_id=0)).end_tokens == {0, END_TOKEN}


def test_an_end_token_that_the_model_cannot_write_is_left_out(tmp_path):
    update_json(write_checkpoint(tmp_path) / CONFIG, eos_token="</s>")

    assert Checkpoint(tmp_path).end_tokens == {END_TOKEN}


def test_an_answer_ends_at_the_token_that_only_the_tokenizer_names(folder):
    tokens = plain(make_engine(folder), make_request()).tokens
    end = next(token for token in tokens[3:] if token < VOCAB_SIZE and token not in tokens[:3])
    update_json(folder / CONFIG, eos_token=byte_tokenizer().id_to_token(end))

    answer = plain(make_engine(folder), make_request(ignore_eos=False))

    assert (answer.tokens, answer.finish_reason) == (tokens[: tokens.index(end) + 1], "stop")


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("tokenizer.json", "{", r"cannot read .*tokenizer\.json"),
        (CONFIG, '{"split_special_tokens": true}', "split_special_tokens true"),
        (CONFIG, '{"tokenizer_class": "ByT5Tokenizer"}', "ByT5Tokenizer, which runs in Python"),
        (CONFIG, '{"chat_template": 7}', "chat_template 7"),
        ("generation_config.json", '{"eos_token_id": "</s>"}', "eos_token_id '</s>'"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(folder, file, content, cause):
    (folder / file).write_text(content)

    with pytest.raises(ModelError, match=cause):
        _ = Checkpoint(folder).end_tokens


def test_the_vocabulary_digest_follows_token_ids_and_not_the_model(tiny, tmp_path):
    padded = write_checkpoint(tmp_path / "padded", seed=1, vocab_size=320)
    reordered = write_checkpoint(tmp_path / "reordered", tokenizer=byte_tokenizer(reverse=True))
    digest = Checkpoint(tiny).vocabulary_digest()

    assert Checkpoint(padded).vocabulary_digest() == digest
    assert Checkpoint(reordered).vocabulary_digest() != digest


def test_a_familys_sizes_share_one_tokenization_and_another_family_has_its_own(tmp_path):
    small, large, other = (write_checkpoint(tmp_path / name) for name in "abc")
    update_json(large / "config.json", num_hidden_layers=7, _name_or_path="team/tuned")
    update_json(other / "config.json", model_type="qwen2")
    first = Checkpoint(small).tokenization

    assert Checkpoint(large).tokenization is first
    assert Checkpoint(other).tokenization is not first


def test_a_later_process_imports_neither_transformers_nor_torch(tiny):
    Checkpoint(tiny).tokenizer()
    code = (
        "import sys; from spectre_ray.models.checkpoint import Checkpoint\n"
        "model = Checkpoint.fetch(sys.argv[1], weights=True); model.check_weights()\n"
        "print(*model.end_tokens, *{'torch', 'transformers'} & set(sys.modules))"
    )

    assert subprocess.check_output([sys.executable, "-c", code, tiny], text=True) == "2\n"


def test_it_needs_no_room_for_a_cache(tiny, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tiny / "config.json"))

    assert Checkpoint(tiny).end_tokens == {END_TOKEN}
