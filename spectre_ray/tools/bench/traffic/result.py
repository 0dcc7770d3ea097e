"""The record of one run of traffic, measured or simulated, from which every figure is computed."""

from enum import StrEnum
from importlib.metadata import version
from typing import Annotated, Any

from msgspec import Meta, Struct

from spectre_ray.tools.bench.machine import Machine
from spectre_ray.tools.bench.stream import Speculation
from spectre_ray.tools.bench.traffic.schedule import NotNegative, Positive, Traffic

KIND = "traffic"
FORMAT_VERSION = 1
ANY_MODEL = "*"
SPECTRE_VERSION = version("spectre-ray")

Count = Annotated[int, Meta(ge=0)]


class Target(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A good request meets both times, and a run holds the target if `share` of them are good."""

    first_token_s: Positive = 2.0
    per_token_s: Positive = 0.2
    share: Annotated[float, Meta(gt=0, le=1)] = 0.9


class Price(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Of a million tokens."""

    output: NotNegative
    input: NotNegative = 0.0


class Settings(Struct, frozen=True, kw_only=True):
    label: str
    traffic: Traffic
    target: Target = Target()
    prices: dict[str, Price] = {}  # by model, or by ANY_MODEL for the rest
    simulated: bool = False
    # The rest describes a measured run.
    url: str | None = None
    datasets: list[str] = []
    temperature: float = 0.0
    speculation: bool = True
    timeout_s: float | None = None
    cooldown_s: float = 0.0
    max_in_flight: int | None = None


class Outcome(StrEnum):
    OK = "ok"
    REFUSED = "refused"  # by the server, with 429
    ERROR = "error"
    TIMEOUT = "timeout"
    UNSENT = "unsent"  # the client was at its limit of requests in flight
    CUT = "cut"  # in flight when the run was stopped


class Request(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """`at_s` is the scheduled arrival, from the run's start. The other times count from it."""

    at_s: NotNegative
    model: str
    outcome: Outcome
    prompt_tokens: Count
    answer_tokens: Count  # delivered
    latency_s: NotNegative  # to its end, whatever the outcome
    first_token_s: float | None = None
    per_token_s: float | None = None  # the mean after the first; None for an answer of one token
    late_s: float = 0.0  # the client's own delay in sending it
    speculation: Speculation | None = None
    error: str | None = None


class Replicas(Struct, frozen=True, kw_only=True, omit_defaults=True):
    running: Count = 0
    starting: Count = 0
    stopping: Count = 0
    gpus: NotNegative = 0.0  # of each replica

    @property
    def total(self) -> int:
        return self.running + self.starting + self.stopping


class Pairings(Struct, frozen=True):
    """How many pairings join replicas of these two models."""

    target: str
    drafter: str
    count: Count = 1


class Snapshot(Struct, frozen=True):
    """The fleet from `at_s` until the next snapshot. `models` is None where a poll failed."""

    at_s: NotNegative
    models: dict[str, Replicas] | None
    pairings: list[Pairings] = []
    emulated: bool = False  # some replica's device is


class Decision(Struct, frozen=True):
    """One of the router's, as `/fleet/status` words it."""

    at_s: float
    kind: str
    subject: str
    reason: str


class Origin(Struct, frozen=True):
    """Where a run stands in a study."""

    arm: str
    setting: str
    fleet: dict[str, Any]  # the `args` that it ran with, defaults included
    simulator: dict[str, Any]


class Run(Struct, frozen=True, kw_only=True):
    kind: str = KIND
    format_version: int = FORMAT_VERSION
    spectre_version: str | None = None
    origin: Origin | None = None
    settings: Settings
    duration_s: NotNegative  # over which requests were offered
    elapsed_s: NotNegative  # until the last answer or the end of the cooldown; all of it costs
    requests: list[Request]  # in order of arrival
    snapshots: list[Snapshot] = []  # in order of time
    decisions: list[Decision] = []  # likewise
    cut: bool = False
    client: Machine | None = None

    @property
    def basis(self) -> str | None:
        """The label of its figures, unless they are measured."""
        if self.settings.simulated:
            return "simulated"
        return "emulated" if any(snapshot.emulated for snapshot in self.snapshots) else None
