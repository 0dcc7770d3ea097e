"""The file of measured costs that `spectre profile` writes."""

from pathlib import Path

import msgspec
from msgspec import Struct

from spectre_ray.emulation.costs import CostError, Costs
from spectre_ray.tools.bench import files

FORMAT_VERSION = 1
_MAX_BYTES = 16 << 20


class _Versioned(Struct):
    format_version: int


class Profile(Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    models: dict[str, Costs]  # by source, as it was given

    def costs_of(self, source: str) -> Costs:
        if source not in self.models:
            raise CostError(
                f"the profile has no {source!r}, only {', '.join(map(repr, self.models))}; "
                "name a model as `spectre profile` was given it"
            )
        return self.models[source]

    def encode(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self), indent=0) + b"\n"


def read_profile(path: Path) -> Profile:
    try:
        text = files.read(path, _MAX_BYTES).decode("utf-8-sig")
        if (found := msgspec.json.decode(text, type=_Versioned).format_version) != FORMAT_VERSION:
            raise CostError(
                f"{path} has format {found}; this reads {FORMAT_VERSION}, so upgrade spectre-ray"
            )
        return msgspec.json.decode(text, type=Profile)
    except OSError as error:
        raise CostError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise CostError(
            f"{path} is not a profile ({error}); `spectre profile` writes one"
        ) from error
