"""Keeps the requests that the target answered, and refuses a log that says nothing of it."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from spectre_ray.tools import ToolError
from spectre_ray.tools.advise.logs import LoggedRequest
from spectre_ray.tools.records import Skipped
from spectre_ray.tools.report import listed
from spectre_ray.tools.traffic.trace import load_trace

_UNNAMED = "(no name)"


def split_by_model(
    requests: Sequence[LoggedRequest], target: str, logged_as: Sequence[str]
) -> tuple[list[LoggedRequest], dict[str, int]]:
    """The target's requests, and how many each other model has."""
    counts = Counter(logged.model or _UNNAMED for logged in requests)
    if missing := [name for name in logged_as if name not in counts]:
        raise ToolError(f"--logged-as is {missing[0]!r}; use one of {counted(counts)}")
    if len(counts) == 1:  # a server calls its model what it likes
        return list(requests), {}
    own = set(logged_as) or {name for name in counts if is_same_model(name, target)}
    if not own:
        raise ToolError(
            f"the logs have answers of {counted(counts)}, and none of those is named {target}; "
            "say which it is with --logged-as"
        )
    if not logged_as and counts.keys() - own == {_UNNAMED}:  # no other model is in sight
        return list(requests), {}
    others = {name: count for name, count in counts.most_common() if name not in own}
    return [logged for logged in requests if (logged.model or _UNNAMED) in own], others


def check_varied(requests: Sequence[LoggedRequest]) -> None:
    """Placeholders and health checks would pass for traffic that is very easy to draft."""
    prompts = [_text(each.request.get("messages") or each.request["prompt"]) for each in requests]
    answers = [_text([each.answer]) for each in requests]
    (commonest, count), *_ = Counter(zip(prompts, answers, strict=True)).most_common(1)
    if len(requests) < 2:
        return
    if len(set(answers)) == 1:
        fault = f"all {len(answers)} answers are {answers[0][:60]!r}"
    elif len(set(prompts)) == 1:
        fault = f"all {len(prompts)} prompts are {prompts[0][:60]!r}"
    elif count > len(requests) / 2:
        fault = f"{count} of {len(requests)} records are one exchange, {commonest[0][:60]!r}"
    else:
        return
    raise ToolError(
        f"the logs' texts are alike: {fault}; "
        "give real traffic, without redaction and health checks"
    )


def refuse_unusable(skipped: Sequence[Skipped], paths: Sequence[Path] = ()) -> NoReturn:
    """For logs with no usable answer. One of the `paths` may be meant for another command."""
    for path in filter(Path.is_file, paths):  # a pipe cannot be read twice
        try:
            requests = len(load_trace(path))
        except ToolError:
            continue
        # A log with usage reads as a trace too, and its records have a fault of their own.
        cause = "" if path.suffix.lower() in (".csv", ".tsv") or not skipped else f" ({skipped[0]})"
        raise ToolError(
            f"{path} is a trace of {requests:,} requests, with times and lengths but no usable "
            f"text{cause}; give logs of prompts and answers, or play it with "
            f"`spectre simulate SCENARIO --trace {path}`"
        )
    first = f"; of {len(skipped)} skipped, {skipped[0]}" if skipped else ""
    raise ToolError(
        f"the logs have no usable answer{first}. Write one a line, as "
        '{"messages": [..., {"role": "assistant", "content": "..."}]}'
    )


def counted(counts: Mapping[str, int]) -> str:
    return listed(f"{name!r} ({count})" for name, count in Counter(counts).most_common())


def is_same_model(logged: str, target: str) -> bool:
    """Either may have more in front: a provider, an owner or a folder."""
    if Path(target).is_dir():
        target = str(Path(target).absolute())
    one, other = (
        re.sub("[_: ]", "-", n.casefold()).strip("/").split("/") for n in (logged, target)
    )
    return all(a == b for a, b in zip(reversed(one), reversed(other), strict=False))


def _text(turns: Sequence[Mapping[str, object]] | str) -> str:
    if isinstance(turns, str):
        return turns.strip()
    parts = (turn.get(key) for turn in turns for key in ("content", "tool_calls"))
    return " ".join(p.strip() if isinstance(p, str) else json.dumps(p) for p in parts if p)
