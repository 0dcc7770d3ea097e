"""Times passes on this machine's processor: of a whole model, or of a few layers in its shape."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import median

import numpy as np
from scipy.optimize import isotonic_regression

from spectre_ray.config.machine import available_memory_bytes
from spectre_ray.emulation.costs import PassCosts
from spectre_ray.emulation.roofline import head_share, weights_read
from spectre_ray.engine.passes import Passes
from spectre_ray.engine.plan import Plan
from spectre_ray.engine.request import Sampling
from spectre_ray.engine.runner import CpuRunner, warm_up
from spectre_ray.engine.setup import Dtype
from spectre_ray.engine.slots import Slots, blocks_for
from spectre_ray.kernels.batch import Batch
from spectre_ray.kernels.interface import Array, Kernels, LayerCache
from spectre_ray.models.architecture import Architecture, Outline
from spectre_ray.models.decoder import Decoder, Model
from spectre_ray.tools import ToolError
from spectre_ray.tools.advise.progress import tracked
from spectre_ray.tools.measurement import this_machine
from spectre_ray.tools.trial.shapes import RandomWeights

CONTEXT_TOKENS = 2048
_SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 12, 13, 18, 24, 48, 96)  # a tile ends at 6 or 12 rows
_ATTENDING_TOKENS = 24
_TURNS, _FEW_TOKENS = 9, 8  # a larger pass is timed in every third turn
_STAND_IN_BYTES = 400 << 20  # so that no cache holds it
_STAND_IN_VOCABULARY = 256


@dataclass(frozen=True)
class Subject:
    model: Model
    outline: Outline  # of the model whose costs are wanted
    timed: Outline  # of the one that runs

    @property
    def context(self) -> int:
        return min(CONTEXT_TOKENS, self.timed.max_positions) - _ATTENDING_TOKENS


def stand_in(outline: Outline, kernels: Kernels, dtype: Dtype) -> Subject:
    """Random weights in the shape of its layers, and only as many as it takes to time them."""
    shape = outline if isinstance(outline, Architecture) else _as_llama(outline)
    tables = shape.vocab_size * shape.hidden_size * (2 - shape.tied_embeddings)
    per_layer = (shape.parameters - tables) // shape.layers
    layers = min(shape.layers, math.ceil(_STAND_IN_BYTES / dtype.itemsize / per_layer))
    if 3 * layers * per_layer * dtype.itemsize > available_memory_bytes():
        raise ToolError(
            "one layer of the target is too large to time here; use --gpu, --target-ms or --profile"
        )
    short = replace(
        shape,
        layers=layers,
        vocab_size=_STAND_IN_VOCABULARY,
        tied_embeddings=True,
        parameters=layers * per_layer + _STAND_IN_VOCABULARY * shape.hidden_size,
        mixture=shape.mixture and replace(shape.mixture, layers=frozenset(range(layers))),
    )
    model = Decoder(short, RandomWeights(kernels.device, dtype), kernels, CONTEXT_TOKENS)
    return Subject(model, outline, short)


def measure(
    subjects: Sequence[Subject], clock: Callable[[], float] = time.perf_counter
) -> list[PassCosts]:
    """The subjects take turns, so that a drift in the machine's speed leaves their ratios alone."""
    timers = [_Timer(subject, clock) for subject in subjects]
    for turn in tracked("Timing this machine", range(_TURNS)):
        for timer in timers:
            timer.take_turn(with_large=turn % 3 == 0)
    return [timer.costs() for timer in timers]


def on_this_machine(threads: int) -> str:
    return f"with {threads} thread(s) of {this_machine().processor}"


def lone_sequence(window: int) -> Slots:
    """In slot 0, with all the KV. Its tokens differ, so that a mixture spreads them."""
    slots, blocks = Slots(1, window), blocks_for(window)
    slots.occupy(0, np.arange(window, dtype=np.int32) % _SIZES[-1], Sampling())
    slots.blocks[0, :blocks], slots.block_count[0] = range(blocks), blocks
    return slots


def verifying(slots: Slots, tokens: int, context: int) -> Plan:
    """Has the lone sequence run one token and a draft, `tokens` in all, after `context`."""
    slots.computed[0], slots.length[0] = context, context + 1
    counts = np.array([tokens])
    return Plan.of(slots, np.array([0]), counts)._replace(picks=counts, logits=counts)


class _Timer:
    def __init__(self, subject: Subject, clock: Callable[[], float]) -> None:
        self._subject, self._clock = subject, clock
        sizes = [size for size in _SIZES if size <= subject.context + _ATTENDING_TOKENS]
        shapes = [(size, 0) for size in sizes]
        shapes += [(1, subject.context), (_ATTENDING_TOKENS, subject.context)]
        self._times: dict[tuple[int, int], list[float]] = {shape: [] for shape in shapes}
        window = subject.context + _ATTENDING_TOKENS
        self._runner = CpuRunner(Passes(_Written(subject.model), blocks_for(window)))
        self._slots = lone_sequence(window)
        warm_up(self._runner)

    def take_turn(self, with_large: bool) -> None:
        for (tokens, start), times in self._times.items():
            if with_large or tokens <= _FEW_TOKENS:
                plan = verifying(self._slots, tokens, start)
                began = self._clock()
                self._runner.launch(self._slots, plan)()
                times.append(self._clock() - began)

    def costs(self) -> PassCosts:
        subject, times = self._subject, {key: median(each) for key, each in self._times.items()}
        sizes, whole, timed = [n for n, start in times if not start], subject.outline, subject.timed
        scaled = [times[n, 0] * weights_read(whole, n) / weights_read(timed, n) for n in sizes]
        seconds = isotonic_regression(scaled).x.tolist()  # a larger pass is never quicker
        scale = whole.layers / timed.layers / subject.context
        one_s, many_s = (
            scale * (times[tokens, subject.context] - times[tokens, 0])
            for tokens in (1, _ATTENDING_TOKENS)
        )
        attention_s = max(0.0, (many_s - one_s) / (_ATTENDING_TOKENS - 1))
        return PassCosts(
            list(zip(sizes, seconds, strict=True)),
            max(0.0, one_s - attention_s),
            attention_s,
            head_share(whole),
        )


class _Written:
    """Fills its KV: pages that were never written are all one page, and too quick to read."""

    def __init__(self, model: Model) -> None:
        self.vocab_size, self._model = model.vocab_size, model

    def new_cache(self, blocks: int) -> list[LayerCache]:
        cache = self._model.new_cache(blocks)
        for layer in cache:
            layer.keys[:], layer.values[:] = 0.01, 0.01
        return cache

    def forward(self, batch: Batch, cache: list[LayerCache]) -> Array:
        return self._model.forward(batch, cache)


def _as_llama(outline: Outline) -> Architecture:
    return Architecture.from_config(
        {
            "model_type": "llama",
            "vocab_size": outline.vocab_size,
            "hidden_size": outline.hidden_size,
            "intermediate_size": 3 * outline.hidden_size,
            "num_hidden_layers": outline.layers,
            "num_attention_heads": outline.heads,
            "num_key_value_heads": outline.kv_heads,
            "head_dim": outline.head_dim,
        }
    )
