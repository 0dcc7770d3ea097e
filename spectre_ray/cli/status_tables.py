"""Lays out a fleet's status for a terminal."""

from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from spectre_ray.router.savings import PERIODS_S
from spectre_ray.terminal import printable

_DECISIONS_SHOWN = 5
_IDLE_S = 10

Json = dict[str, Any]


class Period(StrEnum):
    HOUR = "hour"
    DAY = "day"
    WEEK = "week"


def status_tables(status: Json, period: Period = Period.DAY) -> Group:
    return Group(*_parts(status, period))


def _parts(status: Json, period: Period) -> Iterator[RenderableType]:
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
    if savings := status.get("savings"):
        yield from _savings(savings[period], period)
    yield from _section("Why", list(_reasons(status)) or ["No replica is awake."])
    faults = status.get("policy_faults", {}).items()
    yield from _section("Failing policies", [f"{function}: {cause}" for function, cause in faults])
    recent = status["decisions"][:_DECISIONS_SHOWN]
    lines = [f"{each['age_s']:.0f} s ago, {each['subject']}: {each['reason']}" for each in recent]
    yield from _section("Recent decisions", lines)


def _replica(replica: Json, role: str) -> list[str]:
    load = replica["load"]
    policy = "paused" if replica.get("paused") else replica["policy"]
    if replica["device"] == "outside":  # whose queue and KV are not known
        busy = f"{min(load['busy_share'], 1):.0%}"
        return [replica["id"], "outside", policy, str(replica["running"]), "-", busy, "-", "-"]
    shares = (
        load["busy_share"],
        load["lent_share"],
        replica["kv_blocks_used"] / replica["kv_blocks"],
    )
    counts = str(replica["running"]), str(replica["waiting"])
    return [replica["id"], role, policy, *counts, *(f"{min(s, 1):.0%}" for s in shares)]


def _pairing(pairing: Json) -> list[str]:
    keys = "rollback_ratio", "r_star", "accepted_length", "speed_up"
    return [
        f"{pairing['drafter']} → {pairing['target']}",
        _state(pairing),
        *("-" if pairing[key] is None else f"{pairing[key]:.2f}" for key in keys),
        str(pairing["missed_deadlines"]),
    ]


def _state(pairing: Json) -> str:
    if pairing["breaker"] == "open":
        return "breaker open"
    if not any(pairing["rounds"].values()):
        return "ready"
    is_idle = pairing["mode"] != "off" and (pairing.get("idle_s") or 0) > _IDLE_S
    return "idle" if is_idle else str(pairing["mode"])


def _savings(savings: Json, period: Period) -> Iterator[RenderableType]:
    def row(name: str, line: Json) -> list[str]:
        times = [_duration(line[key]) for key in ("saved_s", "drafter_s", "net_s")]
        money = [] if line["net_money"] is None else [f"{line['net_money']:+,.4f}"]
        return [name + " (a loss)" * (line["net_s"] < 0), *times, *money]

    if not (lines := savings["lines"]):
        return
    rows = [row(f"{each['drafter'] or 'copying'} → {each['model']}", each) for each in lines]
    rows += [row("In all", savings)] * (len(lines) > 1)
    is_priced = any(each["net_money"] is not None for each in lines)
    figures = ["Target saved", "Drafter spent", "Net"] + ["Net money"] * is_priced
    span = f"the last {period}"
    if savings["covers_s"] < PERIODS_S[period]:
        span = f"the {_duration(savings['covers_s'])} since the router started"
    emulated = ", of emulated models" * all(each.get("emulated") for each in lines)
    emulated = emulated or ", some emulated" * any(each.get("emulated") for each in lines)
    yield Text(f"\nEstimated savings in {span}{emulated}", "bold")
    yield _table(["Drafter → target"], figures, rows)


def _duration(seconds: float) -> str:
    size = abs(seconds)
    unit, unit_s = ("h", 3600) if size >= 5400 else ("min", 60) if size >= 90 else ("s", 1)
    return f"{seconds / unit_s:,.1f} {unit}"


def _reasons(status: Json) -> Iterator[str]:
    drafters = {pairing["drafter"] for pairing in status["pairings"]}
    for pairing in status["pairings"]:
        notes = [pairing["reason"]]
        if pairing.get("through_text"):
            notes.append("their vocabularies differ, so drafts go through text")
        if pairing["off_reason"]:
            notes.append(f"drafting is off, as {pairing['off_reason']}")
        if pairing["breaker"] == "probing":
            notes.append(f"it is on trial, since {pairing.get('breaker_cause')}")
        yield f"{pairing['drafter']} → {pairing['target']}: {'; '.join(notes)}"
    for replica in status["replicas"]:
        if replica.get("paused") and replica["id"] in drafters:
            yield f"{replica['id']} is paused, but still lends; `spectre cordon` stops that"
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
