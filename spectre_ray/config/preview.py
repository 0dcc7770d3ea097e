"""What `spectre check` says of a fleet: each model's memory, and who can draft for whom.

Where it is `brief`, models that are alike share a line, and each list stops after `_MOST_LINES`.
"""

import re
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

from rich.table import Table
from rich.text import Text

from spectre_ray.config.footprint import GIB, Footprint, memory_needs
from spectre_ray.config.gpus import accelerator_warnings, gpus_needed, memory_gib
from spectre_ray.engine.slots import blocks_for
from spectre_ray.kernels.batch import BLOCK_TOKENS
from spectre_ray.router.eligibility import cannot_borrow, cannot_pair
from spectre_ray.router.overrides import Overrides
from spectre_ray.router.reports import Profile

MOST_DETAILED_MODELS = 8  # in full, each has a line for every other
_MOST_LINES = 10

_Key = TypeVar("_Key", bound=Hashable)


def memory_table(models: Sequence[Footprint], node_bytes: int, brief: bool) -> Table:
    table = Table(
        "Model", "Runs on", title="Memory of each rank, in GiB", box=None, title_justify="left"
    )
    for heading in ("Weights", "KV tokens", "KV", "In all"):
        table.add_column(heading, justify="right")
    table.columns[0].overflow = "fold"
    if brief:
        models = sorted(models, key=lambda model: -model.weight_bytes)
    cells = [(m.config.name, (_hardware(m), *_memory(m, node_bytes))) for m in models]
    rows = list(_alike(cells).items()) if brief else [(row, [name]) for name, row in cells]
    shown = _MOST_LINES if brief else len(rows)
    for row, names in rows[:shown]:
        table.add_row(*map(Text, (_some(names), *row)))
    if rest := sum(len(names) for _, names in rows[shown:]):
        table.add_row(f"{rest} more, none larger")
    return table


def _memory(model: Footprint, node_bytes: int) -> list[str]:
    if model.emulation:
        return ["0.0", f"{model.emulated_kv_tokens:,}", "0.0", f"{model.memory_bytes(0) / GIB:.1f}"]
    blocks = model.fewest_kv_blocks if model.gpu_share else model.limits(node_bytes).kv_blocks
    tokens, weights = blocks * BLOCK_TOKENS, model.rank_weight_bytes
    kv, total = tokens * model.token_bytes, model.memory_bytes(blocks)
    if model.gpu_share:
        total = model.fewest_gpu_bytes
    grows = "+" if model.gpu_share and not model.config.kv_cache_gib else ""
    figures = f"{tokens:,}", f"{kv / GIB:.1f}", f"{total / GIB:.1f}"
    return [f"{weights / GIB:.1f}", *(figure + grows for figure in figures)]


def _hardware(model: Footprint) -> str:
    config = model.config
    if keys := config.emulate:
        each = f"{config.tensor_parallel} emulated {keys.gpu}" if keys.gpu else "emulated"
    elif model.gpu_share:
        each = f"{config.tensor_parallel * model.gpu_share:g} {config.accelerator_type or 'GPU'}"
    else:
        each = f"CPU, {config.tensor_parallel} ranks" if config.tensor_parallel > 1 else "CPU"
    if not isinstance(config.replicas, int):
        return f"{config.replicas.min} to {config.replicas.max} × {each}"
    return f"{config.replicas} × {each}" if config.replicas > 1 else each


def total_lines(models: Sequence[Footprint], node_bytes: int, brief: bool) -> list[str]:
    """Over every replica and rank, as if they shared one node of this size."""
    memory = sum(memory_needs(models, node_bytes))
    gpus = gpus_needed([model.config for model in models], [model.gpu_share for model in models])
    lines = [f"In all: {memory / GIB:.1f} GiB of main memory and {gpus:g} GPU(s)."]
    if any(model.gpu_share and not model.config.kv_cache_gib for model in models):
        lines.append(
            "A figure with + is the least: the pool then fills the rank's share of its GPU."
        )
    emulated = [
        f"{model.config.name} is emulated, from {model.emulation.costs.assumptions}."
        for model in models
        if model.emulation
    ]
    return lines + (_shortened(emulated, models) if brief else emulated)


def capacity_lines(
    models: Sequence[Footprint], tokens: int, node_bytes: int, gpu_gib: float | None, brief: bool
) -> list[str]:
    """How many requests of `tokens` a replica of each runs at once."""
    lines = [f"{m.config.name} {_capacity(m, tokens, node_bytes, gpu_gib)}" for m in models]
    heading = f"Requests of {tokens:,} tokens, prompt and answer, that a replica runs at once:"
    return [heading, *(f"  {line}" for line in (_shortened(lines, models) if brief else lines))]


def _capacity(model: Footprint, tokens: int, node_bytes: int, gpu_gib: float | None) -> str:
    limits, where = model.limits(node_bytes), ""
    pool = limits.kv_blocks * BLOCK_TOKENS
    if tokens > limits.max_model_len:
        return f"runs none, as it takes at most {limits.max_model_len:,} tokens"
    if model.gpu_share and not model.config.kv_cache_gib:
        if not (gib := gpu_gib or memory_gib(model.config.accelerator_type)):
            return "runs as many as its GPU has room for; give that with --gpu-gib"
        pool, where = model.gpu_kv_tokens(gib * GIB), f" on a GPU of {gib:g} GiB"
    fitting = pool // BLOCK_TOKENS // blocks_for(tokens)
    if fitting > limits.max_running_requests:
        return f"runs {limits.max_running_requests}, which is its max_running_requests"
    return f"runs {fitting}, in {pool:,} tokens of KV{where}"


def warning_lines(
    models: Sequence[Footprint], of_file: Iterable[str], node_bytes: int, cores: int, brief: bool
) -> list[str]:
    """Each of `of_file` begins with a model's name. Memory comes last, where the eye is."""
    slow = [
        f"{model.config.name} has more ranks than this machine's {cores} cores: it would be slow."
        for model in models
        if not model.gpu_share and model.config.replica_ranks > cores
    ]
    kinds = [list(of_file), list(accelerator_warnings(model.config for model in models)), slow]
    lines = [line for kind in kinds for line in (_shortened(kind, models) if brief else kind)]
    if (memory := sum(memory_needs(models, node_bytes))) > node_bytes:
        lines.append(
            f"the models need {memory / GIB:.1f} GiB, "
            f"which is more memory than this machine's {node_bytes / GIB:.1f} GiB."
        )
    return [f"Warning: {line}" for line in lines]


def pairing_lines(models: Sequence[Footprint], brief: bool) -> list[str]:
    profiles, lines = [model.profile() for model in models], []
    if brief:
        return _pairing_summary(profiles)
    for target in profiles:
        if reason := cannot_borrow(target, Overrides()):
            lines.append(f"{target.model} borrows no drafter: {reason}")
            continue
        able = (verdicts := _verdicts(target, profiles)).pop(None, [])
        lines.append(f"{target.model} can borrow {', '.join(able) or 'no other model'}")
        lines += [f"  {name} {reason}" for reason, names in verdicts.items() for name in names]
    return lines


def _pairing_summary(profiles: Sequence[Profile]) -> list[str]:
    barred = _alike((each.model, cannot_borrow(each, Overrides())) for each in profiles)
    named, targets = {each.model: each for each in profiles}, barred.pop(None, [])
    choices = _alike((t, tuple(_verdicts(named[t], profiles).get(None, ()))) for t in targets)
    alone = choices.pop((), [])
    groups = sorted(choices.items(), key=lambda group: -len(group[0]))
    lines = [f"{_some(names)} can borrow {_some(able)}" for able, names in groups[:_MOST_LINES]]
    if rest := sum(len(names) for _, names in groups[_MOST_LINES:]):
        lines.append(f"{rest} more models each have {len(groups[-1][0])} or more to borrow from")
    if alone:
        lines.append(f"{_some(alone)} can borrow no other model")
        for reason, names in _verdicts(named[alone[0]], profiles).items():
            lines.append(f"  for {alone[0]}, {_likewise(f'{names[0]} {reason}', names)}")
    return lines + [f"No drafter for {_some(names)}: {why}" for why, names in barred.items()]


def _verdicts(target: Profile, profiles: Sequence[Profile]) -> dict[str | None, list[str]]:
    """The other models, by the reason against their drafting for it."""
    verdicts = ((each, cannot_pair(target, each)) for each in profiles if each is not target)
    return _alike(
        (each.model + " (through text)" * (not (why or each.shares_vocabulary_with(target))), why)
        for each, why in verdicts
    )


def merged(lines: Iterable[str], subject: str) -> list[str]:
    """One of each set of lines that differ only in the first match of the pattern `subject`."""
    pattern = re.compile(f"{subject}|$")
    groups = _alike((line, pattern.sub("", line, count=1)) for line in lines).values()
    return [_likewise(each[0], [pattern.findall(line)[0] for line in each]) for each in groups]


def _shortened(lines: Sequence[str], models: Sequence[Footprint]) -> list[str]:
    names = sorted((model.config.name for model in models), key=len, reverse=True)
    lines = merged(lines, "|".join(map(re.escape, names)))
    more = len(lines) - _MOST_LINES
    return lines[:_MOST_LINES] + [f"and {more} more such lines"] * (more > 0)


def _alike(keyed: Iterable[tuple[str, _Key]]) -> dict[_Key, list[str]]:
    groups: dict[_Key, list[str]] = {}
    for member, key in keyed:
        groups.setdefault(key, []).append(member)
    return groups


def _some(names: Sequence[str]) -> str:
    return " and ".join(names) if len(names) <= 2 else f"{names[0]} and {len(names) - 1} more"


def _likewise(line: str, names: Sequence[str]) -> str:
    """`line` is about the first of `names`."""
    return f"{line} (likewise {_some(names[1:])})" if names[1:] else line
