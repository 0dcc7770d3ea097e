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
from spectre_ray.controller.controller import Policy
from spectre_ray.engine.engine import Engine, Limits
from spectre_ray.engine.request import Request
from spectre_ray.engine.runner import Runner
from spectre_ray.kernels.cpu import CpuKernels
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.llama import Llama
from spectre_ray.speculation.drafter import Drafter
from spectre_ray.speculation.settings import Borrowing, Lending
from spectre_ray.speculation.target import Target

LIMITS = Limits(max_model_len=2048, kv_blocks=64)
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
        kernels, window = CpuKernels(threads), LIMITS.max_model_len
        self._large, self._small = Llama(large, kernels, window), Llama(small, kernels, window)
        self._int8_copy = Llama(small, kernels, window, int8=True)
        self._checkpoint, self._tokenizer = large, large.tokenizer()

    def encode(self, prompt: Prompt) -> list[int]:
        template = ChatTemplate.of(self._checkpoint)
        assert template
        text = template.render(prompt.messages, {})
        tokens: list[int] = self._tokenizer.encode(text, add_special_tokens=False).ids
        return tokens

    def target(self) -> Engine:
        return self._engine(Runner(self._large, LIMITS.kv_blocks))

    def drafter(self) -> Engine:
        return self._engine(Runner(self._small, LIMITS.kv_blocks, self._int8_copy))

    def _engine(self, runner: Runner) -> Engine:
        runner.warm_up()
        return Engine(runner.step, self._tokenizer, self._checkpoint.end_tokens, LIMITS)


class Pair:
    """Decodes one greedy request at a time, a round at a time."""

    def __init__(self, target: Engine, drafter: Engine | None, policy: Policy) -> None:
        asks: Inbox = []
        replies: Inbox = []
        self.tokens: list[int] = []
        self.decoded = Decoded(0, 0.0)
        self._engine = target
        port = _Port(replies, asks, self._draft)
        self._target = Target(target, port, Borrowing(policy), time.monotonic)
        self._drafter = None
        if drafter:
            port = _Port(asks, replies, lambda: None)
            self._drafter = Drafter(drafter, port, Lending(), time.monotonic)
            self._drafter.set_leases([LEASE])
            self._target.drafts.set_leases([LEASE])

    @property
    def is_busy(self) -> bool:
        return bool(self._engine.generations)

    def start(self, prompt: list[int], max_tokens: int) -> None:
        """Runs up to the first token."""
        self._engine.add(Request(secrets.token_hex(4), prompt, max_tokens))
        while not (outputs := self._target.round()):
            pass
        self._draft()  # its prefill, which in a fleet runs beside the target's
        self.tokens, self.decoded = list(outputs[0].tokens), Decoded(0, 0.0)

    def advance(self) -> None:
        started = time.monotonic()
        self.tokens += self._target.round()[0].tokens
        seconds = self.decoded.seconds + time.monotonic() - started
        self.decoded = Decoded(len(self.tokens) - 1, seconds)

    def decode(self, prompt: list[int], max_tokens: int) -> Decoded:
        self.start(prompt, max_tokens)
        while self.is_busy:
            self.advance()
        return self.decoded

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
