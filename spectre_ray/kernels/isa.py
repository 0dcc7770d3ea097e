"""The tile shapes that fill each instruction set's vector registers."""

import os
from dataclasses import dataclass

import llvmlite.binding as llvm


@dataclass(frozen=True)
class Isa:
    name: str
    lanes: int  # fp32 values in one register
    tile_rows: int  # each row takes two accumulators, which with the weights must not spill
    converts_fp16: bool = True

    @property
    def panel(self) -> int:
        """Columns in one panel of packed weights: two registers' worth."""
        return 2 * self.lanes


ISAS = {
    isa.name: isa
    for isa in (
        Isa("avx512", lanes=16, tile_rows=12),
        Isa("avx2", lanes=8, tile_rows=6),
        Isa("neon", lanes=4, tile_rows=11),
        Isa("generic", lanes=4, tile_rows=5, converts_fp16=False),
    )
}


def _host_isa() -> Isa:
    if name := os.environ.get("SPECTRE_CPU_ISA"):
        if name not in ISAS:
            raise ValueError(f"SPECTRE_CPU_ISA is {name!r}; use one of {', '.join(ISAS)}")
        return ISAS[name]
    if llvm.get_process_triple().startswith(("aarch64", "arm64")):
        return ISAS["neon"]
    features = llvm.get_host_cpu_features()
    if features.get("avx512f"):
        return ISAS["avx512"]
    if all(features.get(feature) for feature in ("avx2", "fma", "f16c")):
        return ISAS["avx2"]
    return ISAS["generic"]


HOST = _host_isa()
