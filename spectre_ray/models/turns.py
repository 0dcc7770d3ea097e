"""Takes a prompt apart into its turns, and puts turns together in another model's chat format.

A drafter of another family has never seen its target's markers. Only they are exchanged: what the
target's template wrote inside a turn, such as its list of tools, is what the drafter must imitate.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from os.path import commonprefix
from typing import Literal, TypeAlias

from msgspec import Struct

Role = Literal["system", "user", "assistant"]
Render: TypeAlias = Callable[[list[dict[str, str]]], str]


class Turn(Struct, frozen=True, array_like=True):
    role: Role
    text: bytes


class ChatFormat(Struct, frozen=True):
    """What a template writes around the messages. The defaults are for a model that has none."""

    opening: bytes = b"User: "  # of a conversation with no system message
    to_system: bytes = b""
    system_to_user: bytes = b"\n\nUser: "
    to_user: bytes = b"\n\nUser: "  # after an answer
    to_assistant: bytes = b"\n\nAssistant:\n"
    openers: tuple[tuple[bytes, Role], ...] = ()  # by which a turn is recognised in a prompt

    @classmethod
    def of(cls, render: Render, markers: Iterable[str]) -> "ChatFormat":
        """Found by rendering a conversation. `markers` are the tokenizer's added tokens."""
        roles = "user", "assistant", "user"
        if not (seams := _seams(render, roles)):
            return cls()
        opening, to_answer, to_user, prompting = seams
        to_assistant = _common_start(to_answer, prompting)
        # Where there is no system turn, its text goes at the head of the first user's.
        to_system, system_to_user, *_ = _seams(render, ("system", *roles)) or (opening, b"\n\n")
        named: dict[bytes, Role] = {system_to_user: "user", to_user: "user"}
        named[to_assistant] = "assistant"
        spelt = [marker.encode() for marker in markers if marker.strip()]
        openers = tuple(
            (seam[min(starts) :], role)
            for seam, role in named.items()
            if (starts := [seam.index(marker) for marker in spelt if marker in seam])
        )
        return cls(opening, to_system, system_to_user, to_user, to_assistant, openers)

    def split(self, prompt: bytes) -> list[Turn]:
        """The first is the system's, and the only one of a prompt that is no conversation."""
        roles = dict(self.openers)
        pattern = b"|".join(map(re.escape, sorted(roles, key=len, reverse=True)))
        head, *parts = re.split(b"(%s)" % pattern, prompt) if roles else [prompt]
        if not parts:
            return [Turn("system", prompt)]
        turns = [Turn(roles[o], text) for o, text in zip(parts[::2], parts[1::2], strict=True)]
        if head.startswith(self.opening):
            return [Turn("system", b""), Turn("user", head.removeprefix(self.opening)), *turns]
        head = head.removeprefix(_common_start(head, self.to_system))
        if turns[0].role == "assistant":  # no marker came between the system's text and the user's
            return [Turn("system", b""), Turn("user", head), *turns]
        return [Turn("system", head), *turns]

    def join(self, turns: Sequence[Turn]) -> bytes:
        system, *rest = turns
        if not rest:
            return system.text
        seams = {"system": self.to_user, "user": self.to_user, "assistant": self.to_assistant}
        head = self.to_system + system.text + self.system_to_user if system.text else self.opening
        return head + rest[0].text + b"".join(seams[turn.role] + turn.text for turn in rest[1:])


NO_CHAT_FORMAT = ChatFormat()


def _common_start(one: bytes, other: bytes) -> bytes:
    return commonprefix([one, other]) or b""  # noqa: RUF071


def _seams(render: Render, roles: Sequence[str]) -> list[bytes] | None:
    """What comes before, between and after messages of these roles, if it writes each once."""
    try:
        seams = render([{"role": role, "content": "\ue000"} for role in roles]).split("\ue000")
    except Exception:  # a template can refuse in any way that Python can
        return None
    return [seam.encode() for seam in seams] if len(seams) == len(roles) + 1 else None
