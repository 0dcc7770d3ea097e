"""An OpenAI-compatible LLM service where idle small models draft tokens for busy large ones."""

from importlib import import_module
from typing import Any

__all__ = ["build_fleet", "build_gateway", "build_model"]


def __getattr__(name: str) -> Any:
    # Lazy, so that the engine process and `spectre bench` never import Ray.
    if name in __all__:
        return getattr(import_module("spectre_ray.deployments.fleet"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
