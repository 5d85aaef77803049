"""Dots and convolutions. Sums are kept in 32 bits or more, and the epilogue reads them so."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence

from iree.compiler import ir

from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.dims import is_open
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ops.linear import Convolution
from dotfuse.dialects.ops.views import MultiBroadcast, Transpose
from dotfuse.dialects.ops.windows import WindowAxis
from dotfuse.lowering.conversions import from_storage
from dotfuse.lowering.number import Number, splat
from dotfuse.lowering.portable import tosa
from dotfuse.lowering.portable.group import Group, Held, Reader
from dotfuse.lowering.portable.loops import START, Loops, Position
from dotfuse.lowering.portable.reductions import as_type, sum_dtype
from dotfuse.lowering.sizes import lens_of
from dotfuse.lowering.tensors import (
    apart,
    block,
    filled,
    reshape,
    zero_padded,
)
from dotfuse.lowering.types import native_type, storage_type


def lower_dot(group: Group, dot: Instruction) -> Reader:
    a, b = dot.inputs
    total = sum_dtype(dot.shape.dtype)
    if a.shape.elements == 0:
        return _sums(group, dot, filled(dot.shape.lens, splat(0, storage_type(total))))
    if (product := tosa.matmul(group, dot)) is not None:
        return _sums(group, dot, product)
    (left, left_axes), (right, right_axes) = _contracted(group, a), _contracted(group, b)
    # Along an axis that both operands repeat, so does the result. IREE crashes on such a loop.
    lens = [n if axis in left_axes + right_axes else 1 for axis, n in enumerate(dot.shape.lens)]
    with Loops([*lens, a.shape.lens[-1]]) as loops:
        *batch, row, column, inner = loops.index

        def factor(held: ir.Value, axes: list[int], dtype: DType, *matrix: Position) -> Number:
            index = tuple((*batch, *matrix)[axis] for axis in axes)
            return _widened(loops.operand(held, index), dtype, group.device)

        sums = _sum_of_products(
            loops,
            factor(left, left_axes, a.shape.dtype, row, inner),
            factor(right, right_axes, b.shape.dtype, inner, column),
            dot.shape.rank,
        )
    read = _sums(group, dot, sums)
    if tuple(lens) == dot.shape.lens:
        return read
    return lambda loops, index: read(
        loops, tuple(START if n == 1 else at for at, n in zip(index, lens, strict=True))
    )


def lower_convolution(group: Group, convolution: Instruction) -> Reader:
    op, (x, weights) = convolution.op, convolution.inputs
    assert isinstance(op, Convolution) and op.channels_last
    total = sum_dtype(convolution.shape.dtype)
    if x.shape.elements == 0:
        return _sums(
            group, convolution, filled(convolution.shape.lens, splat(0, storage_type(total)))
        )
    axes = op.window(x.shape, weights.shape)
    *pixels, filters = convolution.shape.lens
    *taps, channels = weights.shape.lens[1:]
    groups = [op.group] if op.group > 1 else []
    image = reshape(_operand(group, x), [*x.shape.lens[:-1], *groups, channels])
    image = _under_windows(image, axes)
    kernel = reshape(_operand(group, weights), [*groups, filters // op.group, *taps, channels])
    result_lens = [*pixels, *groups, filters // op.group]
    with Loops([*result_lens, *taps, channels]) as loops:
        batch, *outputs = loops.index[: len(pixels)]
        *in_group, filter_ = loops.index[len(pixels) : len(result_lens)]
        *tap, channel = loops.index[len(result_lens) :]
        under = (o * a.stride + t * a.dilation for o, t, a in zip(outputs, tap, axes, strict=True))
        left = loops.operand(image, (batch, *under, *in_group, channel))
        right = loops.operand(kernel, (*in_group, filter_, *tap, channel))
        sums = _sum_of_products(
            loops,
            _widened(left, x.shape.dtype, group.device),
            _widened(right, weights.shape.dtype, group.device),
            len(result_lens),
        )
    return _sums(group, convolution, reshape(sums, convolution.shape.lens))


def _sums(group: Group, root: Instruction, sums: ir.Value) -> Reader:
    """Reads the accumulators. A transposed epilogue is one that Vulkan's threads would race in.

    With open lengths it gets a dispatch of its own too. A GPU's dispatch then has one loop nest,
    and on a CPU IREE may try to keep an open number of sums on the stack.
    """
    is_turned = any(isinstance(x.op, Transpose) and root.precedes(x) for x in root.module or ())
    if is_turned or group.is_open:
        sums = group.unfused(sums)
    return as_type(root.shape.dtype, Held(sums, sum_dtype(root.shape.dtype)))


def _contracted(group: Group, value: Instruction) -> tuple[ir.Value, list[int]]:
    """A tensor, and the value's axis for each of its own. Transposes and batches take no copy."""
    lens = value.shape.lens
    axes: list[int | None] = list(range(len(lens)))
    while value not in group.readers and isinstance(value.op, Transpose | MultiBroadcast):
        source = value.inputs[0].shape
        if isinstance(value.op, Transpose):
            axes = [axes[value.op.permutation.index(axis)] for axis in range(source.rank)]
        else:
            skipped = value.shape.rank - source.rank
            kept = zip(axes[skipped:], value.shape.lens[skipped:], source.lens, strict=True)
            narrowed = [None if have == 1 != want else axis for axis, want, have in kept]
            if not set(sorted(a for a in axes if a is not None)[-2:]) <= set(narrowed):
                break
            axes = narrowed
        value = value.inputs[0]
    own = [axis for axis in axes if axis is not None]
    return reshape(_operand(group, value), [lens[axis] for axis in own]), own


def _operand(group: Group, value: Instruction) -> ir.Value:
    """What IREE can contract. bf16 and fp8 are widened."""
    dtype, device = value.shape.dtype, group.device
    held = group.operand(value)
    if storage_type(dtype) == native_type(dtype):
        return held
    with Loops(value.shape.lens) as loops:
        (widened,) = loops.collect([Held(held, dtype)(loops, loops.index).value])
    # Fused into a convolution, a GPU would widen the whole image into workgroup memory, and a CPU
    # an open one onto its stack.
    return widened if device.can(Ability.HOST_CODE) and not group.is_open else apart(widened)


def _widened(element: ir.Value, dtype: DType, device: Device) -> Number:
    number = Number(element, signed=not dtype.is_unsigned)
    if dtype.is_float:
        return number.to_float(storage_type(sum_dtype(dtype)))
    number = from_storage(number, dtype)
    if number.width >= 32:
        return number
    if device.can(Ability.SPIRV) and number.signed:
        # IREE folds a sign extension into the contraction, and its SPIR-V then loses it.
        sign = 1 << number.width - 1
        return (number.unsigned.to_integer(32) ^ sign) - sign
    return number.to_integer(32)


def _sum_of_products(loops: Loops, a: Number, b: Number, kept: int) -> ir.Value:
    return loops.fold(a * b, range(kept, len(loops.lens)), 0, operator.add)


def _under_windows(image: ir.Value, axes: Sequence[WindowAxis]) -> ir.Value:
    """The padded image, up to the last element that is read.

    With more, IREE fails to compile some strided convolutions for a GPU. The image is cropped
    before it is padded, since a slice of a pad would take a dispatch of its own.
    """
    (batch, *sides), rank = lens_of(image), image.type.rank

    def with_sides(lens: Iterable[int]) -> list[int]:
        return [batch, *lens, *sides[len(axes) :]]

    read = [(a.outputs - 1) * a.stride + (a.taps - 1) * a.dilation + 1 for a in axes]
    before = [0, *(axis.before for axis in axes), *[0] * (rank - 1 - len(axes))]
    if is_open(*lens_of(image), *read, *before):
        return _among_zeros(image, with_sides(read), before)
    kept = [min(side, max(1, n - a.before)) for side, n, a in zip(sides, read, axes, strict=False)]
    padded = [max(n, a.before + k) for n, k, a in zip(read, kept, axes, strict=True)]
    image = zero_padded(block(image, [0] * rank, with_sides(kept)), with_sides(padded), before)
    return block(image, [0] * rank, with_sides(read))


def _among_zeros(image: ir.Value, lens: Sequence[int], before: Sequence[int]) -> ir.Value:
    """A pad and a crop in one loop nest, since open lengths may call for either."""
    if tuple(lens) == lens_of(image) and all(width == 0 for width in before):
        return image
    with Loops(lens) as loops:
        nearest = loops.nearest(loops.index, lens_of(image), before)
        (padded,) = loops.collect([nearest.or_else(Number(loops.load(image, nearest.index))).value])
    return apart(padded)
