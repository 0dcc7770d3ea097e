"""The permission for one target to use one drafter, and the way there."""

from typing import Literal

from msgspec import Struct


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
