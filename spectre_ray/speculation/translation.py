"""Drafting across vocabularies: each end spells its tokens, and tokenises the other's text.

The protocol stays as it is, with positions in the target's tokens, and neither end needs the
other's tokenizer. A translated draft is a guess like any other, so no answer depends on this file.
"""

import codecs
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import accumulate

import numpy as np
from llguidance import LLTokenizer
from msgspec.structs import replace

from spectre_ray.channel.messages import (
    Ask,
    Close,
    Lost,
    Message,
    Open,
    Ready,
    Reply,
    Spelling,
    rows_of,
)
from spectre_ray.engine.engine import Engine
from spectre_ray.engine.slots import COLUMNS, MAX_REQUESTS, MAX_RUN, Grades, Ints, Mask, Tokens
from spectre_ray.models.tokenization import Tokenization
from spectre_ray.models.turns import ChatFormat, Turn
from spectre_ray.speculation.compression import compress

_UNSETTLED_TOKENS = 3  # at the end of a drafter's text, which more text may yet cut differently


class Language:
    """One model's tokens and chat format."""

    def __init__(self, vocabulary: LLTokenizer, chat: ChatFormat, ends: Collection[int]) -> None:
        self.encode, self.decode = vocabulary.tokenize_bytes, vocabulary.decode_bytes
        self.chat, self.end_tokens = chat, list(ends)
        self._piece = cache(lambda token: vocabulary.decode_bytes([token]))

    @classmethod
    def of(cls, engine: Engine) -> "Language":
        return cls(engine.compiler.vocabulary, engine.chat_format, engine.end_tokens)

    @classmethod
    def read(cls, tokenization: Tokenization, ends: Collection[int]) -> "Language":
        vocabulary = LLTokenizer(tokenization.tokenizer_json, slices=[])
        return cls(vocabulary, tokenization.chat_format, ends)

    def prompt(self, turns: list[Turn]) -> list[int]:
        return self.encode(self.chat.join(turns)) or [0]

    def turns(self, context: Tokens) -> list[Turn]:
        return self.chat.split(self.decode(context.tolist()))

    def sizes(self, tokens: list[int]) -> list[int]:
        return [len(self._piece(token)) for token in tokens]

    def spell(self, tokens: Tokens, is_spoken: Mask | bool = True) -> Spelling:
        pairs = zip(tokens.tolist(), np.broadcast_to(is_spoken, len(tokens)).tolist(), strict=True)
        pieces = [self._piece(token) if spoken else b"" for token, spoken in pairs]
        return Spelling(np.array(list(map(len, pieces)), np.int32), b"".join(pieces))

    def drafts(self, reply: Reply, most: Ints) -> tuple[Tokens, Ints, Grades]:
        """A reply in these tokens. Each has the lowest grade of the drafter's that it overlaps.

        Only a character that is cut short is held back. More text could extend nearly any last
        token, but it does so for fewer than one in ten, and the verifier catches those.
        """
        assert reply.spelling
        shape = len(most), int(most.max())
        tokens, grades = np.zeros(shape, np.int32), np.zeros(shape, np.uint8)
        counts, start = np.zeros_like(most), 0
        all_ends = reply.spelling.sizes.reshape(reply.shape).cumsum(axis=1).tolist()
        their_grades = reply.grades.reshape(reply.shape).tolist()
        for row, (ends, theirs) in enumerate(zip(all_ends, their_grades, strict=True)):
            text, start = reply.spelling.text[start : start + ends[-1]], start + ends[-1]
            _, whole = codecs.utf_8_decode(text, "replace", False)
            draft = self.encode(text[:whole] or text)[: most[row]]
            counts[row], tokens[row, : len(draft)] = len(draft), draft
            spans = overlaps(self.sizes(draft), ends)
            grades[row, : len(draft)] = [min(theirs[span], default=0) for span in spans]
        width = max(1, counts.max())
        return tokens[:, :width], counts, grades[:, :width]


def overlaps(sizes: list[int], ends: list[int]) -> Iterator[slice]:
    """A text is cut in two ways. For each piece of these sizes, the others that it touches."""
    for size, end in zip(sizes, accumulate(sizes), strict=True):
        yield slice(bisect_right(ends, end - size), bisect_left(ends, end) + 1)


@dataclass
class _Reading:
    """How far a drafter has read one session's text."""

    session: int
    position: int  # the target's tokens that it has
    settled: int  # its own tokens for them that will not change
    tail: bytes = b""  # the text after those
    round: int = 0


class Translator:
    """A drafter's end of one lease. Its sessions see only messages in their own tokens."""

    def __init__(
        self,
        language: Language,
        window: int,
        send: Callable[[Message], None],
        is_full: Callable[[], bool],
    ) -> None:
        self._language, self._window, self._send, self._is_full = language, window, send, is_full
        self._readings: dict[int, _Reading] = {}  # by the target's row

    def receive(self, message: Message) -> Message | None:
        match message:
            case Open(turns=[_, *_] as turns):
                return self._open(message, turns)
            case Ask(spelling=Spelling() as spelling):
                return self._ask(message, spelling)
            case Close(sessions):
                self._forget(sessions.tolist())
                return message
        return None

    def send(self, message: Message) -> None:
        match message:
            case Reply():
                tokens = message.tokens.reshape(message.shape)
                has_ended = np.isin(tokens, self._language.end_tokens).cumsum(axis=1) > 0
                is_spoken = (COLUMNS[: tokens.shape[1]] < message.counts[:, None]) & ~has_ended
                spelling = self._language.spell(message.tokens, is_spoken.ravel())
                message = replace(message, spelling=spelling)
            case Ready(sessions):
                positions = [self._readings[row].position for row in rows_of(sessions).tolist()]
                message = replace(message, positions=np.array(positions, np.int64))
            case Lost(sessions):
                self._forget(sessions.tolist())
        self._send(message)

    def _open(self, message: Open, turns: list[Turn]) -> Open | None:
        row = message.session % MAX_REQUESTS
        if (old := self._readings.get(row)) and old.session >= message.session:
            return None
        if not old and self._is_full():  # which spares it tokenising the prompt
            self._send(Lost(np.array([message.session])))
            return None
        tokens = np.array(self._language.prompt(turns), np.int32)
        if len(tokens) + 2 * MAX_RUN > self._window:  # the target could count only its own tokens
            tokens = compress(tokens, self._window)
        self._readings[row] = _Reading(message.session, message.position, len(tokens))
        sampling = message.sampling.likeliest(answer_start=len(tokens))
        return replace(
            message, tokens=tokens, position=len(tokens), sampling=sampling, propose=False
        )

    def _ask(self, ask: Ask, spelling: Spelling) -> Ask:
        """A row that it cannot place gets a base that no session has, and so is refused."""
        bases, committed, assumed = np.zeros((3, len(ask.sessions)), np.int64)
        bases[:], tokens, first = self._window + 1, list[int](), 0
        offsets = [0, *spelling.sizes.cumsum().tolist()]
        rows = np.array([ask.sessions, ask.bases, ask.committed, ask.assumed]).T.tolist()
        for index, (session, base, count, guessed) in enumerate(rows):
            reading, first = self._readings.get(session % MAX_REQUESTS), first + count + guessed
            is_new = reading and reading.session == session and reading.round < ask.round
            if not (
                reading and is_new and 0 <= (unread := base + count - reading.position) <= count
            ):
                continue
            start, middle, end = (offsets[first - back] for back in (guessed + unread, guessed, 0))
            bases[index], reading.round, reading.position = reading.settled, ask.round, base + count
            settled, rest = self._read(reading, spelling.text[start:middle])
            if guessed:
                rest = self._language.encode(reading.tail + spelling.text[middle:end])
            committed[index], assumed[index] = len(settled), len(rest)
            tokens += settled + rest
        own = np.array(tokens, np.int32)
        return replace(ask, bases=bases, committed=committed, assumed=assumed, tokens=own)

    def _read(self, reading: _Reading, text: bytes) -> tuple[list[int], list[int]]:
        """Returns the tokens that this text settles, and the ones after them."""
        tokens = self._language.encode(reading.tail + text)
        settled, rest = tokens[:-_UNSETTLED_TOKENS], tokens[-_UNSETTLED_TOKENS:]
        reading.settled, reading.tail = reading.settled + len(settled), self._language.decode(rest)
        return settled, rest

    def _forget(self, sessions: Collection[int]) -> None:
        for session in sessions:
            reading = self._readings.get(session % MAX_REQUESTS)
            if reading and reading.session == session:
                del self._readings[session % MAX_REQUESTS]
