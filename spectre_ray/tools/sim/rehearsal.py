"""Runs scripted requests through a real target and drafter, timed as the benchmark times them."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from tokenizers import Tokenizer
from tokenizers.models import BPE

from spectre_ray.controller.policy import MAX_GAMMA, Policy
from spectre_ray.emulation.costs import CostError, Costs, Host
from spectre_ray.emulation.runners import ScriptedRunner
from spectre_ray.engine.engine import Engine, Limits
from spectre_ray.engine.plan import Plan
from spectre_ray.engine.request import SPECULATION_COUNTS, Output, Request
from spectre_ray.engine.setup import batch_limits, free_tokens
from spectre_ray.engine.slots import blocks_for
from spectre_ray.speculation.settings import Borrowing, Lending
from spectre_ray.tools.completions import Chunk, Completion, DraftCounts, Summary, summarise
from spectre_ray.tools.sim.network import Network, Node
from spectre_ray.tools.sim.scripts import RecordedScript, ScriptedRequest

_Timing = Callable[[Plan], float]


@dataclass(frozen=True)
class ReplicaSpec:
    """A limit that is left out is the fleet config's default, or for memory, ample."""

    costs: Costs
    window: int | None = None
    kv_tokens: int | None = None
    max_running_requests: int | None = None
    max_batch_tokens: int | None = None

    @cached_property
    def limits(self) -> Limits:
        """For those of its batch, which do not depend on the requests."""
        return self.limits_for(1, 1)

    def limits_for(self, longest: int, requests: int) -> Limits:
        window = longest + 2 * MAX_GAMMA
        blocks = blocks_for(self.kv_tokens) if self.kv_tokens else requests * blocks_for(window)
        window = min(window, self.window or window, self.kv_tokens or window)
        on_gpu = self.costs.on_gpu
        running, tokens = batch_limits(on_gpu, self.max_running_requests, self.max_batch_tokens)
        return Limits(window, blocks, running, tokens, free_tokens(on_gpu))


@dataclass(frozen=True)
class PairSpec:
    target: ReplicaSpec
    drafter: ReplicaSpec | None = None  # without one, `auto` still copies
    shares_cores: bool = False  # or one GPU: the two take turns
    host: Host = field(default_factory=Host)
    lending: Lending = field(default_factory=Lending)
    drafter_host: Host | None = None  # around a draft step, if that is not `host`


@dataclass(frozen=True)
class Rehearsal:
    """Every figure is simulated."""

    summary: Summary
    replies: list[Completion]  # one for each request, in order
    drafter_busy_share: float  # of the wall time


def rehearse(
    scripts: Sequence[ScriptedRequest],
    pair: PairSpec,
    borrowing: Borrowing,
    concurrency: int = 1,
    *,
    waves: bool = True,
    warm_up: Sequence[ScriptedRequest] = (),
) -> Rehearsal:
    """In `waves`, as the benchmark sends them, or else with a new request for each that ends.

    The controller learns from `warm_up` first, which is not counted. No prefix is found cached.
    """
    script = RecordedScript([*warm_up, *scripts])
    network = _workers(script, pair, borrowing, concurrency)
    target = network.nodes["target"]

    def clocks() -> tuple[float, float]:
        return target.now, sum(node.worker.drafter.lent_s for node in network.nodes.values())

    _play(network, script.requests[: len(warm_up)], concurrency, waves)
    before = clocks()
    replies = _play(network, script.requests[len(warm_up) :], concurrency, waves)
    wall_s, busy_s = (now - then for now, then in zip(clocks(), before, strict=True))
    return Rehearsal(summarise(replies, wall_s), replies, busy_s / wall_s if wall_s else 0.0)


def _workers(script: RecordedScript, pair: PairSpec, borrowing: Borrowing, rows: int) -> Network:
    network, runner = Network(pair.host.latency_s), ScriptedRunner(script)

    def node(name: str, replica: ReplicaSpec, pass_s: _Timing, host_s: _Timing) -> Node:
        limits = replica.limits_for(script.longest, min(rows, len(script.requests)) + 1)
        engine = Engine(runner, Tokenizer(BPE()), script.end_tokens, limits)
        is_async = replica.costs.on_gpu
        return Node(network, name, engine, pass_s, borrowing, pair.lending, host_s, is_async)

    target = node("target", pair.target, pair.target.costs.seconds, pair.host.seconds)
    if (needed := script.longest) > (room := target.engine.limits.max_model_len):
        raise CostError(f"a request has {needed} tokens, and the target has room for {room}")
    if pair.drafter and borrowing.policy is not Policy.OFF:
        costs, host = pair.drafter.costs, pair.drafter_host or pair.host
        # Its host's time comes before its reply, and so is a part of its pass.
        drafter = node(
            "drafter", pair.drafter, lambda p: costs.seconds(p) + host.seconds(p), lambda p: 0.0
        )
        target.neighbour = drafter if pair.shares_cores else None
        network.pair((target, drafter))
    return network


def _play(network: Network, requests: list[Request], rows: int, waves: bool) -> list[Completion]:
    target, queue, sent_at = network.nodes["target"], deque(requests), {}
    running = target.engine.generations
    while queue or running:
        if not (waves and running):
            while queue and len(running) < rows:
                sent_at[queue[0].id] = target.now
                target.submit(queue.popleft())
        network.advance()
    return [
        _completion(network.outputs.pop(key), [at - sent for at in network.output_times.pop(key)])
        for key, sent in sent_at.items()
    ]


def _completion(outputs: list[Output], times_s: list[float]) -> Completion:
    chunks = [Chunk(at_s, len(each.tokens)) for at_s, each in zip(times_s, outputs, strict=True)]
    usage = outputs[-1].usage
    return Completion(
        text="",
        finish_reason=outputs[-1].finish_reason,
        prompt_tokens=usage.prompt_tokens,
        cached_tokens=usage.cached_tokens,
        completion_tokens=usage.completion_tokens,
        ttft_s=chunks[0].at_s,
        decode_tokens=usage.completion_tokens - chunks[0].tokens,
        decode_s=chunks[-1].at_s - chunks[0].at_s,
        chunks=chunks,
        chunk_sizes_known=True,
        speculation=DraftCounts(**{name: getattr(usage, name) for name in SPECULATION_COUNTS}),
    )
