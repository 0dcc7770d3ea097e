"""The file of measured costs that `spectre profile` writes."""

from pathlib import Path

import msgspec
from msgspec import Struct

from spectre_ray.bench import files
from spectre_ray.sim.costs import CostError, Costs, Host

FORMAT = 1
_MAX_BYTES = 16 << 20


class _Versioned(Struct):
    format: int


class Profile(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    models: dict[str, Costs]  # by source, as it was given
    host: Host = Host()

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
        if (found := msgspec.json.decode(text, type=_Versioned).format) != FORMAT:
            raise CostError(f"{path} has format {found}, not {FORMAT}; run `spectre profile` again")
        return msgspec.json.decode(text, type=Profile)
    except OSError as error:
        raise CostError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise CostError(
            f"{path} is not a profile ({error}); `spectre profile` writes one"
        ) from error
