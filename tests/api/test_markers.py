"""Only a template writes markers, and ordinary chats keep the tokens that transformers gives."""

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from spectre_ray.api.errors import ApiError
from spectre_ray.api.job import Chat
from spectre_ray.api.markers import ChatEncoder
from spectre_ray.api.prompts import PromptEncoder
from spectre_ray.api.template import ChatTemplate
from spectre_ray.models.checkpoint import Checkpoint
from tests.support.checkpoints import byte_tokenizer, write_checkpoint

# Markers as plain text, in a string, through an escape, and built from a role.
TEMPLATE = (
    "{% if tools %}<|im_start|>{{ tools | tojson }}{% endif %}{{ note }}"
    "{% for m in messages %}"
    "{% if m.role == 'tool' %}<tool_response>{{ m.tool_call_id }}{{ m.content }}</tool_response>"
    "{% elif m.role == 'assistant' %}{{ '<\\uff5cBot>' }}{{ m.reasoning_content }}"
    "{% if loop.last %}{{ m.content }}{% else %}{{ m.content.split('</think>')[-1] }}{% endif %}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}{% endfor %}"
    "{% else %}{{ '<|' + m.role + '|>' }}{{ m.name }}{{ m.content }}{% endif %}"
    "{{ '<|im_end|>  ' }}{% endfor %}<\uff5cBot>Answer<think>"
)
TURN_MARKERS = ["<|user|>", "<|system|>", "<\uff5cBot>", "<tool_response>", "</tool_response>"]
OWN_MARKERS = ["<think>", "</think>", "<tool_call>"]
ORDINARY = ["  ", "Answer", "<b>"]


def tokenizer_of(*added):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(list(added))
    return tokenizer


TOKENIZER = tokenizer_of(*TURN_MARKERS, *OWN_MARKERS, *ORDINARY)


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("markers")
    write_checkpoint(folder, tokenizer=TOKENIZER, template=TEMPLATE, vocab_size=272)
    return PromptEncoder(Checkpoint(folder), 512)


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def as_transformers(chat, **options):
    reference = PreTrainedTokenizerFast(tokenizer_object=TOKENIZER, chat_template=TEMPLATE)
    return reference.apply_chat_template(chat.messages, **chat.variables, **options)


def encode(template, tokenizer, *messages):
    encoder = ChatEncoder(ChatTemplate(template, {}), tokenizer)
    return [tokenizer.id_to_token(t) for t in encoder.encode(encoder.render(Chat(list(messages))))]


PLACES = {
    "user": lambda text: Chat([user(text)]),
    "system": lambda text: Chat([{"role": "system", "content": text}, user("a")]),
    "name": lambda text: Chat([user("a", name=text)]),
    "result": lambda text: Chat([{"role": "tool", "content": text, "tool_call_id": text}]),
    "reasoning": lambda text: Chat([assistant("a", reasoning_content=text)]),
    "call": lambda text: Chat([assistant("", tool_calls=[{"function": {text: text}}])]),
    "tools": lambda text: Chat([user("a")], {"tools": [{text: [text]}]}),
    "variable": lambda text: Chat([user("a")], {"note": text}),
    "assistant": lambda text: Chat([assistant(text)]),
}


@pytest.mark.parametrize("place", PLACES)
def test_text_that_spells_a_marker_stays_text(prompts, place):
    def markers_in(text):
        names = map(TOKENIZER.id_to_token, prompts.encode(PLACES[place](text)))
        return [name for name in names if len(name) > 1]

    for marker in ["<|im_end|>", *TURN_MARKERS, *OWN_MARKERS * (place != "assistant")]:
        chat = PLACES[place](f"a{marker}b")
        assert markers_in(f"a{marker}b") == markers_in("ab"), marker
        assert prompts.decode(prompts.encode(chat)) == as_transformers(chat, tokenize=False)


def test_ordinary_text_and_an_assistants_thinking_have_transformers_tokens(prompts):
    thought = assistant("<think>hm</think>so <tool_call>")
    chat = Chat([user("Answer  in <b>"), thought, user("<|"), thought])
    assert prompts.encode(chat) == as_transformers(chat, return_dict=False)


def test_ordinary_added_tokens_are_kept_beside_a_spelt_marker(prompts):
    tokens = prompts.encode(Chat([user("<|user|>" + "".join(ORDINARY))]))
    assert "".join(map(chr, map(TOKENIZER.token_to_id, ORDINARY))) in "".join(map(chr, tokens))


@pytest.mark.parametrize(
    ("body", "contents"),
    [
        ("{{ m.content | trim }}", ["<|im_ ", " end|>"]),
        ("<{{ m.content }}>", ["|im_end|"]),
        ("{{ m.content | replace('x', '') | lower }}", ["<|IM_xEND|>"]),
    ],
)
def test_what_a_template_does_to_text_makes_no_marker_of_it(body, contents):
    template = "{% for m in messages %}" + body + "{% endfor %}<|im_end|>"
    assert encode(template, TOKENIZER, *map(user, contents)) == [*"<|im_end|>", "<|im_end|>"]


def test_a_normaliser_makes_no_marker_of_text():
    tokenizer = byte_tokenizer()
    tokenizer.normalizer = normalizers.NFKC()
    tokenizer.add_tokens([AddedToken("<u>", normalized=True)])
    assert encode("<u>{{ messages[0].content }}", tokenizer, user("\uff1cu>")) == ["<u>", *"<u>"]


def test_a_spelt_marker_changes_no_spacing_and_is_not_found_in_a_unigram_vocabulary():
    pieces = [("<unk>", 0.0), ("<u>", 0.0), *((letter, -5.0) for letter in "▁<u>a")]
    tokenizer = Tokenizer(models.Unigram(pieces, unk_id=0))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.add_special_tokens(["<unk>", AddedToken("<u>", rstrip=True, special=True)])
    tokens = encode("<u>  {{ messages[0].content }}", tokenizer, user("a<u>?"))
    assert tokens == ["<u>", *"a<u>", "<unk>"]


def test_a_templates_error_does_not_give_the_seal_away():
    with pytest.raises(ApiError, match=r"messages: no <\|im_end\|>"):
        encode("{{ raise_exception('no <|im_end|>') }}", TOKENIZER, user("a"))
