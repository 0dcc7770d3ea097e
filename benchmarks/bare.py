"""The target and its drafter in this process, taking turns on the cores, with no Ray or HTTP."""

import secrets
import time
from collections.abc import Sequence
from typing import NamedTuple

from spectre_ray.api.template import ChatTemplate
from spectre_ray.controller.policy import Policy
from spectre_ray.engine.engine import Engine, Limits
from spectre_ray.engine.loading import load_model
from spectre_ray.engine.passes import Passes
from spectre_ray.engine.request import Request
from spectre_ray.engine.runner import CpuRunner, warm_up
from spectre_ray.kernels.cpu import DRAFTING, CpuKernels
from spectre_ray.kernels.interface import EXACT
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.speculation.settings import Borrowing
from spectre_ray.tools.measurement import speed_up_interval, spell
from spectre_ray.tools.prompts import Prompt
from spectre_ray.tools.trial.pair import Pair

LIMITS = Limits(max_model_len=2048, kv_blocks=64)


class Decoded(NamedTuple):
    """The tokens after the first, and their time."""

    tokens: int
    seconds: float


class Models:
    def __init__(self, threads: int = 2) -> None:
        large, small = (
            Checkpoint.fetch(f"HuggingFaceTB/SmolLM2-{size}-Instruct", None, weights=True)
            for size in ("1.7B", "135M")
        )
        kernels, window = CpuKernels(threads), LIMITS.max_model_len
        self._large, self._small, self._int8_copy = (
            load_model(checkpoint, kernels, rounding, max_positions=window)
            for checkpoint, rounding in (
                (large, EXACT),
                (small, EXACT),
                (small, DRAFTING),
            )
        )
        self._checkpoint, self._tokenizer = large, large.tokenizer()

    def encode(self, prompt: Prompt) -> list[int]:
        template = ChatTemplate.of(self._checkpoint)
        assert template
        text = template.render(prompt.messages, {})
        tokens: list[int] = self._tokenizer.encode(text, add_special_tokens=False).ids
        return tokens

    def target(self) -> Engine:
        return self._engine(Passes(self._large, LIMITS.kv_blocks))

    def drafter(self) -> Engine:
        return self._engine(Passes(self._small, LIMITS.kv_blocks, self._int8_copy))

    def _engine(self, passes: Passes) -> Engine:
        runner = CpuRunner(passes)
        warm_up(runner)
        return Engine(runner, self._tokenizer, self._checkpoint.end_tokens, LIMITS)


class Solo(Pair):
    """Decodes one greedy request at a time, a round at a time."""

    def __init__(self, target: Engine, drafter: Engine | None, policy: Policy) -> None:
        super().__init__(target, drafter, Borrowing(policy))
        self.tokens: list[int] = []
        self.decoded = Decoded(0, 0.0)

    @property
    def is_busy(self) -> bool:
        return bool(self.engine.generations)

    def start(self, prompt: list[int], max_tokens: int) -> None:
        """Runs up to the first token."""
        self.engine.add(Request(secrets.token_hex(4), prompt, max_tokens))
        while not (outputs := self.round()):
            pass
        self.draft()  # its prefill, which in a fleet runs beside the target's
        self.tokens, self.decoded = list(outputs[0].tokens), Decoded(0, 0.0)

    def advance(self) -> None:
        started = time.monotonic()
        self.tokens += self.round()[0].tokens
        seconds = self.decoded.seconds + time.monotonic() - started
        self.decoded = Decoded(len(self.tokens) - 1, seconds)

    def decode(self, prompt: list[int], max_tokens: int) -> Decoded:
        self.start(prompt, max_tokens)
        while self.is_busy:
            self.advance()
        return self.decoded


def compare(base: Sequence[Decoded], other: Sequence[Decoded]) -> str:
    """`other`'s speed, and its ratio to `base`'s with a 95% interval."""
    slow, fast = (sum(d.tokens for d in arm) / sum(d.seconds for d in arm) for arm in (base, other))
    interval = spell(speed_up_interval(base, other), ".3f")
    return f"{fast:.2f} tokens/s, {fast / slow:.3f} {interval}"
