"""Rotary position embeddings, and the ways of stretching them to a longer context."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from spectre_ray.models.fields import Config, number, section

KINDS = ("default", "linear", "llama3", "yarn")


def rope_section(config: Config) -> Config:
    """With its kind under one key, however the file spells it."""
    rope = section(config, "rope_scaling", "rope_parameters")
    shared = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if key in config}
    # Unlike those, this one overrides the section's, as it does in transformers.
    trained = {key: config[key] for key in ("original_max_position_embeddings",) if config.get(key)}
    kind = rope.get("rope_type") or rope.get("type") or "default"
    return shared | rope | trained | {"rope_type": kind}


@dataclass(frozen=True)
class Rope:
    """Every kind divides the low frequencies by `factor`. They differ in where those end."""

    theta: float
    kind: str = "default"
    factor: float = 1.0
    trained_positions: float = 1.0
    # A pair of channels that makes fewer turns than the first in that many positions is slowed in
    # full, and one that makes more than the second is left alone.
    turns: tuple[float, float] = (1, 32)
    gain: float = 1.0

    @classmethod
    def from_config(cls, config: Config, max_positions: int) -> "Rope":
        rope = rope_section(config)
        theta, kind = number(rope, "rope_theta", 10_000), rope["rope_type"]
        if kind == "default":
            return cls(theta)
        factor = number(rope, "factor")
        trained = number(rope, "original_max_position_embeddings", max_positions)
        if kind == "llama3":
            turns = number(rope, "low_freq_factor"), number(rope, "high_freq_factor")
            return cls(theta, kind, factor, trained, turns)
        if kind == "yarn":
            turns = number(rope, "beta_slow", 1), number(rope, "beta_fast", 32)
            gain = number(rope, "attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
            return cls(theta, kind, factor, trained, turns, gain)
        return cls(theta, kind, factor)

    def table(self, head_dim: int, positions: int) -> NDArray[np.float64]:
        """[positions, 2, head_dim / 2]: cosines, then sines."""
        frequencies = self.theta ** -(np.arange(0, head_dim, 2) / head_dim)
        kept = self._share_kept(frequencies)
        frequencies *= kept + (1 - kept) / self.factor
        # The angles are rounded to fp32 because the model was trained with them so.
        angles = np.outer(np.arange(positions, dtype=np.float32), frequencies.astype(np.float32))
        exact = angles.astype(np.float64)
        return np.stack([self.gain * np.cos(exact), self.gain * np.sin(exact)], axis=1)

    def _share_kept(self, frequencies: NDArray[np.float64]) -> NDArray[np.float64]:
        (few, many), pairs = self.turns, len(frequencies)
        if self.kind == "llama3":  # a ramp in the turns
            turns = self.trained_positions * frequencies / math.tau
            return np.interp(turns, (few, many), (0, 1))
        if self.kind == "yarn":  # a ramp in the pair's index

            def index(turns: float) -> float:
                return pairs * math.log(self.trained_positions / (turns * math.tau), self.theta)

            first, last = max(math.floor(index(many)), 0), min(math.ceil(index(few)), 2 * pairs - 1)
            return np.interp(np.arange(pairs), (first, max(last, first + 1e-3)), (1, 0))
        return np.zeros(pairs)
