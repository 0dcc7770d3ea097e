"""What the HTTP routes need of a fleet."""

from collections.abc import AsyncGenerator, Mapping
from typing import Any, Literal, Protocol

from spectre_ray.api.job import Job
from spectre_ray.controller.policy import Policy
from spectre_ray.engine.request import Output

Question = Literal["describe", "tokenize", "detokenize"]
Action = Literal["pause", "resume", "policy", "cordon", "uncordon"]


class ReplicaLostError(Exception):
    """The replica died, froze or could not be reached. The job itself is not at fault."""


class Backend(Protocol):
    async def models(self, unless_known: str | None = None) -> Mapping[str, bool]:
        """Each model's name, and whether it can answer, or wake to. Fresh, unless it is known."""

    def attempt(self, model: str, job: Job) -> AsyncGenerator[Output, None]:
        """Runs a job on one replica. The first output comes as soon as the job is taken."""

    async def query(self, model: str, question: Question, *arguments: object) -> dict[str, Any]:
        """Asks any one of a model's replicas something that needs no pass."""

    async def status(self, with_models: bool) -> dict[str, Any]: ...

    async def change(
        self, action: Action, subject: str | None, policy: Policy | None
    ) -> dict[str, Any]:
        """Changes a model, a replica or (with no subject) the fleet. Returns what is now set."""
