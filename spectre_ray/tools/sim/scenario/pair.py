"""One target and one drafter at fixed batch sizes: a rehearsal for each policy."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from msgspec import Struct

from spectre_ray.controller.policy import Policy
from spectre_ray.emulation.costs import Host
from spectre_ray.speculation.settings import Borrowing, Compression
from spectre_ray.tools.bench.stats import Summary
from spectre_ray.tools.sim.fleet.model import Model
from spectre_ray.tools.sim.rehearsal import Rehearsal, Rig, rehearse
from spectre_ray.tools.sim.scenario.schema import PairStudy
from spectre_ray.tools.sim.transcripts import Transcript, synthetic

_WARM_UP_REQUESTS, _WARM_UP_TOKENS = 2, 128


class Cell(Struct, frozen=True):
    concurrency: int
    policy: Policy
    compression: Compression | None  # none for plain decoding
    summary: Summary
    drafter_busy_share: float


def cells_of(study: PairStudy, models: Mapping[str, Model], host: Host) -> Iterator[Cell]:
    """For each concurrency, plain decoding first. Every policy gets the same requests."""
    target, drafter = models[study.target], models[study.drafter]
    configured = target.profile.borrowing
    policies = [policy for policy in dict.fromkeys(study.policies) if policy is not Policy.OFF]
    arms = [replace(configured, policy=Policy.OFF)] + [
        replace(configured, policy=policy, compression=compression)
        for compression in dict.fromkeys(study.compression or [configured.compression])
        for policy in policies
    ]
    for concurrency in dict.fromkeys(study.concurrency):
        lengths = [(study.prompt_tokens, study.answer_tokens)] * study.requests_at(concurrency)
        for borrowing in arms:
            result = rehearse_lengths(study, target, drafter, host, borrowing, concurrency, lengths)
            compression = None if borrowing.policy is Policy.OFF else borrowing.compression
            busy_share = result.drafter_busy_share
            yield Cell(concurrency, borrowing.policy, compression, result.summary, busy_share)


def rehearse_lengths(
    study: PairStudy,
    target: Model,
    drafter: Model,
    host: Host,
    borrowing: Borrowing,
    concurrency: int,
    lengths: Sequence[tuple[int, int]],
) -> Rehearsal:
    """`lengths` are each request's prompt and answer, in tokens."""

    def transcripts(sizes: Sequence[tuple[int, int]], first_seed: int) -> list[Transcript]:
        seeds = enumerate(sizes, (study.seed << 32) + first_seed)
        return [synthetic(*size, drafter.acceptance, seed) for seed, size in seeds]

    rig = Rig(target.replica, drafter.replica, study.shares_cores, host, drafter.lending)
    brief = [(study.prompt_tokens, min(study.answer_tokens, _WARM_UP_TOKENS))] * _WARM_UP_REQUESTS
    warm_up = transcripts(brief, len(lengths))
    return rehearse(
        transcripts(lengths, 0), rig, borrowing, concurrency, waves=study.waves, warm_up=warm_up
    )
