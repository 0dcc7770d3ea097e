"""One target and one drafter at fixed batch sizes: a rehearsal for each policy, and their table."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from msgspec import Struct

from spectre_ray.controller.policy import Policy
from spectre_ray.emulation.costs import Host
from spectre_ray.speculation.settings import Borrowing, Compression
from spectre_ray.terminal import announce
from spectre_ray.tools.completions import Summary
from spectre_ray.tools.measurement import ratio
from spectre_ray.tools.report import Table, fixed, significant
from spectre_ray.tools.sim.rehearsal import Rehearsal, rehearse
from spectre_ray.tools.sim.scenario.schema import PairSection
from spectre_ray.tools.sim.scripts import ScriptedRequest, synthetic
from spectre_ray.tools.sim.specs import ModelSpec, PairSpec

_WARM_UP_REQUESTS, _WARM_UP_TOKENS = 2, 128


class PairCell(Struct, frozen=True):
    concurrency: int
    policy: Policy
    compression: Compression | None  # none for plain decoding
    summary: Summary
    drafter_busy_share: float


def rehearse_cells(
    pair: PairSection, models: Mapping[str, ModelSpec], host: Host
) -> list[PairCell]:
    """For each concurrency, plain decoding first. Every policy gets the same requests."""
    target, drafter = models[pair.target], models[pair.drafter]
    configured = target.profile.borrowing
    policies = [policy for policy in dict.fromkeys(pair.policies) if policy is not Policy.OFF]
    arms = [replace(configured, policy=Policy.OFF)] + [
        replace(configured, policy=policy, compression=compression)
        for compression in dict.fromkeys(pair.compression or [configured.compression])
        for policy in policies
    ]
    cells = []
    for concurrency in dict.fromkeys(pair.concurrency):
        lengths = [(pair.prompt_tokens, pair.answer_tokens)] * pair.requests_at(concurrency)
        for borrowing in arms:
            result = rehearse_lengths(pair, target, drafter, host, borrowing, concurrency, lengths)
            compression = None if borrowing.policy is Policy.OFF else borrowing.compression
            busy_share = result.drafter_busy_share
            cells.append(
                PairCell(concurrency, borrowing.policy, compression, result.summary, busy_share)
            )
            announce(f"rehearsed {borrowing.policy} at concurrency {concurrency}")
    return cells


def rehearse_lengths(
    pair: PairSection,
    target: ModelSpec,
    drafter: ModelSpec,
    host: Host,
    borrowing: Borrowing,
    concurrency: int,
    lengths: Sequence[tuple[int, int]],
) -> Rehearsal:
    """`lengths` are each request's prompt and answer, in tokens."""

    def scripts(sizes: Sequence[tuple[int, int]], first_seed: int) -> list[ScriptedRequest]:
        seeds = enumerate(sizes, (pair.seed << 32) + first_seed)
        return [synthetic(*size, drafter.acceptance, seed) for seed, size in seeds]

    spec = PairSpec(target.replica, drafter.replica, pair.shares_cores, host, drafter.lending)
    brief = [(pair.prompt_tokens, min(pair.answer_tokens, _WARM_UP_TOKENS))] * _WARM_UP_REQUESTS
    warm_up = scripts(brief, len(lengths))
    return rehearse(
        scripts(lengths, 0), spec, borrowing, concurrency, waves=pair.waves, warm_up=warm_up
    )


def pair_table(
    pair: PairSection, models: Mapping[str, ModelSpec], cells: Sequence[PairCell]
) -> Table:
    plain = {cell.concurrency: cell.summary for cell in cells if cell.policy is Policy.OFF}
    header = ["Concurrency", "Policy", "Compression", "Tokens/s", "Over plain"]
    rows = [[*header, "Decode tokens/s", "Over plain", "Accepted length", "Drafter busy"]]
    for cell in cells:
        summary, base = cell.summary, plain[cell.concurrency]
        rows.append(
            [
                str(cell.concurrency),
                "plain" if cell.policy is Policy.OFF else cell.policy,
                cell.compression or "-",
                significant(summary.end_to_end_tokens_per_s),
                fixed(ratio(summary.end_to_end_tokens_per_s, base.end_to_end_tokens_per_s)),
                significant(summary.decode_tokens_per_s),
                fixed(ratio(summary.decode_tokens_per_s, base.decode_tokens_per_s)),
                significant(summary.accepted_length),
                f"{cell.drafter_busy_share:.0%}",
            ]
        )
    remarks = [
        f"{pair.prompt_tokens:,} tokens in and {pair.answer_tokens:,} out, "
        f"{'in waves' if pair.waves else 'with a new request for each that ends'}. "
        f"The two {'take turns on one device' if pair.shares_cores else 'have a device each'}.",
        "Tokens/s are end to end, for all requests. Decode tokens/s are one request's.",
    ]
    title = f"{pair.target} with {pair.drafter} (simulated)"
    return Table(title, rows, remarks, list(_crowding(pair, models)))


def _crowding(pair: PairSection, models: Mapping[str, ModelSpec]) -> Iterator[str]:
    target, most = models[pair.target], max(pair.concurrency)
    fitting = (target.replica.kv_tokens or 0) // (pair.prompt_tokens + pair.answer_tokens)
    if 0 < fitting < min(most, target.limits.max_running_requests):
        yield f"{target.name} has KV for {fitting} whole requests; the rest wait or are preempted."
    elif (running := target.limits.max_running_requests) < most:
        yield f"{target.name} runs {running} requests at once; the rest wait."
