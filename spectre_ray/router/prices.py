"""What a replica costs an hour, from a fleet's `gpu_prices`."""

from collections.abc import Mapping

from spectre_ray.router.reports import Hardware

ANY_GPU, CPU = "*", "CPU"
_USUAL = {ANY_GPU: 1.0, CPU: 0.01}


def price_of(hardware: Hardware, prices: Mapping[str, float]) -> float:
    """Its GPUs, or with none, the cores that it reserves."""
    known = _USUAL | {kind.strip().upper(): price for kind, price in prices.items()}
    if not hardware.gpus:
        return hardware.cpus * known[CPU]
    return hardware.gpus * known.get((hardware.kind or ANY_GPU).upper(), known[ANY_GPU])


def given_price(hardware: Hardware, prices: Mapping[str, float]) -> float | None:
    """Only if the fleet's file names it: the usual prices rank replicas, and are not money."""
    kinds = {ANY_GPU, (hardware.kind or ANY_GPU).upper()} if hardware.gpus else {CPU}
    is_given = not kinds.isdisjoint(kind.strip().upper() for kind in prices)
    return price_of(hardware, prices) if is_given else None


def is_unpriced(hardware: Hardware, prices: Mapping[str, float]) -> bool:
    """Whether other GPUs have prices, beside which the usual one would be wrong for this."""
    kinds = {kind.strip().upper() for kind in prices} - {CPU}
    own = (hardware.kind or ANY_GPU).upper()
    return bool(hardware.gpus and kinds and kinds.isdisjoint((own, ANY_GPU)))
