"""The tile shapes that fill each instruction set's vector registers."""

import ctypes
import os
import sys
from dataclasses import dataclass, replace
from enum import StrEnum

import llvmlite.binding as llvm


class Dot(StrEnum):
    """How bytes are multiplied, the fastest first. All give the same sums."""

    QUADS = "vnni"
    PAIRS = "avx"
    PORTABLE = "portable"


@dataclass(frozen=True)
class Isa:
    name: str
    lanes: int  # fp32 values in one register
    tile_rows: int  # each row takes two accumulators, which with the weights must not spill
    converts_fp16: bool = True
    dot: Dot = Dot.PORTABLE
    has_amx: bool = False  # a matrix unit, for bf16 weights

    @property
    def panel(self) -> int:
        """Columns in one panel of packed weights: two registers' worth."""
        return 2 * self.lanes


ISAS = {
    isa.name: isa
    for isa in (
        Isa("amx", lanes=16, tile_rows=12, has_amx=True),
        Isa("avx512", lanes=16, tile_rows=12),
        Isa("avx2", lanes=8, tile_rows=6),
        Isa("neon", lanes=4, tile_rows=11),
        Isa("generic", lanes=4, tile_rows=5, converts_fp16=False),
    )
}


_ARCH_PRCTL, _REQUEST_FEATURE, _TILE_DATA = 158, 0x1023, 18  # Linux's numbers, on x86-64


def _enable_amx() -> bool:
    """Linux kills a process that uses the unit without having asked."""
    if not (sys.platform == "linux" and llvm.get_host_cpu_features().get("amx-bf16")):
        return False
    return bool(ctypes.CDLL(None).syscall(_ARCH_PRCTL, _REQUEST_FEATURE, _TILE_DATA) == 0)


def _host_isa() -> Isa:
    if name := os.environ.get("SPECTRE_CPU_ISA"):
        if name not in ISAS:
            raise ValueError(f"SPECTRE_CPU_ISA is {name!r}; use one of {', '.join(ISAS)}")
        if ISAS[name].has_amx and not _enable_amx():
            raise ValueError("SPECTRE_CPU_ISA is 'amx', which this machine does not offer")
        return ISAS[name]
    if llvm.get_process_triple().startswith(("aarch64", "arm64")):
        return ISAS["neon"]
    features = llvm.get_host_cpu_features()
    if features.get("avx512f"):
        return ISAS["amx" if _enable_amx() else "avx512"]
    if all(features.get(feature) for feature in ("avx2", "fma", "f16c")):
        return ISAS["avx2"]
    return ISAS["generic"]


def _with_dot(isa: Isa) -> Isa:
    is_x86 = isa.name in ("amx", "avx512", "avx2")
    has = llvm.get_host_cpu_features().get if is_x86 else lambda feature: False
    quads, pairs = has("avx512vnni"), has("avx512bw")
    if isa.name == "avx2":
        quads, pairs = quads or has("avxvnni"), has("avx2")
    usable = [dot for dot, is_there in zip(Dot, (quads, pairs, True), strict=True) if is_there]
    if (name := os.environ.get("SPECTRE_CPU_DOT") or usable[0]) not in usable:
        raise ValueError(f"SPECTRE_CPU_DOT is {name!r}; this processor has {', '.join(usable)}")
    return replace(isa, dot=Dot(name))


HOST = _with_dot(_host_isa())
