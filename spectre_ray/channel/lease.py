"""The permission for one target to use one drafter, and the way there."""

from hashlib import sha512
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from spectre_ray.channel.messages import Ask, Message, Open, Spelling
from spectre_ray.engine.slots import MAX_REQUESTS

_MOST_TEXT_BYTES = 256 << 10  # which the drafter tokenises between two steps


class Address(Struct, frozen=True):
    """How to reach a replica as a drafter, and to know it as a target."""

    ipc: str
    tcp: str | None  # bound only once it lends to another node
    public_key: str


class Lease(Struct, frozen=True):
    id: str  # unguessable, and on every frame
    target: str  # replica ids
    drafter: str
    transport: Literal["ipc", "tcp"]
    target_key: str  # CURVE public keys; the secret ones never leave their processes
    drafter_key: str
    window: int  # the drafter's longest sequence
    endpoint: str | None = None  # known once the drafter holds the lease
    shares_cores: bool = False  # the two cannot both run at full speed
    through_text: bool = False  # their vocabularies differ
    is_outside: bool = False  # the target is not the fleet's, and so is not trusted
    max_sessions: int = MAX_REQUESTS  # the target's slots from this one on get none

    def confine(self, message: Message) -> Message | None:
        """What the drafter takes of its target's message."""
        if not self.is_outside:
            return message
        match message:
            case Open(session=session) if session % MAX_REQUESTS >= self.max_sessions:
                return None
            case Open(turns=turns) if sum(1 + len(each.text) for each in turns) > _MOST_TEXT_BYTES:
                return None
            case Ask(spelling=Spelling(text=text)) if len(text) > _MOST_TEXT_BYTES:
                return None
            case Open():
                # Longer than any salt of the fleet's own, so it cannot name their caches.
                salt = sha512(self.target.encode() + b"\0" + message.cache_salt).digest()
                sampling = message.sampling.likeliest(message.sampling.answer_start)
                return replace(message, sampling=sampling, propose=False, cache_salt=salt)
        return message
