"""What operators have changed while the fleet runs."""

from msgspec import Struct
from msgspec.structs import replace

from spectre_ray.controller.policy import Policy


class Overrides(Struct, frozen=True):
    """Every replica keeps a copy and reports it, so a new router learns the newest from them."""

    revision: int = 0
    paused: bool = False
    paused_models: frozenset[str] = frozenset()
    policies: dict[str, Policy] = {}
    cordoned: frozenset[str] = frozenset()  # replica ids

    def policy(self, model: str, configured: Policy) -> Policy:
        return Policy.OFF if self.is_paused(model) else self.policies.get(model, configured)

    def is_paused(self, model: str) -> bool:
        return self.paused or model in self.paused_models

    def changed(self, action: str, subject: str | None, policy: Policy | None) -> "Overrides":
        after = replace(self, revision=self.revision + 1)
        match action, subject:
            case "pause", None:
                return replace(after, paused=True)
            case "resume", None:
                return replace(after, paused=False, paused_models=frozenset())
            case "pause", str(model):
                return replace(after, paused_models=self.paused_models | {model})
            case "resume", str(model):
                if self.paused:
                    raise ValueError("the whole fleet is paused; resume it without naming a model")
                return replace(after, paused_models=self.paused_models - {model})
            case "policy", str(model):
                others = {name: kept for name, kept in self.policies.items() if name != model}
                return replace(after, policies=others | ({model: policy} if policy else {}))
            case "cordon", str(replica):
                return replace(after, cordoned=self.cordoned | {replica})
            case "uncordon", str(replica):
                return replace(after, cordoned=self.cordoned - {replica})
        raise ValueError(f"cannot {action} {subject}")
