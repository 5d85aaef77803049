"""The table of instructions. Most are one row, which names the types and gives the arithmetic:

    define("v_fmac_T", "T <- T T old", fma, T="f16 f32 f64")

Operands are taken in the order of the assembly, with all of their modifiers. These are implicit:
`old` is the first result's former value, `scc` is the scalar condition, `vcc` and `exec` are masks,
and `exec32` and `exec64` are EXEC as a number. `gfx12:NAME` or `gfx942:NAME` holds for those chips.
Any other instruction is a `@builder`, which turns an `Instruction` into a function of the waves.
"""

import re
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tests.amd import Fault
from tests.amd.decoding import EXEC, SCC, VCC, Operand
from tests.amd.dpp import Dpp
from tests.amd.registers import dtype_of, reader, writer

_ROWS, _PATTERNS = {}, []


def define(names, signature, compute, T=""):
    outputs, inputs = signature.split("<-")
    for kind in T.split() or ["T"]:
        kinds = (part.replace("T", kind).split() for part in (outputs, inputs))
        row = partial(Arithmetic.of, *kinds, compute)
        _ROWS.update(dict.fromkeys(names.replace("T", kind).split(), row))


def builder(pattern):
    """For the names that match and have no row. The function also gets the pattern's groups."""

    def register(build):
        _PATTERNS.append((re.compile(pattern), build))
        return build

    return register


def build(instruction):
    """The function that executes an instruction."""
    # Later chips added `_nc` for no carry, and `_num` for a minimum that passes over NaN.
    name = re.sub("_nc(?=_)|_num(?=_)", "", instruction.name)
    for key in (f"{instruction.chip}:{name}", f"gfx{instruction.generation}:{name}", name):
        if key in _ROWS:
            return _ROWS[key](instruction)
    for pattern, make in _PATTERNS:
        if found := pattern.fullmatch(name):
            return make(instruction, *found.groups())
    raise Fault(f"the emulator does not know {instruction.name}")


@dataclass
class Arithmetic:
    reads: list
    compute: object
    writes: list
    dpp: Dpp | None = None

    @classmethod
    def of(cls, outputs, inputs, compute, instruction):
        results, sources = _operands(instruction, outputs, inputs)
        dpp = Dpp(instruction) if instruction.encoding == "dpp" else None
        if instruction.modifiers.pop("clamp", False):
            compute = partial(_clamped, compute, dtype_of(outputs[0]))
        reads = [reader(*x, dpp if i == 0 else None) for i, x in enumerate(sources)]
        return cls(reads, compute, [writer(*result) for result in results], dpp)

    def evaluate(self, waves):
        results = self.compute(*[read(waves) for read in self.reads])
        return results if len(self.writes) > 1 else (results,)

    def commit(self, waves, results):
        where = self.dpp.written(waves) if self.dpp else waves.where
        for write, values in zip(self.writes, results, strict=True):
            write(waves, values, where)

    def __call__(self, waves):
        self.commit(waves, self.evaluate(waves))


def together(*steps):
    """One step out of several, all of which read before any writes."""

    def run(waves):
        results = [[values.copy() for values in step.evaluate(waves)] for step in steps]
        for step, values in zip(steps, results, strict=True):
            step.commit(waves, values)

    return run


def _clamped(compute, dtype, *values):
    if dtype.kind == "f":
        return np.fmin(np.fmax(compute(*values), 0), 1)
    if dtype.itemsize == 8:
        raise Fault("the emulator does not clamp 64 bits")
    exact = compute(*(x.astype(np.int64) for x in values))
    return exact.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)


def _operands(instruction, outputs, inputs):
    """Each result and each source, as an operand with its type."""
    words = instruction.lanes // 32
    implicit = {
        "scc": (Operand("s", SCC), "u32"),
        "vcc": (Operand("s", VCC, words), "mask"),
        "exec": (Operand("s", EXEC, words), "mask"),
        "exec32": (Operand("s", EXEC), "u32"),
        "exec64": (Operand("s", EXEC, 2), "u64"),
    }
    kinds = [kind for kind in outputs + inputs if kind not in (*implicit, "old")]
    if len(kinds) != len(instruction.operands):
        raise Fault(f"the emulator expects {len(kinds)} operands")
    named = list(zip(instruction.operands, kinds, strict=True))
    count = sum(kind not in implicit for kind in outputs)
    results = [(_result_part(instruction, *x), x[1]) for x in named[:count]]
    sources = [(_source_part(instruction, i, *x), x[1]) for i, x in enumerate(named[count:])]
    if any(kind.endswith("16") for kind in kinds):
        instruction.modifiers.pop("op_sel", None)
    given = iter(results + sources)
    implicit["old"] = results[0] if results else None
    return ([implicit.get(kind) or next(given) for kind in part] for part in (outputs, inputs))


def _result_part(instruction, operand, kind):
    modifiers = instruction.modifiers
    if operand.file == "v" and (part := modifiers.pop("dst_sel", None)):
        padded = {"UNUSED_PAD": True, "UNUSED_PRESERVE": False}[modifiers.pop("dst_unused")]
        return replace(operand, part=part, padded=padded)
    if operand.file != "v" or operand.part or not kind.endswith("16"):
        return operand
    # On CDNA, a 16-bit instruction that has a short encoding, or is a legacy one, clears the
    # upper half.
    part = "lh"[modifiers.get("op_sel", [0])[-1]]
    clears = bool(instruction.encoding) or ("legacy" in instruction.name and part == "l")
    return replace(operand, part=part, padded=instruction.generation == 9 and clears)


def _source_part(instruction, position, operand, kind):
    modifiers = instruction.modifiers
    if part := modifiers.pop(f"src{position}_sel", None):
        return replace(operand, part=part)
    if "byte_sel" in modifiers:
        return replace(operand, part=f"BYTE_{modifiers.pop('byte_sel')}")
    if kind.endswith("16") and not operand.part and "op_sel" in modifiers:
        return replace(operand, part="lh"[modifiers["op_sel"][position]])
    return operand
