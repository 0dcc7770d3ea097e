"""From tokens to streamed text: whole characters, stop strings and resuming."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from tokenizers import Tokenizer, decoders, models, normalizers

from spectre_ray.engine.detokenizer import Detokenizer
from spectre_ray.engine.generation import Generation
from spectre_ray.engine.request import Request
from tests.support.checkpoints import END_TOKEN, byte_tokenizer


def sentencepiece_tokenizer():
    """As Llama 2's: a space belongs to the next word, and rare characters fall back to bytes."""
    pieces = ["<s>", "▁", "a", "b", "▁a", "ab", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: id_ for id_, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("a", "b")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    tokenizer.add_special_tokens(["<s>"])
    return tokenizer


BYTES, PIECES = byte_tokenizer(), sentencepiece_tokenizer()
either_tokenizer = pytest.mark.parametrize("tokenizer", [BYTES, PIECES], ids=["bytes", "pieces"])


def stream(text, stop=(), tokenizer=BYTES, prompt="b"):
    """The text emitted for each token up to a stop, then the flush."""
    detokenizer, pieces = Detokenizer(tokenizer, tokenizer.encode(prompt).ids, stop), []
    for token in tokenizer.encode(text).ids:
        if not detokenizer.stopped:
            pieces.append(detokenizer.push(token))
    return [*pieces, detokenizer.flush()]


def take(request, tokens):
    return Generation(request, BYTES, frozenset([END_TOKEN])).take(tokens, [0] * len(tokens))


@either_tokenizer
def test_a_split_character_is_emitted_whole_with_its_last_byte(tokenizer):
    assert stream("🙂語", tokenizer=tokenizer) == ["", "", "", "🙂", "", "", "語", ""]


@either_tokenizer
@pytest.mark.parametrize("prompt", ["日本", "🙂é", "🙂\n", "🙂語"])
def test_an_answer_is_whole_after_a_prompt_that_ends_in_split_characters(tokenizer, prompt):
    assert "".join(stream("語a", tokenizer=tokenizer, prompt=prompt)) == "語a"


@either_tokenizer
@pytest.mark.parametrize("prompt", ["a🙂", "é🙂", "語語語🙂"])
@pytest.mark.parametrize("cut", [1, 2, 3])
def test_a_character_that_the_prompt_began_brings_nothing_into_the_answer(tokenizer, prompt, cut):
    tokens = tokenizer.encode(prompt).ids
    detokenizer = Detokenizer(tokenizer, tokens[:-cut], ())

    assert "".join(map(detokenizer.push, tokens[-cut:] + tokenizer.encode("b a").ids)) == "b a"


@either_tokenizer
@pytest.mark.parametrize("count", [1, 20])
def test_a_prompt_that_ends_in_replacement_characters_is_not_repeated(tokenizer, count):
    assert "".join(stream("b a", tokenizer=tokenizer, prompt="ab" + "\ufffd" * count)) == "b a"


def test_text_in_the_token_of_a_character_cut_short_is_kept():
    letters = [BYTES.id_to_token(token) for token in BYTES.encode(" 語").ids]
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "".join(letters[:2]): 1}, "a"))
    tokenizer.decoder = decoders.ByteLevel()
    detokenizer = Detokenizer(tokenizer, [0], ())

    assert (detokenizer.push(1), detokenizer.flush()) == ("", " ")


def test_a_character_cut_short_by_the_end_is_dropped():
    detokenizer = Detokenizer(BYTES, [], ())
    pieces = [detokenizer.push(token) for token in BYTES.encode("a🙂").ids[:-1]]

    assert "".join(pieces) + detokenizer.flush() == "a"


def test_an_id_beyond_the_vocabulary_has_no_text_even_within_a_character():
    first, *rest = BYTES.encode("語a").ids
    assert "".join(map(Detokenizer(BYTES, [], ()).push, [first, 9999, *rest])) == "語a"


def test_a_words_leading_space_survives_a_decoder_that_strips_the_first():
    assert stream(" a a", tokenizer=PIECES) == [" a", " a", ""]
    assert "".join(stream("b<s> a", tokenizer=PIECES)) == "b a"


def test_no_part_of_a_stop_string_that_spans_tokens_is_emitted():
    assert stream("aENDb", stop=["END"]) == ["a", "", "", "", ""]


def test_held_text_is_released_once_it_cannot_be_a_stop_string():
    assert stream("ENxEN", stop=["END"]) == ["", "", "ENx", "", "", "EN"]


def test_a_stop_string_inside_a_token_keeps_the_text_before_the_earliest():
    assert stream("bab", stop=["ab"], tokenizer=PIECES) == ["b", "", ""]
    assert stream(" ab", stop=["a"], tokenizer=PIECES) == [" ", ""]
    assert stream("ab", stop=["b", "a"], tokenizer=PIECES) == ["", ""]


@pytest.mark.parametrize(
    ("text", "stop", "expected", "stopped"),
    [
        ("a<|im_start|>b", "<|im_start|>", "a", True),
        ("a\n<|im_start|>userb", "\n<|im_start|>user", "a", True),
        ("a<|im_start|>usb<|im_start|>u", "<|im_start|>user", "ausbu", False),
        ("a<|pad|>b", "<|im_start|>", "ab", False),
        ("a<|im_start|>b", "start", "ab", False),
    ],
)
def test_a_stop_string_can_name_a_special_token_that_stays_hidden(text, stop, expected, stopped):
    request = Request("r", [5], max_tokens=len(BYTES.encode(text).ids), stop=(stop,))
    output = take(request, BYTES.encode(text).ids)

    assert (output.text, output.finish_reason) == (expected, "stop" if stopped else "length")


def test_a_special_token_also_stops_when_it_is_spelt_out_but_not_before_min_tokens():
    detokenizer = Detokenizer(BYTES, [], ["<|im_start|>"])
    pieces = [detokenizer.push(BYTES.token_to_id("<|im_start|>"), may_stop=False)]
    pieces += [detokenizer.push(BYTES.token_to_id(letter)) for letter in "a<|im_start|>"]

    assert ("".join(pieces), detokenizer.stopped) == ("a", True)


def texts(**sizes):
    return st.text("ab \né語🙂", **sizes)


@either_tokenizer
@settings(max_examples=150)
@given(prompt=texts(min_size=1), text=texts(), stop=st.none() | texts(min_size=1, max_size=3))
def test_the_pieces_join_to_the_whole_text_up_to_its_stop(tokenizer, prompt, text, stop):
    pieces = stream(text, [stop] if stop else [], tokenizer, prompt)

    assert "".join(pieces) == (text.partition(stop)[0] if stop else text)


@either_tokenizer
@pytest.mark.parametrize("show_special", [False, True], ids=["hidden", "shown"])
@settings(max_examples=75)
@given(prompt=texts(min_size=1), data=st.data())
def test_extending_by_runs_gives_the_text_of_pushing_one_by_one(
    tokenizer, show_special, prompt, data
):
    """Among whole characters are special tokens, and bytes that begin, end or fit no character."""
    strays = [0, *tokenizer.encode("é語🙂").ids]
    parts = texts(max_size=2).map(lambda text: tokenizer.encode(text).ids)
    parts |= st.lists(st.sampled_from(strays), max_size=2)
    tokens = [token for part in data.draw(st.lists(parts, max_size=10)) for token in part]
    prompt = tokenizer.encode(prompt).ids
    by_runs, by_one = (Detokenizer(tokenizer, prompt, (), show_special) for _ in range(2))

    while tokens:
        count = data.draw(st.integers(1, len(tokens)))
        run, tokens = tokens[:count], tokens[count:]
        assert by_runs.extend(run) == "".join(map(by_one.push, run))
    assert by_runs.flush() == by_one.flush()


def test_a_stray_byte_reads_the_same_however_the_characters_before_it_came():
    """Byte fallback garbles the whole run of bytes that a stray one is in."""
    before, after = PIECES.encode("é語").ids, [PIECES.token_to_id(t) for t in ("<0xA9>", "a")]
    by_runs, by_one = (Detokenizer(PIECES, PIECES.encode("b").ids, ()) for _ in range(2))

    text = by_runs.extend(before) + by_runs.extend(after)

    assert text == "".join(map(by_one.push, before + after)) == "é語\ufffda"


def test_resuming_amid_held_stop_text_or_a_split_character_continues_the_same_text():
    tokens = BYTES.encode("a EN🙂語 ENEND never").ids
    request = Request("r", BYTES.encode("go").ids, max_tokens=50, stop=("END",))

    whole = take(request, tokens)
    assert (whole.text, whole.finish_reason) == ("a EN🙂語 EN", "stop")
    for cut in range(1, len(whole.tokens)):
        rest = take(replace(request, resume=tokens[:cut]), tokens[cut:])

        assert take(request, tokens[:cut]).text + rest.text == whole.text
        assert (rest.usage, rest.finish_reason) == (whole.usage, "stop")
