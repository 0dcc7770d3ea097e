"""What a sweep measured: the raw samples from which every figure is computed."""

from itertools import product
from typing import Annotated

from msgspec import Meta, Struct

from spectre_ray.tools.bench.equation import Rounds, Totals
from spectre_ray.tools.bench.machine import Machine
from spectre_ray.tools.bench.stream import Reply

FORMAT_VERSION = 2

# Every other arm is named after its policy.
PLAIN, SPECULATIVE, PEER = "plain", "speculative", "peer"

Positive = Annotated[int, Meta(ge=1)]
Place = tuple[str | None, float, int]  # a cell's dataset, temperature and concurrency


class CommonSettings(Struct, frozen=True, kw_only=True):
    """The options that have one value for the whole sweep."""

    url: str
    model: str | None
    peer_url: str | None
    peer_model: str | None
    limit: int | None
    waves: int | None = None
    max_tokens: int
    seed: Annotated[int, Meta(ge=0)]
    repeats: int
    timeout_s: float


class Settings(CommonSettings, frozen=True, kw_only=True):
    policies: list[str]
    datasets: list[str | None]  # None is the built-in prompts
    temperatures: list[float]
    concurrencies: list[int]

    @property
    def grid(self) -> list[Place]:
        return list(product(self.datasets, self.temperatures, self.concurrencies))

    @property
    def cells(self) -> int:
        return len(self.datasets) * len(self.temperatures) * len(self.concurrencies)


class Row(Reply, frozen=True, kw_only=True):
    """One timed request."""

    prompt: str
    category: str | None = None
    repeat: int


class Wave(Struct, frozen=True, kw_only=True):
    """Requests sent together to one arm, and what the target counted for them if that was read."""

    wall_s: float
    totals: Totals | None = None
    requests: Annotated[list[Row], Meta(min_length=1)]


class Cell(Struct, frozen=True, kw_only=True):
    """One dataset at one temperature and concurrency, on every arm."""

    dataset: str | None
    temperature: float
    concurrency: Positive
    samples_by_rejection: bool
    on_gpu: bool = False
    emulated: bool = False
    rounds: dict[str, Rounds]
    notes: list[str]
    arms: dict[str, list[Wave]]

    def __post_init__(self) -> None:
        sent = {
            tuple(tuple((row.prompt, row.category) for row in wave.requests) for wave in waves)
            for waves in self.arms.values()
        }
        if not self.arms.get(PLAIN) or len(self.arms) < 2 or len(sent) > 1:
            raise ValueError("a cell needs the plain arm and others, all with the same waves")


class Result(Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    settings: Settings
    client: Machine
    cells: list[Cell]

    @property
    def emulated(self) -> bool:
        return any(cell.emulated for cell in self.cells)

    @property
    def places(self) -> list[Place]:
        return [(cell.dataset, cell.temperature, cell.concurrency) for cell in self.cells]


def rows_of(waves: list[Wave]) -> list[Row]:
    return [row for wave in waves for row in wave.requests]
