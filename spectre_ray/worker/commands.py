"""What a replica and its engine process say to each other."""

from typing import TypeAlias

from msgspec import Struct

from spectre_ray.channel.lease import Lease
from spectre_ray.controller.policy import Policy
from spectre_ray.emulation.loading import Emulation
from spectre_ray.engine.engine import Limits
from spectre_ray.engine.request import Output, Request
from spectre_ray.engine.setup import Rank, Setup
from spectre_ray.speculation.settings import Borrowing, Lending
from spectre_ray.worker.status import Status

CHANNEL_PORTS = (27600, 27699)

PROGRESS = b"+"
"""Answers a health check, in place of its echo, if loading has moved on since the last one."""


class EngineSpec(Struct, frozen=True):
    """All that an engine process is started with."""

    checkpoint: str  # a folder
    limits: Limits
    setup: Setup = Setup()
    chat_template: str | None = None  # a file
    rank: Rank | None = None
    emulation: Emulation | None = None  # in place of `setup`
    borrowing: Borrowing = Borrowing()
    lending: Lending = Lending()
    host: str = "127.0.0.1"
    ports: tuple[int, int] = CHANNEL_PORTS


class Submit(Struct, frozen=True, tag=True):
    request: Request


class Cancel(Struct, frozen=True, tag=True):
    request_id: str


class Assign(Struct, frozen=True, tag=True):
    """The policy to run, and every lease to hold. A replica borrows or lends, never both."""

    policy: Policy
    borrow: tuple[Lease, ...] = ()
    lend: tuple[Lease, ...] = ()


class Configure(Struct, frozen=True, tag=True):
    """New settings, for the requests in flight too. The policy in force stays `Assign`'s."""

    borrowing: Borrowing
    lending: Lending


class Outputs(Struct, frozen=True, tag=True):
    outputs: list[Output]


class Failed(Struct, frozen=True, tag=True):
    cause: str


Command: TypeAlias = Submit | Cancel | Assign | Configure
Event: TypeAlias = Outputs | Status | Failed
