"""One target and one drafter at fixed batch sizes: a rehearsal for each policy, and their table."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from msgspec import Struct

from spectre_ray.controller.policy import Policy
from spectre_ray.emulation.costs import Host
from spectre_ray.speculation.settings import Compression
from spectre_ray.terminal import announce
from spectre_ray.tools.completions import Summary
from spectre_ray.tools.measurement import ratio
from spectre_ray.tools.report import Table, fixed, significant, tabulate
from spectre_ray.tools.sim.fleet.model import ModelSpec
from spectre_ray.tools.sim.rehearsal import PairSpec, rehearse
from spectre_ray.tools.sim.scenario.schema import PairSection
from spectre_ray.tools.sim.scripts import synthetic

_WARM_UP_REQUESTS, _WARM_UP_TOKENS = 2, 128


class PairCell(Struct, frozen=True):
    concurrency: int
    policy: Policy
    compression: Compression | None  # none for plain decoding
    summary: Summary
    drafter_busy_share: float


def rehearse_cells(
    pair: PairSection, models: Mapping[str, ModelSpec], host: Host
) -> Iterator[PairCell]:
    """For each concurrency, plain decoding first. Every policy gets the same requests."""
    target, drafter = models[pair.target], models[pair.drafter]
    spec = PairSpec(target, drafter, pair.shares_cores, host, drafter.lending)
    configured = target.profile.borrowing
    arms = [replace(configured, policy=Policy.OFF)] + [
        replace(configured, policy=policy, compression=compression)
        for compression in dict.fromkeys(pair.compression or [configured.compression])
        for policy in dict.fromkeys(pair.policies)
        if policy is not Policy.OFF
    ]
    for concurrency in dict.fromkeys(pair.concurrency):
        count, brief = pair.requests_at(concurrency), min(pair.answer_tokens, _WARM_UP_TOKENS)
        lengths = [pair.answer_tokens] * count + [brief] * _WARM_UP_REQUESTS
        scripts = [
            synthetic(pair.prompt_tokens, tokens, drafter.acceptance, seed)
            for seed, tokens in enumerate(lengths, pair.seed << 32)
        ]
        timed, warm_up = scripts[:count], scripts[count:]
        for arm in arms:
            run = rehearse(timed, spec, arm, concurrency, waves=pair.waves, warm_up=warm_up)
            announce(f"rehearsed {arm.policy} at concurrency {concurrency}")
            compressed = None if arm.policy is Policy.OFF else arm.compression
            yield PairCell(concurrency, arm.policy, compressed, run.summary, run.drafter_busy_share)


def pair_table(pair: PairSection, target: ModelSpec, cells: Sequence[PairCell]) -> Table:
    plain = {cell.concurrency: cell.summary for cell in cells if cell.policy is Policy.OFF}

    def over_plain(speed: Callable[[Summary], float | None]) -> Callable[[PairCell], str]:
        return lambda cell: fixed(ratio(speed(cell.summary), speed(plain[cell.concurrency])))

    columns: dict[str, Callable[[PairCell], str]] = {
        "Concurrency": lambda c: str(c.concurrency),
        "Policy": lambda c: "plain" if c.policy is Policy.OFF else c.policy,
        "Compression": lambda c: c.compression or "-",
        "Tokens/s": lambda c: significant(c.summary.end_to_end_tokens_per_s),
        "Over plain": over_plain(lambda s: s.end_to_end_tokens_per_s),
        "Decode tokens/s": lambda c: significant(c.summary.decode_tokens_per_s),
        "Decode over plain": over_plain(lambda s: s.decode_tokens_per_s),
        "Accepted length": lambda c: significant(c.summary.accepted_length),
        "Drafter busy": lambda c: f"{c.drafter_busy_share:.0%}",
    }
    remarks = [
        f"{pair.prompt_tokens:,} tokens in and {pair.answer_tokens:,} out, "
        f"{'in waves' if pair.waves else 'with a new request for each that ends'}. "
        f"The two {'take turns on one device' if pair.shares_cores else 'have a device each'}.",
        "Tokens/s are end to end, for all requests. Decode tokens/s are one request's.",
    ]
    title = f"{pair.target} with {pair.drafter} (simulated)"
    return Table(title, tabulate(cells, columns), remarks, list(_crowding(pair, target)))


def _crowding(pair: PairSection, target: ModelSpec) -> Iterator[str]:
    most, running = max(pair.concurrency), target.limits.max_running_requests
    fitting = (target.kv_tokens or 0) // (pair.prompt_tokens + pair.answer_tokens)
    if 0 < fitting < min(most, running):
        yield f"{target.name} has KV for {fitting} whole requests; the rest wait or are preempted."
    elif running < most:
        yield f"{target.name} runs {running} requests at once; the rest wait."
