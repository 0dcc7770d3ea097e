"""Targets outside the fleet: what they send the gateway, and how much of it the router believes.

Such a target is another team's process. It chooses neither its id nor its limits, it cannot lend,
and no figure of its own can overflow the router's arithmetic.
"""

from collections.abc import Collection
from hashlib import sha256
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, convert
from msgspec.structs import replace

from spectre_ray.controller.policy import MAX_GAMMA, Policy
from spectre_ray.router.overrides import Overrides
from spectre_ray.router.reports import Grant, Hardware, Load, Profile, Report
from spectre_ray.speculation.settings import Borrowing
from spectre_ray.worker.commands import Assign
from spectre_ray.worker.status import Status

ROUTE = "/fleet/targets"
OUTSIDE = "outside"
"""In place of such a target's node and device."""

_SMALLEST, _LARGEST = 1e-9, 10**15  # of a figure that is not 0
_MOST_CHARACTERS, _MOST_ENTRIES = 256, 2000
_CURVE_KEY_CHARACTERS = 40

Name = Annotated[str, Meta(min_length=1, max_length=64)]
_Size = Annotated[int, Meta(ge=1)]


class Description(Struct, frozen=True):
    """What an outside target is, by its own account."""

    name: Name
    vocabulary: str
    spells_bytes: bool
    parameters: _Size
    weight_bytes: _Size
    window: _Size
    gpus: Annotated[int, Meta(ge=0, le=1024)]
    gpu_kind: Name | None  # as `gpu_prices` names it
    gamma: Annotated[int, Meta(ge=2, le=MAX_GAMMA)]
    policy: Policy
    drafters: frozenset[Name] | None
    protocol: int  # of its channel


class OutsideReport(Struct, frozen=True):
    """The body of a PUT to `ROUTE`."""

    version: Literal[1]
    description: Description
    load: Load
    status: Status


class OutsideOrders(Struct, frozen=True):
    """The answer to it."""

    assign: Assign | None  # none if it should keep the last


def read_report(body: Any) -> OutsideReport:
    """From decoded JSON. Raises `ValueError` with the cause."""
    report = convert(_bounded(body), OutsideReport)
    if len(report.status.address.public_key) != _CURVE_KEY_CHARACTERS:
        raise ValueError("its public key is not one of CURVE's")
    return report


def as_report(sent: OutsideReport, grant: Grant, models: Collection[str]) -> Report:
    """`models` are all the fleet's."""
    about, status = sent.description, sent.status
    # From the API key too, so that no other can report in its name.
    unique = sha256(f"{grant.key} {status.address.public_key}".encode()).hexdigest()[:8]
    profile = Profile(
        id=f"{about.name}#{unique}",
        model=about.name,
        node=OUTSIDE,
        pid=0,
        vocabulary=about.vocabulary,
        spells_bytes=about.spells_bytes,
        parameters=about.parameters,
        weight_bytes=about.weight_bytes,
        window=about.window,
        borrowing=Borrowing(about.policy, about.gamma),
        drafters=about.drafters,
        protocol=about.protocol,
        hardware=Hardware(about.gpus, about.gpu_kind),
        joined_from=f"key {grant.key}",
        outside=grant,
    )
    load = replace(
        sent.load,
        requests=min(sent.load.requests, grant.max_sessions),
        sustained_requests=min(sent.load.sustained_requests, grant.max_sessions),
        batch_capacity=grant.max_sessions,
        speed_up=sent.load.speed_up or 1.0,
        lent_share=0.0,
        gpu_utilization=None,
        gpu_memory=None,
    )
    accounts = {k: v for k, v in status.accounts.items() if k in models}
    status = replace(status, accounts=accounts, kv_blocks=0, kv_blocks_used=0, fallbacks={})
    status = replace(status, lent=[], lent_s=0.0, lent_s_by_model={}, draft_sessions=0)
    return Report(profile, load, status, Overrides())


def _bounded(value: Any, depth: int = 8) -> Any:
    match value:
        case bool() | None:
            return value
        case int() | float():
            return min(value, _LARGEST) if value >= _SMALLEST else 0
        case str() if len(value) <= _MOST_CHARACTERS and value.isprintable():
            return value
        case list() if depth and len(value) <= _MOST_ENTRIES:
            return [_bounded(each, depth - 1) for each in value]
        case dict() if depth and len(value) <= _MOST_ENTRIES:
            return {key: _bounded(each, depth - 1) for key, each in value.items()}
    raise ValueError(
        f"its texts must be printable and within {_MOST_CHARACTERS} characters, "
        f"and its lists within {_MOST_ENTRIES} entries"
    )
