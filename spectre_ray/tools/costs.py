"""Where a tool gets a model's costs: typed timings, a roofline, or a measured profile."""

from pathlib import Path

import msgspec
from msgspec import Struct

from spectre_ray.config.pricing import Priced, price
from spectre_ray.config.schema import CostKeys
from spectre_ray.emulation.costs import CostError, Costs
from spectre_ray.models.architecture import Outline
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.tools.files import Formats, as_json, read_saved
from spectre_ray.tools.report import listed

_MAX_BYTES = 16 << 20


class CostProfile(Struct, frozen=True, kw_only=True):
    """The file that `spectre profile` writes."""

    format_version: int = 1
    models: dict[str, Costs]  # by source, as it was given

    def costs_of(self, source: str) -> Costs:
        if source not in self.models:
            raise CostError(
                f"the profile has no {source!r}, only {listed(map(repr, self.models))}; "
                "name a model as `spectre profile` was given it"
            )
        return self.models[source]

    def encode(self) -> bytes:
        return msgspec.json.format(as_json(self), indent=0) + b"\n"


def read_profile(path: Path | None) -> CostProfile | None:
    formats: Formats[CostProfile] = {(None, 1): msgspec.json.Decoder(CostProfile).decode}
    what = "a profile from `spectre profile`"
    return read_saved(path, formats, what, _MAX_BYTES) if path else None


def price_model(
    source: str,
    keys: CostKeys,
    profile: CostProfile | None,
    *,
    revision: str | None = None,
    ranks: int,
    int8: bool,
    gpu_share: float,
) -> Priced:
    """By its `keys` if they have timings or a GPU, and otherwise from the profile."""

    def outline() -> Outline:
        return Checkpoint.fetch(source, revision, weights=False).outline

    if keys.pass_ms is not None or keys.gpu is not None:
        return price(keys, outline, ranks, int8, gpu_share)
    if not profile:
        raise CostError("it has neither `pass_ms` nor `gpu`, so it needs a profile; give --profile")
    return Priced(profile.costs_of(source), keys.kv_tokens)
