"""A drafter with another vocabulary: real tokenizers, and models that know one text by heart."""

import json
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLTokenizer
from msgspec import structs
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers
from tokenizers.trainers import BpeTrainer

from spectre_ray.channel.messages import Ask, Lost, Open, Reply, Spelling
from spectre_ray.config.schema import FleetConfig
from spectre_ray.config.survey import survey
from spectre_ray.controller.policy import Policy
from spectre_ray.engine.engine import Engine, Limits
from spectre_ray.engine.plan import Picks
from spectre_ray.engine.request import Request, Sampling
from spectre_ray.models.turns import NO_CHAT_FORMAT, ChatFormat
from spectre_ray.router.eligibility import cannot_pair
from spectre_ray.speculation.settings import Verification
from spectre_ray.speculation.translation import Language
from tests.support.checkpoints import byte_tokenizer, write_checkpoint
from tests.support.memory_fleet import Faults, MemoryFleet, make_engine, make_request, paired, plain
from tests.support.twins import reversed_twin

TEXTS = {
    "words": "The quick brown fox jumps over the lazy dog, and then another fox follows it home. ",
    "CJK": "今天的天气很好，我们一起去公园散步吧。東京は日本の首都です。",  # noqa: RUF001
    "emoji": "Well 👍🏽 done 🎉🎉 family 👨‍👩‍👧 flag 🇯🇵 ok ",
    "digits": "In 1984 it cost 1234567.89, or 3.14159265 times 20261230. ",
    "spaces": "def f(x):\n        if x:\n\t\treturn   1\n\n\n    pass      # end\n",
}
END = "<|end|>"


@cache
def tokenizer(kind):
    """Byte-level with a large or a small vocabulary, or in SentencePiece's style."""
    if kind == "pieces":
        made = Tokenizer(models.BPE(byte_fallback=True))
        made.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
        made.pre_tokenizer = pre_tokenizers.Split("▁", "merged_with_next")
        spaces, fused = decoders.Replace("▁", " "), decoders.Fuse()
        made.decoder = decoders.Sequence([spaces, decoders.ByteFallback(), fused])
        made.train_from_iterator(
            [TEXTS["words"], TEXTS["digits"]], BpeTrainer(vocab_size=90, show_progress=False)
        )
        spec = json.loads(made.to_str())
        vocab = spec["model"]["vocab"]
        vocab |= {f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)}
        made = Tokenizer.from_str(json.dumps(spec))
    else:
        made = Tokenizer(models.BPE())
        made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        made.decoder = decoders.ByteLevel()
        size, alphabet = {"coarse": 450, "fine": 300}[kind], pre_tokenizers.ByteLevel.alphabet()
        trainer = BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
        made.train_from_iterator(TEXTS.values(), trainer)
    made.add_special_tokens([AddedToken(END)])
    return made


@cache
def language(kind):
    vocabulary = LLTokenizer(tokenizer(kind).to_str(), slices=[])
    return Language(vocabulary, NO_CHAT_FORMAT, [tokenizer(kind).token_to_id(END)])


class Reciter:
    """A runner that goes on with `text` in its own tokens, but only from a true start of it."""

    is_async = False

    def __init__(self, kind, text):
        self.language, self.text = language(kind), text

    def can_chain(self, slots, plan):
        return False

    def launch(self, slots, plan):
        shape = len(plan.slots), max(1, plan.picks.max())
        picks = Picks(np.zeros(shape, np.int32), 0 * plan.picks, np.full(shape, 0.9))
        for row, slot in enumerate(plan.slots):
            for index in range(plan.picks[row]):
                length = slots.length[slot] + index
                picks.tokens[row, index] = token = self.next(slots.tokens[slot, :length])
                picks.counts[row] += 1
                if token != slots.tokens[slot, length]:
                    break
        return lambda: picks

    def next(self, tokens):
        said = self.language.decode(tokens.tolist())
        rest = self.text[len(said) :] * self.text.startswith(said)
        return [*self.language.encode(rest[:60]), *self.language.end_tokens][0]


def reciting(kinds, text, policy=Policy.ORDINARY, faults=None, window=2000, chat=NO_CHAT_FORMAT):
    fleet, nodes = MemoryFleet(faults), []
    for name, kind, size in zip(("target", "drafter"), kinds, (2000, window), strict=True):
        ends, runner = frozenset(language(kind).end_tokens), Reciter(kind, text.encode())
        engine = Engine(runner, tokenizer(kind), ends, Limits(size, 256), chat_format=chat)
        nodes.append(fleet.add(name, engine, 0.1 if name == "target" else 0.005, policy=policy))
    fleet.pair(tuple(nodes), through_text=nodes[1:])
    return fleet, *nodes


def recite(fleet, target, kind, text, requests=1):
    for number in range(requests):
        prompt = language(kind).encode(text[: 3 + number].encode())
        target.submit(Request(f"r{number}", prompt, 1500))
    fleet.run()
    answers = [fleet.answer(f"r{number}") for number in range(requests)]
    for number, answer in enumerate(answers):
        said = language(kind).decode(answer.tokens)
        assert said.removesuffix(END.encode()) == text[3 + number :].encode()
    return answers[0].usage


PAIRS = [("coarse", "fine"), ("fine", "coarse"), ("coarse", "pieces"), ("pieces", "coarse")]


@pytest.mark.parametrize("kinds", PAIRS, ids="-".join)
@pytest.mark.parametrize("name", TEXTS)
def test_a_drafter_that_knows_the_text_has_drafts_accepted_however_it_is_cut(name, kinds):
    fleet, target, _ = reciting(kinds, text := TEXTS[name] * 4)
    usage = recite(fleet, target, kinds[0], text)
    # Four in five is the most. A drafter with smaller tokens gets less far in its four steps.
    assert usage.accepted >= (0.75 if kinds[1] == "coarse" else 0.5) * usage.completion_tokens
    assert not fleet.messages(Lost)


@pytest.mark.parametrize("policy", [Policy.PARALLEL, Policy.HYBRID, Policy.AUTO])
def test_every_policy_drafts_through_text_for_a_batch(policy):
    text = "".join(TEXTS.values())
    fleet, target, _ = reciting(("fine", "coarse"), text, policy)
    usage = recite(fleet, target, "fine", text, requests=3)
    assert usage.accepted > 0.4 * usage.completion_tokens
    assert policy is Policy.AUTO or any(ask.assumed.any() for ask in fleet.messages(Ask))


@pytest.mark.parametrize("seed", range(4))
def test_the_drafter_keeps_its_place_when_frames_are_lost_repeated_and_late(seed):
    text, faults = "".join(TEXTS.values()) * 2, Faults(0.04, 0.1, 0.2, max_delay_s=0.05, seed=seed)
    fleet, target, _ = reciting(("fine", "coarse"), text, Policy.HYBRID, faults)
    usage = recite(fleet, target, "fine", text, requests=2)
    assert usage.accepted > 0.8 * usage.drafted > 0.2 * usage.completion_tokens


@pytest.mark.parametrize("seed", range(4))
def test_corrupt_frames_harm_no_answer(seed):
    text = "".join(TEXTS.values())
    fleet, target, _ = reciting(PAIRS[seed], text, faults=Faults(corruption=0.08, seed=seed))
    assert recite(fleet, target, PAIRS[seed][0], text, requests=2).drafted


def test_the_drafter_ends_up_with_the_tokens_that_it_would_have_cut_itself():
    fleet, target, drafter = reciting(("fine", "coarse"), text := " " + TEXTS["words"] * 3)
    target.submit(Request("r", language("fine").encode(b" The"), 1500))
    fleet.run_to("r", 100)
    slots = drafter.engine.slots
    (slot,) = slots.length.nonzero()[0]
    assert slots.tokens[slot, :25].tolist() == language("coarse").encode(text.encode())[:25]


def test_a_text_that_takes_more_tokens_than_the_drafter_has_room_for_is_compressed():
    text = TEXTS["CJK"] * 9
    fleet, target, drafter = reciting(("coarse", "pieces"), text, window=200)
    prompt = language("coarse").encode(text[:-60].encode())
    assert len(prompt) < 190 < len(language("pieces").encode(text[:-60].encode()))
    target.submit(Request("r", prompt, 8))
    fleet.run(until=lambda: fleet.messages(Reply))
    assert drafter.engine.slots.length.max() < 200


def test_the_drafter_reads_the_conversation_in_its_own_format():
    fleet, target, drafter = reciting(("coarse", "fine"), "")
    openers = ((b"[A]", "assistant"), (b"[U]", "user"))
    target.engine.chat_format = ChatFormat(b"[U]", b"[S]", b"[U]", b"[U]", b"[A]", openers)
    fleet.pair()
    fleet.pair((target, drafter), through_text=[drafter])
    target.submit(
        Request("r", language("coarse").encode(b"[S]Be brief[U]Hi[A]"), 9, ignore_eos=True)
    )
    fleet.run(until=lambda: drafter.engine.slots.length.any())
    read = language("fine").decode(
        drafter.engine.slots.tokens[drafter.engine.slots.requests].tolist()
    )
    assert read.startswith(b"Be brief\n\nUser: Hi\n\nAssistant:\n")


def reply_of(*pieces, grades=None):
    sizes, one = np.array(list(map(len, pieces)), np.int32), np.ones(1, np.int64)
    grades = np.array(grades or [0] * len(pieces), np.uint8)
    spelling = Spelling(sizes, b"".join(pieces))
    return Reply(1, one, one * len(pieces), 0 * sizes, grades, 0, 0, spelling=spelling)


def test_a_token_has_the_lowest_grade_of_those_that_it_was_made_from():
    reply = reply_of(b" f", b"ox", b" the", grades=[7, 2, 5])
    tokens, counts, grades = language("coarse").drafts(reply, np.array([4]))
    assert [language("coarse").decode([token]) for token in tokens[0]] == [b" fox", b" the"]
    assert (counts.tolist(), grades.tolist()) == ([2], [[2, 5]])


def test_a_character_that_is_cut_short_is_held_back():
    tokens, counts, _ = language("coarse").drafts(reply_of(b" fox", b"\xf0\x9f"), np.array([4]))
    assert language("coarse").decode(tokens[0, : counts[0]].tolist()) == b" fox"


@given(st.lists(st.binary(max_size=6), min_size=1, max_size=5), st.sampled_from(["fine", "pieces"]))
def test_any_bytes_make_a_draft_that_fits_and_spells_their_start(pieces, kind):
    pieces = [piece.replace(b"\xff", b"").replace("▁".encode(), b"") for piece in pieces]
    tokens, counts, grades = language(kind).drafts(reply_of(*pieces), np.array([3]))
    assert counts[0] <= 3
    assert tokens.shape == grades.shape
    assert b"".join(pieces).startswith(language(kind).decode(tokens[0, : counts[0]].tolist()))


@pytest.fixture(scope="module")
def translated_twin(tmp_path_factory, tiny):
    return reversed_twin(tiny, tmp_path_factory.mktemp("twin"))


@pytest.mark.parametrize(
    "sampling", [Sampling(), Sampling(0.5, seed=7), Sampling(frequency_penalty=1.5)]
)
def test_a_real_models_answer_is_unchanged(tiny, translated_twin, sampling):
    fleet = MemoryFleet()
    target = fleet.add("target", make_engine(tiny))
    drafter = fleet.add("drafter", make_engine(translated_twin), 0.01)
    fleet.pair((target, drafter), through_text=[drafter])
    target.submit(request := make_request(sampling=sampling))
    fleet.run()
    assert fleet.answer("r0").tokens == plain(make_engine(tiny), request).tokens
    assert fleet.answer("r0").usage.accepted >= 8


def test_beside_a_drafter_with_distributions_a_translated_draft_counts_as_certain(
    tiny, fair, translated_twin
):
    """So each of its tokens is accepted as often as the target would have picked it."""
    fleet, engine, seen = MemoryFleet(), make_engine(tiny), []
    launch = engine.runner.launch
    engine.runner.launch = lambda slots, plan: seen.append(plan) or launch(slots, plan)
    target = fleet.add(
        "target", engine, policy=Policy.ORDINARY, verification=Verification.REJECTION
    )
    direct = fleet.add("direct", make_engine(fair), 0.01)
    foreign = fleet.add("foreign", make_engine(translated_twin), 0.01)
    fleet.pair((target, direct), (target, foreign), through_text=[foreign])
    for number in range(2):
        target.submit(make_request(number, sampling=Sampling(1.0, seed=number)))
    fleet.run()
    assert sorted(each.propose for each in fleet.messages(Open)) == [False, True]
    mixed = [
        plan for plan in seen if plan.proposals and len(plan.slots) == 2 and plan.drafted.all()
    ]
    assert mixed
    for plan in mixed:
        assert np.allclose(plan.proposals.chances[:, 0].sum(axis=1), 1)


def test_an_end_token_in_the_embeddings_padding_does_not_stop_a_pairing(tiny, tmp_path):
    fleet, padded = MemoryFleet(), write_checkpoint(tmp_path, vocab_size=264, eos_token_id=260)
    target, drafter = (
        fleet.add("target", make_engine(padded)),
        fleet.add("d", make_engine(tiny), 0.01),
    )
    fleet.pair((target, drafter), through_text=[drafter])
    target.submit(make_request(max_tokens=20))
    fleet.run()
    assert fleet.answer("r0").usage.drafted


def test_a_fine_tune_with_an_added_pad_token_pairs_directly_with_its_bases_drafter(tiny, tmp_path):
    (padded := byte_tokenizer()).add_special_tokens(["<pad>"])
    tuned = write_checkpoint(tmp_path, tokenizer=padded, vocab_size=260)
    listed = [{"name": str(each)[-60:], "source": str(each)} for each in (tuned, tiny)]
    target, drafter = (each.profile() for each in survey(FleetConfig.parse({"models": listed})))
    assert cannot_pair(target, drafter) is None
    assert target.shares_vocabulary_with(drafter)

    fleet, node, _ = paired(make_engine(tuned), make_engine(tiny))
    node.submit(request := structs.replace(make_request(), prompt=[259, 7, 8]))
    fleet.run()
    assert fleet.answer("r0").tokens == plain(make_engine(tuned), request).tokens
    assert fleet.answer("r0").usage.accepted
