"""Keeping a driver from cancelling a conversion that rounds against the one that leads back.

Drivers take f32 to f16 to f32 for no change at all. So the rounded bits pass through an integer
minimum, which changes only a word of all ones: one NaN becomes another. It is no identity, so it
must be computed, and from the rounded bits. A value that is only stored gets none.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from iree.compiler import ir

from dotfuse.lowering.kernels.vectors import lanes_in, with_lanes
from dotfuse.lowering.number import Number
from dotfuse.pipelines.backends.vulkan.syntax import emit, storage_class

_FROM_INTEGERS = ("spirv.ConvertSToF", "spirv.ConvertUToF")
_TO_INTEGERS = ("spirv.ConvertFToS", "spirv.ConvertFToU")
_TRANSPARENT = {
    *("spirv.CompositeConstruct", "spirv.CompositeExtract", "spirv.CompositeInsert"),
    *("spirv.VectorShuffle", "spirv.Select", "spirv.FNegate", "spirv.GL.FAbs"),
}


def keep_roundings(ops: list[ir.Operation]) -> None:
    for op in [op for op in ops if _rounds(op) and any(map(_undoes, _readers(op.result)))]:
        uses = [(use.owner, use.operand_number) for use in op.result.uses]
        with ir.InsertionPoint.after(op):
            pinned = _pinned(op.result)
        for user, number in uses:
            user.operands[number] = pinned


def _growth(op: ir.Operation, *names: str) -> int | None:
    """The bits that an element of a scalar or a vector gains, if the op is one of these."""
    if op.name not in names:
        return None
    source, result = (Number(value).element for value in (op.operands[0], op.result))
    plain = isinstance(source, ir.FloatType | ir.IntegerType)
    return int(result.width - source.width) if plain else None


def _rounds(op: ir.Operation) -> bool:
    growth = _growth(op, "spirv.FConvert", *_FROM_INTEGERS)
    return growth is not None and growth <= 0


def _undoes(op: ir.Operation) -> bool:
    """Whether it would show if a driver handed this reader the value from before the rounding."""
    if op.name == "spirv.Store":
        is_matrix = "coopmatrix" in str(op.operands[1].type)  # Its products need the rounded bits.
        return storage_class(op.operands[0]) == "Function" and not is_matrix
    if (growth := _growth(op, "spirv.FConvert") or 0) > 0:
        return any(_growth(then, "spirv.FConvert") != -growth for then in _readers(op.result))
    return op.name in _TO_INTEGERS


def _readers(value: ir.Value) -> Iterator[ir.Operation]:
    """The ops that use a value, or a copy of it."""
    pending, seen = [value], {value}
    while pending:
        for op in (use.owner.operation for use in pending.pop().uses):
            if op.name not in _TRANSPARENT:
                yield op
            elif op.result not in seen:
                seen.add(op.result)
                pending.append(op.result)


def _pinned(value: ir.Value) -> ir.Value:
    lanes, element = lanes_in(value), Number(value).element
    if element.width == 16 and lanes % 2:  # Halves go in pairs, which needs no 16-bit integers.
        first = emit("CompositeExtract", element, value, indices=_i32s([0])) if lanes > 1 else value
        pairs = _pinned(emit("CompositeConstruct", with_lanes(element, lanes + 1), value, first))
        if lanes == 1:
            return emit("CompositeExtract", element, pairs, indices=_i32s([0]))
        return emit("VectorShuffle", value.type, pairs, pairs, components=_i32s(range(lanes)))
    word = ir.IntegerType.get_signless(max(element.width, 32))
    words, bound = (
        with_lanes(word, lanes * element.width // word.width),
        ir.IntegerAttr.get(word, -2),
    )
    if words != word:
        bound = ir.DenseElementsAttr.get_splat(words, bound)
    least = emit(
        "GL.UMin", words, emit("Bitcast", words, value), emit("Constant", words, value=bound)
    )
    return emit("Bitcast", value.type, least)


def _i32s(numbers: Iterable[int]) -> ir.Attribute:
    return ir.ArrayAttr.get(
        [ir.IntegerAttr.get(ir.IntegerType.get_signless(32), n) for n in numbers]
    )
