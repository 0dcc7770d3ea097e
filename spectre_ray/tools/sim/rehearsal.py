"""Runs scripted requests through a real target and drafter, timed as the benchmark times them."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from tokenizers import Tokenizer
from tokenizers.models import BPE

from spectre_ray.controller.policy import MAX_GAMMA, Policy
from spectre_ray.emulation.costs import CostError, Costs, Host
from spectre_ray.emulation.runners import ScriptedRunner
from spectre_ray.engine.engine import Engine, Limits
from spectre_ray.engine.request import SPECULATION_COUNTS, Output, Request, Sampling
from spectre_ray.engine.setup import batch_limits, free_tokens
from spectre_ray.engine.slots import blocks_for
from spectre_ray.speculation.settings import Borrowing, Lending
from spectre_ray.tools.bench.stats import Summary, summarise
from spectre_ray.tools.bench.stream import Chunk, Reply, Speculation
from spectre_ray.tools.sim.network import Network, Node
from spectre_ray.tools.sim.transcripts import RecordedScript, Transcript


@dataclass(frozen=True)
class Replica:
    """A limit that is left out is the fleet config's default, or for memory, ample."""

    costs: Costs
    window: int | None = None
    kv_tokens: int | None = None
    max_running_requests: int | None = None
    max_batch_tokens: int | None = None

    def limits(self, longest: int, requests: int) -> Limits:
        window = longest + 2 * MAX_GAMMA
        blocks = blocks_for(self.kv_tokens) if self.kv_tokens else requests * blocks_for(window)
        window = min(window, self.window or window, self.kv_tokens or window)
        on_gpu = self.costs.on_gpu
        running, tokens = batch_limits(on_gpu, self.max_running_requests, self.max_batch_tokens)
        return Limits(window, blocks, running, tokens, free_tokens(on_gpu))


@dataclass(frozen=True)
class Rig:
    target: Replica
    drafter: Replica | None = None  # without one, `auto` still copies
    shares_cores: bool = False  # or one GPU: the two take turns
    host: Host = field(default_factory=Host)
    lending: Lending = field(default_factory=Lending)
    drafter_host: Host | None = None  # around a draft step, if that is not `host`


@dataclass(frozen=True)
class Rehearsal:
    """Every figure is simulated."""

    summary: Summary
    replies: list[Reply]  # one for each transcript, in order
    drafter_busy_share: float  # of the wall time


def rehearse(
    transcripts: Sequence[Transcript],
    rig: Rig,
    borrowing: Borrowing,
    concurrency: int = 1,
    *,
    waves: bool = True,
    warm_up: Sequence[Transcript] = (),
) -> Rehearsal:
    """In `waves`, as the benchmark sends them, or else with a new request for each that ends.

    The controller learns from `warm_up` first, which is not counted. No prefix is found cached.
    """
    stage = _Stage([*warm_up, *transcripts], rig, borrowing, concurrency)
    stage.run(range(len(warm_up)), waves)
    started, busy_s = stage.target.now, stage.drafter_busy_s
    replies = stage.run(range(len(warm_up), len(warm_up) + len(transcripts)), waves)
    wall_s, busy_s = stage.target.now - started, stage.drafter_busy_s - busy_s
    return Rehearsal(summarise(replies, wall_s), replies, busy_s / wall_s if wall_s else 0.0)


class _Stage:
    def __init__(
        self, transcripts: list[Transcript], rig: Rig, borrowing: Borrowing, concurrency: int
    ) -> None:
        self._transcripts, self._concurrency = transcripts, concurrency
        self._runner = ScriptedRunner(RecordedScript(transcripts))
        self._network = network = Network(rig.host.latency_s)
        target, drafter, host = rig.target, rig.drafter, rig.host
        engine = self._engine(target)
        needed = max(len(transcript.prompt) + len(transcript.answer) for transcript in transcripts)
        if needed > (window := engine.limits.max_model_len):
            raise CostError(f"a request has {needed} tokens, and the target has room for {window}")
        self.target = Node(
            network,
            "target",
            engine,
            target.costs.seconds,
            borrowing,
            rig.lending,
            host.seconds,
            is_async=target.costs.on_gpu,
        )
        if drafter and borrowing.policy is not Policy.OFF:
            host = rig.drafter_host or host
            node = Node(
                network,
                "drafter",
                self._engine(drafter),
                lambda plan: drafter.costs.seconds(plan) + host.seconds(plan),  # before its reply
                borrowing,
                rig.lending,
                is_async=drafter.costs.on_gpu,
            )
            self.target.neighbour = node if rig.shares_cores else None
            network.pair((self.target, node))

    @property
    def drafter_busy_s(self) -> float:
        return sum(node.worker.drafter.lent_s for node in self._network.nodes.values())

    def run(self, indices: range, waves: bool) -> list[Reply]:
        network, running = self._network, self.target.engine.generations
        queue, sent_at = deque(indices), {}
        while queue or running:
            if not (waves and running):
                while queue and len(running) < self._concurrency:
                    request = self._request(queue.popleft())
                    sent_at[request.id] = self.target.now
                    self.target.submit(request)
            network.advance()
        return [
            _reply(network.outputs.pop(key), [at - sent for at in network.output_times.pop(key)])
            for key, sent in sent_at.items()
        ]

    def _request(self, index: int) -> Request:
        transcript, name = self._transcripts[index], str(index)
        return Request(
            name,
            list(transcript.prompt),
            _max_tokens(transcript),
            Sampling(seed=index),
            ignore_eos=_max_tokens(transcript) == len(transcript.answer),
            cache_salt=name.encode(),
        )

    def _engine(self, replica: Replica) -> Engine:
        transcripts = self._transcripts
        ends = frozenset(s.answer[-1] for s in transcripts if _max_tokens(s) > len(s.answer))
        longest = max(len(transcript.prompt) + len(transcript.answer) for transcript in transcripts)
        limits = replica.limits(longest, min(self._concurrency, len(transcripts)) + 1)
        return Engine(self._runner, Tokenizer(BPE()), ends, limits)


def _max_tokens(transcript: Transcript) -> int:
    return max(transcript.max_tokens or 0, len(transcript.answer))


def _reply(outputs: list[Output], times_s: list[float]) -> Reply:
    chunks = [Chunk(at_s, len(each.tokens)) for at_s, each in zip(times_s, outputs, strict=True)]
    usage = outputs[-1].usage
    return Reply(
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
        speculation=Speculation(**{name: getattr(usage, name) for name in SPECULATION_COUNTS}),
    )
