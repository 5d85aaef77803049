"""Operators that make constants, or only rearrange their input."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dotfuse.dialects.dims import (
    ceil_div,
    equal,
    indicator,
    is_open,
    maximum,
    minimum,
)
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.operator import make_op, require
from dotfuse.dialects.onnx.computed import (
    as_scalar,
    integers,
    limits_of,
    measured,
    measured_zero,
    signed_sizes,
    sizes,
)
from dotfuse.dialects.onnx.constants import check_folded_size
from dotfuse.dialects.onnx.entries import ratio_of, truncated
from dotfuse.dialects.onnx.node import Ints, Node, Tensor, Value, index_type, one_of
from dotfuse.dialects.onnx.registry import converter
from dotfuse.dialects.onnx.tensors import element_type


@converter("Constant")
def constant(node: Node, **attributes: Any) -> Tensor:
    require(len(attributes) == 1, "it needs exactly one attribute")
    ((name, value),) = attributes.items()
    if name in ("value", "sparse_value"):
        return node.literal(value)
    one_of("attribute", name, "value_float", "value_floats", "value_int", "value_ints")
    return node.constant(value, DType.F32 if "float" in name else DType.I64)


@converter("ConstantOfShape")
def constant_of_shape(node: Node, shape: Tensor, *, value: Array | None = None) -> Tensor:
    scalar = np.zeros((), np.float32) if value is None else value.reshape(())
    return node.broadcast(node.literal(scalar), sizes(node, shape, "shape"))


@converter("Range")
def arange(
    node: Node, start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1
) -> Tensor:
    if not all(x in node.constants for x in (start, limit, delta)):
        follows = all(_is_length(node, x) for x in (start, limit, delta))
        return (_open_range if follows else _computed_range)(node, start, limit, delta)
    first, last, step = (node.known(x, "length").item() for x in (start, limit, delta))
    require(step, "delta cannot be 0")
    dtype = start.shape.dtype
    count = math.ceil((last - first) / step) if dtype.is_float else -((first - last) // step)
    check_folded_size(count * 8)
    return node.constant(first + np.arange(max(count, 0)) * step, dtype)


def _is_length(node: Node, x: Tensor) -> bool:
    """Whether a scalar is known to be a whole number at every size."""
    if not x.shape.dtype.is_float:
        return not isinstance(integers(node, x, "length")[0], Instruction)
    if not node.constants.is_free_of_data(x):
        node.constants.ask_for_inputs(x, "length")
        return False
    ratio = ratio_of(node.constants.entries(x, "length").item())
    return ratio is not None and ratio.denominator == 1


def _open_range(node: Node, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    first, last, step = (sizes(node, x, "length")[0] for x in (start, limit, delta))
    require(abs(step) > 0, "delta cannot be 0")
    distance = last - first if step >= 0 else first - last
    count = maximum(ceil_div(distance, abs(step)), 0)
    if step == 1:
        return node.count(first, count, start.shape.dtype)
    return node.convert(node.add(node.mul(node.iota(count), step), first), start.shape.dtype)


def _computed_range(node: Node, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    """A delta of 0 gives a negative count, which fails the call."""
    dtype = start.shape.dtype
    wide = DType.F64 if dtype.is_float else DType.I64
    first, last, step = (node.convert(node.reshape(x, ()), wide) for x in (start, limit, delta))
    count = last if node.is_always(start, 0) else node.sub(last, first)
    if dtype.is_float:
        count = node.convert(node("ceil", node.div(count, step)), DType.I64)
    elif not node.is_always(delta, 1):
        count = node.div(node.sub(node.add(count, step), node("sign", step)), step)
    count = count if limits_of(node, count).is_at_least(0) else node("relu", count)
    require(not node.is_always(delta, 0), "delta cannot be 0")
    if delta not in node.constants:
        count = node.where(node.equal(step, 0), -1, count)
    (length,) = measured(node, [count])
    if start in node.constants and node.is_always(delta, 1) and not dtype.is_float:
        return node.count(node.integer(start, "start"), length, dtype)
    return node.convert(node.add(node.mul(node.iota(length, 0, wide), step), first), dtype)


@converter("EyeLike")
def eye_like(node: Node, x: Tensor, *, dtype: int = 0, k: int = 0) -> Tensor:
    rows, columns = x.shape.lens
    diagonal = node.equal(node.add(node.iota(rows, 1), k), node.iota(columns))
    return node.convert(diagonal, element_type(dtype) if dtype else x.shape.dtype)


@converter("Shape")
def shape_of(node: Node, x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return node.constant(x.shape.lens[start:end])


@converter("Size")
def size(node: Node, x: Tensor) -> Tensor:
    return node.constant(x.shape.elements)


@converter("Identity", sequences=True)
def identity(node: Node, x: Value) -> Value:
    return x


def _viewed(node: Node, x: Tensor, op: str, **attributes: Any) -> Tensor:
    """A plain reshape to the lengths that a view would give."""
    return node.reshape(x, make_op(op, **attributes).infer(x.shape.standard()).lens)


@converter("Reshape", since=5)
def reshape(node: Node, x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    given = integers(node, shape, "shape")
    if any(isinstance(n, Instruction) for n in given):
        lens = measured(node, _resolved(node, x, given, bool(allowzero)))
        allowzero = 1
    else:
        lens = measured(node, given)
    if -1 in lens:
        for length in filter(is_open, lens):  # One at a time, these narrow the ranges.
            require(length > 0, "-1 cannot be inferred beside a length of 0")
    is_measured = node.constants.measures.among
    if is_measured(*lens) and not allowzero:
        lens, allowzero = _with_copies(node, x, lens), 1
    result = _viewed(node, x, "reshape", dims=lens, allow_zero=bool(allowzero))
    if -1 in lens and x.shape.elements == 0 and is_measured(*x.shape.lens):
        pairs = zip(lens, result.shape.lens, strict=True)
        empty = [measured_zero(node, 0) if given == -1 else n for given, n in pairs]
        return node.full(empty, 0, x.shape.dtype)
    return result


def _with_copies(node: Node, x: Tensor, given: Ints) -> list[int]:
    """A 0 copies the input's length. So a measured length may be 0 only where that is too."""
    lens = list(given)
    for axis, n in enumerate(given):
        if n == 0:
            lens[axis] = x.shape.lens[x.shape.axis(axis)]
        elif is_open(n) and (n,) != x.shape.lens[axis : axis + 1]:
            may_be_empty = node.constants.measures.among(n) and axis < x.shape.rank
            least = minimum(x.shape.lens[axis], 1) if may_be_empty else 1
            require(n >= least, f"{x.shape} cannot take the lengths {list(given)}")
    return lens


def _resolved(
    node: Node, x: Tensor, given: Sequence[int | Tensor], allow_zero: bool
) -> list[int | Tensor]:
    """A computed shape, with the lengths that each 0 and a computed -1 stand for."""
    lens = list(given)
    for axis, old in enumerate(() if allow_zero else x.shape.lens[: len(lens)]):
        n = lens[axis]
        if isinstance(n, Instruction) and not limits_of(node, n).is_at_least(1):
            lens[axis] = node.where(node.equal(n, 0), old, n)
        elif not isinstance(n, Instruction) and n != old:
            lens[axis] = n + old * indicator(equal(n, 0))
    if -1 in lens:
        return lens
    product = node("neg", node.mul(*(as_scalar(node, n) for n in lens)))
    inferred = node.where(node.less(0, product), node.div(x.shape.elements, product), -1)
    return [
        node.where(node.equal(n, -1), inferred, n)
        if isinstance(n, Instruction) and not limits_of(node, n).is_at_least(0)
        else n
        for n in lens
    ]


@converter("Flatten")
def flatten(node: Node, x: Tensor, *, axis: int = 1) -> Tensor:
    return _viewed(node, x, "flatten", axis=axis)


@converter("Squeeze")
def squeeze(node: Node, x: Tensor, given: Tensor | None = None, *, axes: Ints = ()) -> Tensor:
    lens = x.shape.lens
    chosen = x.shape.axes(node.ints(given or axes, "axes"))
    if not (given or axes):  # The rank depends on the sizes, unless the ranges say which are 1.
        chosen = tuple(axis for axis, length in enumerate(lens) if equal(length, 1))
    for axis in chosen:
        require(equal(lens[axis], 1), f"only axes of length 1 can be dropped from {x.shape}")
    return node.squeeze(x, *chosen)


@converter("Unsqueeze")
def unsqueeze(node: Node, x: Tensor, given: Tensor | None = None, *, axes: Ints = ()) -> Tensor:
    return node.unsqueeze(x, *node.ints(given or axes, "axes"))


@converter("Transpose")
def transpose(node: Node, x: Tensor, *, perm: Ints = ()) -> Tensor:
    return node.transpose(x, x.shape.axes(perm) or range(x.shape.rank)[::-1])


@converter("Expand")
def expand(node: Node, x: Tensor, shape: Tensor) -> Tensor:
    return node.broadcast(x, node.joint_lens(x.shape.lens, sizes(node, shape, "shape")))


@converter("Tile", since=6)
def tile(node: Node, x: Tensor, repeats: Tensor) -> Tensor:
    counts = sizes(node, repeats, "repeats")
    require(len(counts) == x.shape.rank, f"it needs a count for each axis of {x.shape}")
    for axis, count in enumerate(counts):
        if count != 1:
            lens = x.shape.lens
            copies = node.broadcast(node.unsqueeze(x, axis), [*lens[:axis], count, *lens[axis:]])
            x = node.regroup(copies, axis, 2)
    return x


@converter("Concat", since=4)
def concat(node: Node, first: Tensor, *rest: Tensor, axis: int) -> Tensor:
    # Exporters write an absent cache as an empty tensor of any shape.
    parts = [first, *rest]
    joined = node.concat([x for x in parts if x.shape.elements != 0] or parts, axis)
    for x in (x for x in parts if x.shape.elements == 0 and x.shape.rank == joined.shape.rank):
        if x.shape.lens[axis] != 0 and joined.shape.elements != 0:  # Among empty ones, it counts.
            require(joined.shape.elements > 0, "its inputs differ in shape")
    return joined


@converter("Split", since=2)
def split(
    node: Node,
    x: Tensor,
    given: Tensor | None = None,
    *,
    axis: int = 0,
    split: Ints = (),
    num_outputs: int = 0,
) -> tuple[Tensor, ...]:
    length, count = x.shape.lens[x.shape.axis(axis)], num_outputs or len(node.wanted)
    most = ceil_div(length, count)
    even = [maximum(0, minimum(most, length - piece * most)) for piece in range(len(node.wanted))]
    if is_open(length) and not (num_outputs or given or split):
        even = [length // count] * count  # Before opset 18, the pieces are equal.
    pieces = sizes(node, given or split, "sizes") or even
    for condition in (equal(sum(pieces), length), *(piece >= 0 for piece in pieces)):
        require(condition, f"{pieces} do not add up to {length}")
    return tuple(node.split(x, axis, pieces))


@converter("Pad", since=2)
def pad_by_attributes(
    node: Node, x: Tensor, *, pads: Ints, mode: str = "constant", value: float = 0.0
) -> Tensor:
    return pad(node, x, pads, node.constant(value, x.shape.dtype), mode=mode)


@converter("Pad", since=11)
def pad(
    node: Node,
    x: Tensor,
    pads: Tensor | Ints,
    value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    one_of("mode", mode, "constant", "reflect", "edge", "wrap")
    chosen = x.shape.axes(node.ints(axes, "axes")) if axes else range(x.shape.rank)
    widths = signed_sizes(node, pads, "pads")
    require(len(widths) == 2 * len(chosen), f"it needs {2 * len(chosen)} pads")
    sides = list(zip(chosen, widths, widths[len(chosen) :], strict=False))
    if mode == "constant":
        return _pad_with(node, x, sides, value if value and value.shape.elements != 0 else None)
    for axis, before, after in sides:
        x = node.pad(x, axis, minimum(before, 0), minimum(after, 0))
        if (width := (maximum(before, 0), maximum(after, 0))) != (0, 0):
            x = node.take(x, axis, _pad_sources(node, x.shape.lens[axis], *width, mode))
    return x


def _pad_sources(node: Node, length: int, before: int, after: int, mode: str) -> Tensor | Array:
    """The position that each element of a padded axis repeats."""
    require(length >= minimum(before + after, 1), "an empty axis has nothing to repeat")
    total = before + length + after
    places = node.count(-before, total, index_type(total + length))
    if mode == "edge":
        places = node.clip(places, 0, length - 1)
    elif mode == "wrap":
        places = node.elementwise("mod", places, length)
    else:
        period = maximum(2 * length - 2, 1)
        phases = node.elementwise("mod", places, period)
        places = node.elementwise("min", phases, node.sub(period, phases))
    return node.known(places, "pads") if places in node.constants else places


def _pad_with(
    node: Node, x: Tensor, sides: Sequence[tuple[int, int, int]], value: Tensor | None
) -> Tensor:
    rank, pads, old = x.shape.rank, [0] * (2 * x.shape.rank), x.shape.lens
    for axis, before, after in sides:
        pads[axis], pads[rank + axis] = maximum(before, 0), maximum(after, 0)
    grows = any(width != 0 for width in pads)
    if grows and (value is None or value in node.constants):
        x = node("pad", x, pads=pads, value=node.known(value, "value").item() if value else 0)
    elif grows and value:
        inside = node("pad", node.full(x.shape.lens, True, DType.BOOL), pads=pads)
        x = node.where(inside, node("pad", x, pads=pads), node.reshape(value, ()))
    for axis, before, after in sides:
        require((length := old[axis] + before + after) >= 0, "it crops too much")
        x = node.part(x, axis, maximum(-before, 0), length)
    return x


@converter("CenterCropPad")
def center_crop_pad(node: Node, x: Tensor, shape: Tensor, *, axes: Ints = ()) -> Tensor:
    chosen = x.shape.axes(axes or range(x.shape.rank))
    for axis, length in zip(chosen, sizes(node, shape, "shape"), strict=True):
        require(length >= 0, "a length cannot be negative")
        growth = length - x.shape.lens[axis]
        before = truncated(growth, 2)
        x = node.pad(x, axis, before, growth - before)
    return x


@converter("DepthToSpace")
def depth_to_space(node: Node, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    one_of("mode", mode, "DCR", "CRD")
    batch, channels, height, width = x.shape.lens
    depth, block = channels // blocksize**2, [blocksize] * 2
    if mode == "DCR":
        x = node.transpose(node.regroup(x, 1, 1, [*block, depth]), [0, 3, 4, 1, 5, 2])
    else:
        x = node.transpose(node.regroup(x, 1, 1, [depth, *block]), [0, 1, 4, 2, 5, 3])
    return node.reshape(x, [batch, depth, height * blocksize, width * blocksize])


@converter("SpaceToDepth")
def space_to_depth(node: Node, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    one_of("mode", mode, "DCR", "CRD")
    height, width = (length // blocksize for length in x.shape.lens[2:])
    blocks = node.regroup(x, 2, 2, [height, blocksize, width, blocksize])
    order = [0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4]
    return node.regroup(node.transpose(blocks, order), 1, 3)


@converter("Trilu")
def trilu(node: Node, x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    rows, columns = x.shape.lens[-2:]
    dtype = DType.I64 if k else index_type(rows + columns)
    offsets = node.sub(node.iota(columns, 0, dtype), node.iota(rows, 1, dtype))
    diagonal = node.reshape(k, ()) if k else 0
    return node.where(node.less(offsets, diagonal) if upper else node.less(diagonal, offsets), 0, x)
