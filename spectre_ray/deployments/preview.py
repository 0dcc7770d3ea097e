"""What `spectre check` says of a fleet: each model's memory, and who can draft for whom."""

import math
from collections.abc import Sequence

from rich.table import Table
from rich.text import Text

from spectre_ray.deployments.sizing import GIB, Footprint, default_kv_tokens
from spectre_ray.engine.setup import GPU_FILL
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
        default_tokens = default_kv_tokens(fleet, node_bytes)
        for model in fleet:
            blocks = (
                model.fewest_kv_blocks
                if model.gpu_share
                else model.limits(default_tokens).kv_blocks
            )
            kv_bytes, total_bytes = (
                blocks * BLOCK_TOKENS * model.token_bytes,
                model.memory_bytes(blocks),
            )
            if model.gpu_share:
                total_bytes = math.ceil(
                    (model.rank_weight_bytes + model.gpu_working_bytes + kv_bytes) / GPU_FILL
                )
            grows = "+" * bool(model.gpu_share and not model.config.kv_cache_gib)
            table.add_row(
                Text(model.config.name),
                Text(_hardware(model)),
                f"{model.rank_weight_bytes / GIB:.1f}",
                f"{blocks * BLOCK_TOKENS:,}{grows}",
                f"{kv_bytes / GIB:.1f}{grows}",
                f"{total_bytes / GIB:.1f}{grows}",
            )
    return table


def _hardware(model: Footprint) -> str:
    config = model.config
    kind = (config.accelerator_type or "GPU") if model.gpu_share else "CPU"
    amount = config.tensor_parallel * (model.gpu_share or 1)
    return f"{config.replicas} × " * (config.replicas > 1) + (
        f"{amount:g} {kind}" if model.gpu_share or amount > 1 else kind
    )


def pairing_lines(models: Sequence[Footprint]) -> list[str]:
    profiles, lines = [model.profile() for model in models], []
    names = {profile.model for profile in profiles}
    for target in profiles:
        if reason := cannot_borrow(target, Overrides()):
            lines.append(f"{target.model} borrows no drafter: {reason}")
            continue
        reasons = {each.model: cannot_pair(target, each) for each in profiles if each is not target}
        reasons |= dict.fromkeys(sorted((target.drafters or set()) - names), "is not in this file")
        able = [name for name, reason in reasons.items() if not reason]
        lines.append(f"{target.model} can borrow {', '.join(able) or 'no other model'}")
        lines += [f"  {name} {reason}" for name, reason in reasons.items() if reason]
    return lines
