"""Runs scripted requests through a real target and drafter, timed as the benchmark times them."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from tokenizers import Tokenizer
from tokenizers.models import BPE

from spectre_ray.controller.policy import Policy
from spectre_ray.emulation.costs import CostError
from spectre_ray.emulation.runners import ScriptedRunner
from spectre_ray.engine.engine import Engine
from spectre_ray.engine.request import SPECULATION_COUNTS, Output, Request, Sampling
from spectre_ray.speculation.settings import Borrowing
from spectre_ray.tools.completions import Chunk, Completion, DraftCounts, Summary, summarise
from spectre_ray.tools.sim.network import Network, Node
from spectre_ray.tools.sim.scripts import RecordedScript, ScriptedRequest
from spectre_ray.tools.sim.specs import PairSpec, ReplicaSpec


@dataclass(frozen=True)
class Rehearsal:
    """Every figure is simulated."""

    summary: Summary
    replies: list[Completion]  # one for each request, in order
    drafter_busy_share: float  # of the wall time


def rehearse(
    requests: Sequence[ScriptedRequest],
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
    workers = _Workers([*warm_up, *requests], pair, borrowing, concurrency)
    workers.run(range(len(warm_up)), waves)
    started, busy_s = workers.target.now, workers.drafter_busy_s
    replies = workers.run(range(len(warm_up), len(warm_up) + len(requests)), waves)
    wall_s, busy_s = workers.target.now - started, workers.drafter_busy_s - busy_s
    return Rehearsal(summarise(replies, wall_s), replies, busy_s / wall_s if wall_s else 0.0)


class _Workers:
    def __init__(
        self,
        requests: list[ScriptedRequest],
        pair: PairSpec,
        borrowing: Borrowing,
        concurrency: int,
    ) -> None:
        self._requests, self._concurrency = requests, concurrency
        self._runner = ScriptedRunner(RecordedScript(requests))
        self._network = network = Network(pair.host.latency_s)
        target, drafter, host = pair.target, pair.drafter, pair.host
        engine = self._engine(target)
        needed = max(len(scripted.prompt) + len(scripted.answer) for scripted in requests)
        if needed > (window := engine.limits.max_model_len):
            raise CostError(f"a request has {needed} tokens, and the target has room for {window}")
        self.target = Node(
            network,
            "target",
            engine,
            target.costs.seconds,
            borrowing,
            pair.lending,
            host.seconds,
            is_async=target.costs.on_gpu,
        )
        if drafter and borrowing.policy is not Policy.OFF:
            host = pair.drafter_host or host
            node = Node(
                network,
                "drafter",
                self._engine(drafter),
                lambda plan: drafter.costs.seconds(plan) + host.seconds(plan),  # before its reply
                borrowing,
                pair.lending,
                is_async=drafter.costs.on_gpu,
            )
            self.target.neighbour = node if pair.shares_cores else None
            network.pair((self.target, node))

    @property
    def drafter_busy_s(self) -> float:
        return sum(node.worker.drafter.lent_s for node in self._network.nodes.values())

    def run(self, indices: range, waves: bool) -> list[Completion]:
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
            _completion(
                network.outputs.pop(key), [at - sent for at in network.output_times.pop(key)]
            )
            for key, sent in sent_at.items()
        ]

    def _request(self, index: int) -> Request:
        scripted, name = self._requests[index], str(index)
        return Request(
            name,
            list(scripted.prompt),
            _max_tokens(scripted),
            Sampling(seed=index),
            ignore_eos=_max_tokens(scripted) == len(scripted.answer),
            cache_salt=name.encode(),
        )

    def _engine(self, replica: ReplicaSpec) -> Engine:
        requests = self._requests
        ends = frozenset(s.answer[-1] for s in requests if _max_tokens(s) > len(s.answer))
        longest = max(len(scripted.prompt) + len(scripted.answer) for scripted in requests)
        limits = replica.limits(longest, min(self._concurrency, len(requests)) + 1)
        return Engine(self._runner, Tokenizer(BPE()), ends, limits)


def _max_tokens(scripted: ScriptedRequest) -> int:
    return max(scripted.max_tokens or 0, len(scripted.answer))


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
