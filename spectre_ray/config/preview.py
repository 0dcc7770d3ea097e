"""What `spectre check` says of a fleet: each model's memory, and who can draft for whom."""

from collections.abc import Sequence

from rich.table import Table
from rich.text import Text

from spectre_ray.config.gpus import gpus_needed
from spectre_ray.config.sizing import GIB, Footprint, memory_needs
from spectre_ray.kernels.batch import BLOCK_TOKENS
from spectre_ray.router.eligibility import cannot_borrow, cannot_pair
from spectre_ray.router.overrides import Overrides


def memory_table(fleets: Sequence[Sequence[Footprint]], node_bytes: int) -> Table:
    table = Table(
        "Model", "Runs on", title="Memory of each rank, in GiB", box=None, title_justify="left"
    )
    for heading in ("Weights", "KV tokens", "KV", "In all"):
        table.add_column(heading, justify="right")
    table.columns[0].overflow = "fold"
    for fleet in fleets:
        for model in fleet:
            table.add_row(
                Text(model.config.name), Text(_hardware(model)), *_memory(model, node_bytes)
            )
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


def total_lines(fleets: Sequence[Sequence[Footprint]], node_bytes: int, cores: int) -> list[str]:
    """Over every replica and rank, as if they shared one node of this size."""
    models = [model for fleet in fleets for model in fleet]
    memory = sum(sum(memory_needs(fleet, node_bytes)) for fleet in fleets)
    gpus = gpus_needed([model.config for model in models], [model.gpu_share for model in models])
    lines = [f"In all: {memory / GIB:.1f} GiB of main memory and {gpus:g} GPU(s)."]
    if memory > node_bytes:
        lines.append(f"That is more memory than this machine's {node_bytes / GIB:.1f} GiB.")
    if any(model.gpu_share and not model.config.kv_cache_gib for model in models):
        lines.append(
            "A figure with + is the least: the pool then fills the rank's share of its GPU."
        )
    lines += [
        f"{model.config.name} is emulated, from {model.emulation.costs.assumptions}."
        for model in models
        if model.emulation
    ]
    return lines + [
        f"{model.config.name} has more ranks than this machine's {cores} cores: it would be slow."
        for model in models
        if not model.gpu_share and model.config.replica_ranks > cores
    ]


def pairing_lines(models: Sequence[Footprint]) -> list[str]:
    profiles, lines = [model.profile() for model in models], []
    for target in profiles:
        if reason := cannot_borrow(target, Overrides()):
            lines.append(f"{target.model} borrows no drafter: {reason}")
            continue
        reasons = {each.model: cannot_pair(target, each) for each in profiles if each is not target}
        able = [name for name, reason in reasons.items() if not reason]
        lines.append(f"{target.model} can borrow {', '.join(able) or 'no other model'}")
        lines += [f"  {name} {reason}" for name, reason in reasons.items() if reason]
    return lines
