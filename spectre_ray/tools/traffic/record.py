"""The record of one run of traffic, measured or simulated, from which every figure is computed."""

from enum import StrEnum
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Self

from msgspec import Meta, Struct, json, structs

from spectre_ray.tools.completions import DraftCounts
from spectre_ray.tools.files import Formats, read_saved
from spectre_ray.tools.measurement import Machine
from spectre_ray.tools.traffic.schedule import Arrival, NotNegative, Positive, Traffic

ANY_MODEL = "*"
SPECTRE_VERSION = version("spectre-ray")

_Count = Annotated[int, Meta(ge=0)]


class Slo(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A good request meets both times, and a run holds the target if `share` of them are good."""

    first_token_s: Positive = 2.0
    per_token_s: Positive = 0.2
    share: Annotated[float, Meta(gt=0, le=1)] = 0.9

    def is_met_by(self, request: "RequestRecord") -> bool:
        return (
            request.outcome is Outcome.OK
            and request.first_token_s is not None
            and request.first_token_s <= self.first_token_s
            and (request.per_token_s or 0) <= self.per_token_s
        )


class TokenPrice(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Of a million tokens."""

    output: NotNegative
    input: NotNegative = 0.0


class RunSettings(Struct, frozen=True, kw_only=True):
    label: str
    traffic: Traffic
    target: Slo = Slo()
    prices: dict[str, TokenPrice] = {}  # by model, or by ANY_MODEL for the rest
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


class RequestRecord(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """`at_s` is the scheduled arrival, from the run's start. The other times count from it."""

    at_s: NotNegative
    model: str
    outcome: Outcome
    prompt_tokens: _Count
    answer_tokens: _Count  # delivered
    latency_s: NotNegative  # to its end, whatever the outcome
    first_token_s: float | None = None
    per_token_s: float | None = None  # the mean after the first; None for an answer of one token
    late_s: float = 0.0  # the client's own delay in sending it
    speculation: DraftCounts | None = None
    error: str | None = None

    @classmethod
    def of(cls, arrival: Arrival, outcome: Outcome, now_s: float, **known: Any) -> Self:
        """For one that ends at `now_s`. It has no answer, unless that is `known`."""
        fields: dict[str, Any] = structs.asdict(arrival) | {"answer_tokens": 0} | known
        return cls(outcome=outcome, latency_s=max(0.0, now_s - arrival.at_s), **fields)


class ReplicaCounts(Struct, frozen=True, omit_defaults=True):
    running: _Count = 0
    starting: _Count = 0
    stopping: _Count = 0
    gpus: NotNegative = 0.0  # of each replica

    @property
    def total(self) -> int:
        return self.running + self.starting + self.stopping


class PairingCount(Struct, frozen=True):
    """How many pairings join replicas of these two models."""

    target: str
    drafter: str
    count: _Count = 1


class FleetState(Struct, frozen=True):
    """The fleet from `at_s` until the next snapshot. `models` is None where a poll failed."""

    at_s: NotNegative
    models: dict[str, ReplicaCounts] | None
    pairings: list[PairingCount] = []
    emulated: bool = False  # some replica's device is

    @property
    def pairing_count(self) -> int:
        return sum(pair.count for pair in self.pairings)


class DecisionRecord(Struct, frozen=True):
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


class TrafficRun(Struct, frozen=True, kw_only=True):
    kind: str = "traffic"
    format_version: int = 1
    spectre_version: str | None = None
    origin: Origin | None = None
    settings: RunSettings
    duration_s: NotNegative  # over which requests were offered
    elapsed_s: NotNegative  # until the last answer or the end of the cooldown; all of it costs
    requests: list[RequestRecord]  # in order of arrival
    snapshots: list[FleetState] = []  # in order of time
    decisions: list[DecisionRecord] = []  # likewise
    cut: bool = False
    client: Machine | None = None

    @property
    def gaps(self) -> list[tuple[float, float]]:
        """From each failed poll to the next poll."""
        edges = [*(min(each.at_s, self.elapsed_s) for each in self.snapshots), self.elapsed_s]
        return [(edges[i], edges[i + 1]) for i, s in enumerate(self.snapshots) if s.models is None]

    @property
    def basis(self) -> str | None:
        """The label of its figures, unless they are measured."""
        if self.settings.simulated:
            return "simulated"
        return "emulated" if any(snapshot.emulated for snapshot in self.snapshots) else None


RUN_FORMATS: Formats[TrafficRun] = {("traffic", 1): json.Decoder(TrafficRun).decode}


def load_run(path: Path) -> TrafficRun:
    return read_saved(path, RUN_FORMATS, "a run of traffic")
