"""What the HTTP routes need of a fleet."""

from collections.abc import AsyncGenerator, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from spectre_ray.api.job import AdapterSource, Job
from spectre_ray.controller.policy import Policy
from spectre_ray.engine.request import Output

if TYPE_CHECKING:
    from spectre_ray.api.access import Caller

Question = Literal["describe", "tokenize", "detokenize"]
Action = Literal["pause", "resume", "policy", "cordon", "uncordon"]


class ReplicaLostError(Exception):
    """The replica died, froze or could not be reached. The job itself is not at fault."""


class Listing(NamedTuple):
    """What a name stands for: a model, one of its aliases or one of its adapters."""

    model: str
    is_ready: bool  # it can answer, or wake to
    adapter: AdapterSource | None = None


class Backend(Protocol):
    async def models(self, unless_known: str | None = None) -> Mapping[str, Listing]:
        """Every name that a client may use. Fresh, unless that one is known."""

    def attempt(self, model: str, job: Job) -> AsyncGenerator[Output, None]:
        """Runs a job on one replica. The first output comes as soon as the job is taken."""

    async def query(self, model: str, question: Question, *arguments: object) -> dict[str, Any]:
        """Asks any one of a model's replicas something that needs no pass."""

    async def status(self, with_models: bool) -> dict[str, Any]: ...

    async def change(
        self, action: Action, subject: str | None, policy: Policy | None
    ) -> dict[str, Any]:
        """Changes a model, a replica or (with no subject) the fleet. Returns what is now set."""

    async def borrow(self, caller: "Caller", body: Any) -> dict[str, Any]:
        """Takes the report of a target that is outside the fleet, and returns its orders."""
