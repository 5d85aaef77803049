"""Whole tensors at function level, and the locations that tie them to the user's model."""

from __future__ import annotations

import math
from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import flow, linalg, tensor, util

from dotfuse.dialects.dims import is_open
from dotfuse.dialects.ir.shape import Shape
from dotfuse.lowering.number import splat
from dotfuse.lowering.sizes import dynamic_sizes, having, lens_of
from dotfuse.lowering.types import storage_type, tensor_of


def location_of(origin: Sequence[str]) -> ir.Location:
    """Names the ONNX nodes or lines of text that an instruction came from."""
    names = [ir.Location.name(name) for name in origin]
    return ir.Location.fused(names) if names else ir.Location.unknown()


def nested_ops(outer: ir.Module | ir.Operation) -> list[ir.Operation]:
    """Every op inside one, and then itself. They may be edited while the list is walked."""
    found = []

    def visit(op: ir.Operation) -> ir.WalkResult:
        found.append(op)
        return ir.WalkResult.ADVANCE

    outer.operation.walk(visit)
    return found


def parallel_loops(generic: ir.Operation) -> list[bool]:
    """For each loop of a `linalg.generic`, whether its steps are independent."""
    return ["parallel" in str(kind) for kind in generic.attributes["iterator_types"]]


def reduces(op: ir.Operation) -> bool:
    return op.name == "linalg.generic" and not all(parallel_loops(op))


def empty(lens: Sequence[int], element: ir.Type) -> ir.Value:
    sizes = iter(dynamic_sizes(lens))
    return having(lens, tensor.empty([next(sizes) if is_open(n) else n for n in lens], element))


def tied(value: ir.Value, lens: Sequence[int]) -> ir.Value:
    """Tells IREE the open lengths of a tensor whose making it cannot see."""
    if not is_open(*lens):
        return value
    return having(lens, flow.tensor_tie_shape(having(lens, value), dynamic_sizes(lens)))


def empty_like(shape: Shape) -> ir.Value:
    return empty(shape.lens, storage_type(shape.dtype))


def parts_of(shape: Shape) -> Sequence[Shape]:
    """The shapes of the tensors that hold a value: several if it is a tuple."""
    return shape.parts if shape.is_tuple else [shape]


def filled(lens: Sequence[int], scalar: ir.Value) -> ir.Value:
    output = empty(lens, scalar.type)
    return having(lens, linalg.fill(scalar, outs=[output]))


def reshape(value: ir.Value, lens: Sequence[int]) -> ir.Value:
    """Merges axes, then splits them, each only as far as it must, so that IREE can fuse across.

    It does not fuse across a reshape of open lengths, which it could not relate to each other.
    """
    before, after, element = lens_of(value), tuple(lens), value.type.element_type
    if 0 in after:
        return empty(after, element)
    if before == after:
        return value
    if is_open(*before, *after):
        sizes = map(dynamic_sizes, (before, after))
        return having(after, flow.tensor_reshape(tensor_of(after, element), value, *sizes))
    merged, split, between = _common_groups(before, after)
    if part := _reshape_before_slicing(value, after, merged, split):
        return part
    if len(between) < len(before):
        value = tensor.CollapseShapeOp(tensor_of(between, element), value, merged).result
    if len(between) < len(after):
        value = tensor.ExpandShapeOp(tensor_of(after, element), value, split, [], after).result
    return value


def block(value: ir.Value, starts: Sequence[int], lens: Sequence[int]) -> ir.Value:
    """A block of a tensor. Unless the block is all of it, the tensor's lengths must be fixed."""
    if tuple(lens) == lens_of(value):
        return value
    kind = tensor_of(lens, value.type.element_type)
    return tensor.extract_slice(kind, value, [], [], [], starts, lens, [1] * len(lens))


def zero_padded(
    value: ir.Value, lens: Sequence[int], before: Sequence[int] | None = None
) -> ir.Value:
    """The tensor among zeros, by default in the first corner."""
    if tuple(lens) == lens_of(value):
        return value
    low, element = list(before or [0] * len(lens)), value.type.element_type
    high = [new - old - first for new, old, first in zip(lens, lens_of(value), low, strict=True)]
    zero = splat(0, element)
    pad = tensor.PadOp(tensor_of(lens, element), value, [], [], low, high)
    with ir.InsertionPoint(pad.region.blocks.append(*[ir.IndexType.get()] * len(lens))):
        tensor.yield_(zero)
    return pad.result


def apart(value: ir.Value) -> ir.Value:
    """Hides where a value came from, until IREE has formed its dispatches."""
    hidden = util.optimization_barrier([value.type], [value])
    return tied(hidden, lens_of(value)) if isinstance(value.type, ir.RankedTensorType) else hidden


def _reshape_before_slicing(
    value: ir.Value, lens: Sequence[int], merged: list[list[int]], split: list[list[int]]
) -> ir.Value | None:
    """The same elements as a block of a reshaped tensor, which a dispatch can read in place."""
    if not (merged and isinstance(value.owner, tensor.ExtractSliceOp)):
        return None
    source, offsets = value.owner.source, list(value.owner.static_offsets)
    whole, new_whole, starts = lens_of(source), [], []
    for (first, *rest), (_, *new_rest) in zip(merged, split, strict=True):
        if any(whole[axis] != lens_of(value)[axis] for axis in rest):
            return None
        inner, new_inner = math.prod(whole[a] for a in rest), math.prod(lens[a] for a in new_rest)
        if whole[first] * inner % new_inner or offsets[first] * inner % new_inner:
            return None
        new_whole += [whole[first] * inner // new_inner, *(lens[axis] for axis in new_rest)]
        starts += [offsets[first] * inner // new_inner, *[0] * len(new_rest)]
    return block(reshape(source, new_whole), starts, lens)


def _common_groups(
    before: Sequence[int], after: Sequence[int]
) -> tuple[list[list[int]], list[list[int]], list[int]]:
    """The shortest runs of axes with equal products on both sides, and those products."""
    merged: list[list[int]] = []
    split: list[list[int]] = []
    products: list[int] = []
    i = j = 0
    while i < len(before) and j < len(after):
        merged.append([i])
        split.append([j])
        left, right, i, j = before[i], after[j], i + 1, j + 1
        while left != right:
            if left < right:
                merged[-1].append(i)
                left, i = left * before[i], i + 1
            else:
                split[-1].append(j)
                right, j = right * after[j], j + 1
        products.append(left)
    if products:
        merged[-1] += range(i, len(before))
        split[-1] += range(j, len(after))
    return merged, split, products
