"""Lays out a fleet's status for a terminal."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from spectre_ray.bench.text import printable

_DECISIONS_SHOWN = 5

Json = dict[str, Any]


def status_tables(status: Json) -> Group:
    return Group(*_parts(status))


def _parts(status: Json) -> Iterator[RenderableType]:
    replicas, pairings = status["replicas"], status["pairings"]
    roles = {each[end]: end for each in pairings for end in ("target", "drafter")}
    rows = [_replica(each, roles.get(each["id"], "-")) for each in replicas]
    for model in status["models"]:
        if model["starting"] or not model["running"]:
            state = f"{model['starting']} starting" if model["starting"] else model["state"]
            rows.append([model["name"], state])
    if emulated := sorted({each["model"] for each in replicas if each["device"] == "emulated"}):
        yield Text(f"The figures of these models are emulated: {printable(', '.join(emulated))}\n")
    yield _table(["Replica", "Role", "Policy"], ["Running", "Waiting", "Busy", "Lent", "KV"], rows)

    if pairings:
        figures = ["r", "r*", "L", "Speed-up", "Missed"]
        yield Text()
        yield _table(["Drafter → target", "Last round"], figures, map(_pairing, pairings))
    yield from _section("Why", list(_reasons(status)) or ["No replica is awake."])
    faults = status.get("policy_faults", {}).items()
    yield from _section("Failing policies", [f"{function}: {cause}" for function, cause in faults])
    recent = status["decisions"][:_DECISIONS_SHOWN]
    lines = [f"{each['age_s']:.0f} s ago, {each['subject']}: {each['reason']}" for each in recent]
    yield from _section("Recent decisions", lines)


def _replica(replica: Json, role: str) -> list[str]:
    load = replica["load"]
    shares = (
        load["busy_share"],
        load["lent_share"],
        replica["kv_blocks_used"] / replica["kv_blocks"],
    )
    counts = str(replica["running"]), str(replica["waiting"])
    return [replica["id"], role, replica["policy"], *counts, *(f"{min(s, 1):.0%}" for s in shares)]


def _pairing(pairing: Json) -> list[str]:
    mode = pairing["mode"] if any(pairing["rounds"].values()) else "ready"
    keys = "rollback_ratio", "r_star", "accepted_length", "speed_up"
    return [
        f"{pairing['drafter']} → {pairing['target']}",
        "breaker open" if pairing["breaker"] == "open" else mode,
        *("-" if pairing[key] is None else f"{pairing[key]:.2f}" for key in keys),
        str(pairing["missed_deadlines"]),
    ]


def _reasons(status: Json) -> Iterator[str]:
    for pairing in status["pairings"]:
        off = (
            f"; its last round had no draft: {pairing['off_reason']}"
            if pairing["off_reason"]
            else ""
        )
        yield f"{pairing['drafter']} → {pairing['target']}: {pairing['reason']}{off}"
    for replica in status["replicas"]:
        if replica["unpaired_reason"]:
            yield f"{replica['id']}: {replica['unpaired_reason']}"
        if replica["withheld_reason"]:
            yield f"{replica['id']} does not lend: it {replica['withheld_reason']}"


def _table(words: list[str], figures: list[str], rows: Iterable[Sequence[str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in words + figures:
        table.add_column(heading, justify="left" if heading in words else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(entry)) for entry in row))
    return table


def _section(title: str, lines: list[str]) -> Iterator[Text]:
    if lines:
        yield Text(f"\n{title}", "bold")
        yield from (Text(f"- {printable(line)}") for line in lines)
