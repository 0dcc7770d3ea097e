"""Replicas of the SmolLM2 family, as placement sees them."""

from spectre_ray.router.reports import Hardware, Profile

WEIGHT_BYTES = {"1.7b": 3_400_000_000, "360m": 720_000_000, "135m": 270_000_000}


def profile(id_, **fields):
    """An id is a model, or a model and a suffix: `135m`, `135m-a`."""
    model = id_.partition("-")[0]
    usual = {"node": "here", "pid": 1, "vocabulary": "smollm2", "window": 8192}
    return Profile(id=id_, model=model, **usual | {"weight_bytes": WEIGHT_BYTES[model]} | fields)


def on_gpu(id_, kind="H100", **fields):
    return profile(id_, hardware=Hardware(1, kind), **fields)
