"""A native layer's matrices: their shapes, which are loaded as one, and how ranks split them."""

from typing import NamedTuple

from spectre_ray.models.architecture import Architecture
from spectre_ray.models.ranks import Ranks


class MatrixPart(NamedTuple):
    """One rank's part of a stored matrix."""

    name: str
    shape: tuple[int, int]
    own: tuple[range, range]


class Stack(NamedTuple):
    """Projections that are loaded as one matrix, one above another."""

    modules: list[str]  # that each have these projections: one, or all of a layer's experts
    shapes: dict[str, tuple[int, int]]  # outputs and inputs, by projection
    splits_inputs: bool = False  # or else ranks split the outputs
    unit: int = 1  # the channels that stay on one rank, such as a head's

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        """By their names in a checkpoint."""
        shapes = self.shapes.items()
        return {_name(module, key): shape for module in self.modules for key, shape in shapes}

    def share(self, projection: str, ranks: Ranks) -> tuple[range, range]:
        """This rank's outputs and inputs."""
        outputs, inputs = self.shapes[projection]
        units = ranks.share((inputs if self.splits_inputs else outputs) // self.unit)
        own = range(units.start * self.unit, units.stop * self.unit)
        return (range(outputs), own) if self.splits_inputs else (own, range(inputs))

    def parts(self, ranks: Ranks) -> list[list[MatrixPart]]:
        """For each module."""
        shapes = self.shapes.items()
        return [
            [MatrixPart(_name(module, key), shape, self.share(key, ranks)) for key, shape in shapes]
            for module in self.modules
        ]


class LayerMatrices(NamedTuple):
    qkv: Stack
    output: Stack
    gate_up: Stack
    down: Stack
    router: MatrixPart | None  # if it has experts. Every rank has all of it.

    @property
    def stacks(self) -> tuple[Stack, ...]:
        return self.qkv, self.output, self.gate_up, self.down

    @property
    def adaptable(self) -> tuple[Stack, ...]:
        """Those that a LoRA adapter may change: not the experts'."""
        return self.stacks[:2] if self.router else self.stacks


def layer_matrices(model: Architecture, index: int) -> LayerMatrices:
    hidden, head_dim, width, router = model.hidden_size, model.head_dim, model.mlp_size, None
    attention, mlps = [f"model.layers.{index}.self_attn"], [mlp := f"model.layers.{index}.mlp"]
    if (mixture := model.mixture) and index in mixture.layers:
        count, width = mixture.experts, mixture.mlp_size
        mlps = [f"{mlp}.experts.{each}" for each in range(count)]
        router = MatrixPart(f"{mlp}.gate.weight", (count, hidden), (range(count), range(hidden)))
    queries, keys = model.heads * head_dim, model.kv_heads * head_dim
    qkv = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden)}
    return LayerMatrices(
        Stack(attention, qkv, unit=head_dim),
        Stack(attention, {"o": (hidden, queries)}, splits_inputs=True, unit=head_dim),
        Stack(mlps, {"gate": (width, hidden), "up": (width, hidden)}),
        Stack(mlps, {"down": (hidden, width)}, splits_inputs=True),
        router,
    )


def bias_name(weight: str) -> str:
    return weight.removesuffix("weight") + "bias"


def _name(module: str, projection: str) -> str:
    return f"{module}.{projection}_proj.weight"
