"""A model's place among the processes that share it."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from spectre_ray.kernels.interface import Array


class Ranks:
    """One rank alone. `engine.group.Group` is the same among several."""

    index, count = 0, 1

    def share(self, total: int) -> range:
        """This rank's part of `total` things: one of them, if there are not enough to go round."""
        start = self.index * total // self.count
        return range(start, max((self.index + 1) * total // self.count, start + 1))

    def all_reduce(self, x: Array) -> Array:
        """The sum of every rank's `x`."""
        return x

    def all_gather(self, x: Array) -> Array:
        """Every rank's columns, in order."""
        return x

    def least(self, value: int) -> int:
        return value

    def announce(self, call: int, arrays: Sequence[NDArray[Any]]) -> None:
        """On rank 0, tells the others what it does next, and does not wait for them."""

    def hear(self) -> tuple[int, list[NDArray[Any]]]:
        raise RuntimeError("a rank that is alone has no other to follow")


ALONE = Ranks()
