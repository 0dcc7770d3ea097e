"""A live estimate of a noisy quantity."""


class RunningMean:
    """The plain mean of the first `memory` samples, and an exponential average after that."""

    def __init__(self, memory: int) -> None:
        self.value: float | None = None
        self.samples = 0
        self._memory = memory

    def add(self, sample: float, count: int = 1) -> None:
        """`sample` may be the mean of `count`."""
        self.samples += count
        mean = self.value or 0.0
        self.value = mean + (float(sample) - mean) * min(1, count / min(self.samples, self._memory))
