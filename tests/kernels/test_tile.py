"""The tile's machine code for each instruction set, whichever one this machine has."""

import re
from dataclasses import replace

import llvmlite.binding as llvm
import pytest
from llvmlite import ir

from spectre_ray.kernels.cpu import tile
from spectre_ray.kernels.isa import ISAS

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
TARGETS = {  # triple, CPU, and a fused multiply-add on whole registers
    "avx512": (X86, "skylake-avx512", r"vfmadd\d+ps\s.*%zmm\d+$"),
    "avx2": (X86, "znver3", r"vfmadd\d+ps\s.*%ymm\d+$"),
    "neon": (ARM, "neoverse-n1", r"fmla\s+v\d+\.4s"),
}
ELEMENTS = {
    "bf16": ir.IntType(32),
    "fp16": ir.IntType(16),
    "fp32": ir.FloatType(),
    "int8": ir.IntType(8),
}
VECTOR_ON_STACK = re.compile(r"\(%rsp\).*%[xyz]mm|%[xyz]mm.*\(%rsp\)|\b[qds]\d+, \[sp")


def assembly(isa, element, triple, cpu):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu=cpu, opt=3)
    count, floats = ir.IntType(64), ir.FloatType().as_pointer()
    operands = [floats, count, element.as_pointer(), count, floats, count, count, ir.IntType(1)]
    operands += [count, count]  # what to prefetch
    module = ir.Module()
    module.triple, module.data_layout = triple, str(machine.target_data)
    function = ir.Function(module, ir.FunctionType(count, [count, count, *operands]), "tiles")
    builder = ir.IRBuilder(function.append_basic_block())
    rows, panels, *values = function.args
    builder.ret(tile.emit_tiles(builder, isa, element, rows, panels, tile.Operands(*values)))

    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(parsed, passes)
    return machine.emit_assembly(parsed)


def inner_loops(text, fma):
    """The lines of each basic block that multiplies and jumps back to its own label."""
    _, *parts = re.split(r"^(\.LBB\w+):", text, flags=re.MULTILINE)
    bodies = [
        re.match(rf"(.*\s{re.escape(label)})$", block, re.DOTALL | re.MULTILINE)
        for label, block in zip(parts[::2], parts[1::2], strict=True)
    ]
    loops = [body[1].splitlines() for body in bodies if body]
    return [loop for loop in loops if any(re.search(fma, line) for line in loop)]


def spills(loops):
    return [line for loop in loops for line in loop if VECTOR_ON_STACK.search(line)]


@pytest.mark.parametrize("element", ELEMENTS)
@pytest.mark.parametrize("name", TARGETS)
def test_every_tile_is_fused_multiply_adds_that_stay_in_registers(name, element):
    isa, (triple, cpu, fma) = ISAS[name], TARGETS[name]
    loops = inner_loops(assembly(isa, ELEMENTS[element], triple, cpu), fma)

    fmas = {sum(bool(re.search(fma, line)) for line in loop) for loop in loops}
    for rows in range(1, isa.tile_rows + 1):
        assert fmas & {2 * rows * unrolled for unrolled in (1, 2, 4, 8)}
    assert spills(loops) == []


@pytest.mark.parametrize("name", TARGETS)
def test_a_tile_too_tall_for_the_registers_is_seen_to_spill(name):
    isa, (triple, cpu, fma) = ISAS[name], TARGETS[name]
    tall = replace(isa, tile_rows=isa.tile_rows + 5)

    assert spills(inner_loops(assembly(tall, ELEMENTS["bf16"], triple, cpu), fma))
