"""The target and its drafter in this process, taking turns on the cores, with no Ray or HTTP."""

import secrets
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from spectre_ray.api.template import ChatTemplate
from spectre_ray.bench.prompts import Prompt
from spectre_ray.bench.stats import speed_up_interval
from spectre_ray.channel.lease import Lease
from spectre_ray.channel.messages import Message
from spectre_ray.engine.engine import Engine, Limits
from spectre_ray.engine.loading import load_engine
from spectre_ray.engine.request import Request, merged
from spectre_ray.kernels.cpu import CpuKernels
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.speculation.drafter import Drafter
from spectre_ray.speculation.settings import Borrowing, Lending
from spectre_ray.speculation.target import Target

LIMITS = Limits(max_model_len=2048, kv_blocks=256)
LEASE = Lease("", "target", "drafter", "ipc", "", "", LIMITS.max_model_len, shares_cores=True)

Inbox = list[tuple[str, Message]]


class Decoded(NamedTuple):
    """The tokens after the first, and their time."""

    tokens: int
    seconds: float


class _Port:
    def __init__(self, inbox: Inbox, outbox: Inbox, meanwhile: Callable[[], None]) -> None:
        self._inbox, self._outbox, self._meanwhile = inbox, outbox, meanwhile

    def set_leases(self, leases: Sequence[Lease]) -> None:
        pass

    def send(self, lease_id: str, message: Message) -> None:
        self._outbox.append((lease_id, message))

    def receive(self, timeout_s: float = 0) -> Inbox:
        self._meanwhile()
        messages, self._inbox[:] = list(self._inbox), []
        return messages


class Models:
    def __init__(self, threads: int = 2) -> None:
        large, small = (
            Checkpoint.fetch(f"HuggingFaceTB/SmolLM2-{size}-Instruct", None, weights=True)
            for size in ("1.7B", "135M")
        )
        kernels = CpuKernels(threads)
        self.target = load_engine(large, kernels, LIMITS)
        self.drafter = load_engine(small, kernels, LIMITS, int8_copy=True)
        self._tokenizer, self._template = large.tokenizer(), ChatTemplate.of(large)

    def encode(self, prompt: Prompt) -> list[int]:
        assert self._template
        text = self._template.render(prompt.messages, {})
        tokens: list[int] = self._tokenizer.encode(text, add_special_tokens=False).ids
        return tokens


class Pair:
    """A controller of its own, over engines that several pairs may use one after another."""

    def __init__(self, target: Engine, drafter: Engine | None, settings: Borrowing) -> None:
        asks: Inbox = []
        replies: Inbox = []
        self._engine = target
        self._target = Target(target, _Port(replies, asks, self._draft), settings, time.monotonic)
        self._drafter = None
        if drafter:
            port = _Port(asks, replies, lambda: None)
            self._drafter = Drafter(drafter, port, Lending(), time.monotonic)
            self._drafter.set_leases([LEASE])
            self._target.drafts.set_leases([LEASE])

    def decode(self, prompt: list[int], max_tokens: int) -> tuple[list[int], Decoded]:
        """Greedily. A prompt that the target has seen comes from its cache."""
        self._engine.add(Request(secrets.token_hex(4), prompt, max_tokens))
        while not (outputs := self._target.round()):
            pass
        started = time.monotonic()
        while self._engine.generations:
            outputs += self._target.round()
        seconds = time.monotonic() - started
        self._target.round()  # closes the session
        self._draft()
        tokens = merged(outputs).tokens
        return tokens, Decoded(len(tokens) - len(outputs[0].tokens), seconds)

    def _draft(self) -> None:
        if self._drafter:
            self._drafter.listen()
            while self._drafter.has_work:
                self._drafter.step()


def compare(base: Sequence[Decoded], other: Sequence[Decoded]) -> str:
    """`other`'s speed, and its ratio to `base`'s with a 95% interval."""
    slow, fast = (sum(d.tokens for d in arm) / sum(d.seconds for d in arm) for arm in (base, other))
    low, high = speed_up_interval(base, other, seed=0) or (0, 0)
    return f"{fast:.2f} tokens/s, {fast / slow:.3f} ({low:.3f} to {high:.3f})"
