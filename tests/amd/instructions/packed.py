"""Instructions on pairs of values, on mixed precisions, and short dot products."""

from dataclasses import replace

import ml_dtypes
import numpy as np

from tests.amd.instructions.floats import fma
from tests.amd.registers import reader, writer
from tests.amd.table import Arithmetic, build, builder, together


def _half(operand, is_high, is_wide):
    """Half of a register, or one of a pair. The upper word of a 32-bit constant is zero."""
    if not is_wide:
        return replace(operand, part="lh"[is_high])
    if operand.file == "number":
        return replace(operand, number=0) if is_high else operand
    return replace(operand, first=operand.first + is_high, count=1)


@builder("v_pk_mov_b32")
def _move_pair(instruction):
    result, *sources = instruction.operands
    instruction.modifiers.pop("op_sel_hi", None)
    choices = instruction.modifiers.pop("op_sel", [0, 0])
    moves = ([_half(result, i, True), _half(sources[i], choices[i], True)] for i in range(2))
    return together(*(build(replace(instruction, name="v_mov_b32", operands=x)) for x in moves))


@builder(r"v_pk_(\w+(16|32))")
def _on_each_half(instruction, name, width):
    """The instruction of the same name, twice."""
    (result, *sources), modifiers, steps = instruction.operands, instruction.modifiers, []
    clamp = modifiers.pop("clamp", False)
    for is_high, (choice, sign) in enumerate((("op_sel", "neg_lo"), ("op_sel_hi", "neg_hi"))):
        choices, signs = modifiers.pop(choice, [is_high] * 3), modifiers.pop(sign, [0] * 3)
        operands = [_half(result, is_high, width == "32")] + [
            replace(_half(source, choices[i], width == "32"), negated=bool(signs[i]))
            for i, source in enumerate(sources)
        ]
        half = replace(instruction, name=f"v_{name}", operands=operands, modifiers={"clamp": clamp})
        steps.append(build(half))
    return together(*steps)


@builder("v_fma_mix(_f32|lo_f16|hi_f16)")
def _mixed(instruction, form):
    """`op_sel_hi` marks the sources that are f16, and `op_sel` chooses their halves."""
    result, *sources = instruction.operands
    halves, narrow = (instruction.modifiers.pop(name, [0] * 3) for name in ("op_sel", "op_sel_hi"))
    sources = [replace(x, part="lh"[halves[i]]) if narrow[i] else x for i, x in enumerate(sources)]
    kinds = ["f16" if flag else "f32" for flag in narrow]
    result = result if form == "_f32" else replace(result, part=form[0])
    plain = replace(instruction, operands=[result, *sources])
    return Arithmetic.of([form[-3:]], kinds, lambda *x: fma(*x).astype(np.float32), plain)


@builder(r"v_dot[24](c|acc)?_(f32|i32|u32)_(f16|bf16|i16|u16|i8|u8|iu8)")
def _dot(instruction, accumulates, total, element):
    result, a, b, c = instruction.operands + instruction.operands[:1] * bool(accumulates)
    if element == "iu8":
        dtypes = [np.int8 if x else np.uint8 for x in instruction.modifiers.pop("neg_lo", [0, 0])]
    else:
        bf16 = element == "bf16"
        dtypes = [ml_dtypes.bfloat16 if bf16 else f"{element[0]}{int(element[1:]) // 8}"] * 2
    exact = np.float64 if total == "f32" else np.int64
    if element == "f16":  # A constant is a half, in the lower part.
        a, b = (
            replace(x, number=int(np.float16(x.number).view("u2")))
            if type(x.number) is float
            else x
            for x in (a, b)
        )

    def compute(a, b, c):
        a, b = (x[..., None].view(t).astype(exact) for x, t in zip((a, b), dtypes, strict=False))
        return (a * b).sum(axis=-1) + c

    reads = [reader(a, "b32"), reader(b, "b32"), reader(c, total)]
    return Arithmetic(reads, compute, [writer(result, total)])
