"""Dots and convolutions. Sums are kept in 32 bits or more, and the epilogue reads them so."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import tensor

from dotfuse.dialects.device import Device
from dotfuse.dialects.dtypes import DType
from dotfuse.dialects.instruction import Instruction
from dotfuse.dialects.ops.linear import Convolution
from dotfuse.dialects.ops.views import MultiBroadcast, Transpose
from dotfuse.dialects.ops.windows import WindowAxis
from dotfuse.lowering.conversions import from_storage
from dotfuse.lowering.number import Number, splat
from dotfuse.lowering.portable import tosa
from dotfuse.lowering.portable.group import Group, Held, Reader
from dotfuse.lowering.portable.loops import Index, Loops
from dotfuse.lowering.portable.reductions import as_type, sum_dtype
from dotfuse.lowering.tensors import bitcast, block, filled, lens_of, reshape
from dotfuse.lowering.types import native_type, storage_type, tensor_of


def lower_dot(group: Group, dot: Instruction) -> Reader:
    a, b = dot.inputs
    total = sum_dtype(dot.shape.dtype)
    if not a.shape.elements:
        return _sums(group, dot, filled(dot.shape.lens, splat(0, storage_type(total))))
    if (product := tosa.matmul(group, dot)) is not None:
        return _sums(group, dot, product)
    factors = [_factor(group, a), _factor(group, b)]
    with Loops([*dot.shape.lens, a.shape.lens[-1]]) as loops:
        *batch, row, column, inner = loops.index
        left = factors[0](loops, (*batch, row, inner))
        right = factors[1](loops, (*batch, inner, column))
        sums = _sum_of_products(loops, left, right, dot.shape.rank)
    return _sums(group, dot, sums)


def lower_convolution(group: Group, convolution: Instruction) -> Reader:
    op, (x, weights) = convolution.op, convolution.inputs
    assert isinstance(op, Convolution) and op.channels_last
    total = sum_dtype(convolution.shape.dtype)
    if not x.shape.elements:
        return _sums(
            group, convolution, filled(convolution.shape.lens, splat(0, storage_type(total)))
        )
    axes = op.window(x.shape, weights.shape)
    *pixels, filters = convolution.shape.lens
    *taps, channels = weights.shape.lens[1:]
    groups = [op.group] if op.group > 1 else []
    image = _padded(_operand(group, x), axes)
    # With one output along an axis, linalg reads the index as a plain loop over the whole axis.
    spatial = zip(axes, lens_of(image)[1:-1], strict=True)
    read = [(a.taps - 1) * a.dilation + 1 if a.outputs == 1 else n for a, n in spatial]
    image = block(image, [0] * x.shape.rank, [pixels[0], *read, x.shape.lens[-1]])
    image = reshape(image, [*lens_of(image)[:-1], *groups, channels])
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
    """Reads the accumulators. A transposed epilogue is one that Vulkan's threads would race in."""
    if any(isinstance(x.op, Transpose) and root.precedes(x) for x in root.module or ()):
        sums = group.unfused(sums)
    return as_type(root.shape.dtype, Held(sums, sum_dtype(root.shape.dtype)))


def contracted(group: Group, value: Instruction) -> tuple[ir.Value, list[int]]:
    """A tensor, and the value's axis for each of its own. Transposes and batches take no copy."""
    axes: list[int | None] = list(range(value.shape.rank))
    while value not in group.readers and isinstance(value.op, Transpose | MultiBroadcast):
        source = value.inputs[0].shape
        if isinstance(value.op, Transpose):
            axes = [axes[value.op.permutation.index(axis)] for axis in range(source.rank)]
        else:
            skipped = value.shape.rank - source.rank
            kept = zip(axes[skipped:], value.shape.lens[skipped:], source.lens, strict=True)
            narrowed = [axis if have == want else None for axis, want, have in kept]
            if not set(sorted(a for a in axes if a is not None)[-2:]) <= set(narrowed):
                break
            axes = narrowed
        value = value.inputs[0]
    lens = [n for n, axis in zip(value.shape.lens, axes, strict=True) if axis is not None]
    return reshape(_operand(group, value), lens), [axis for axis in axes if axis is not None]


def _factor(group: Group, value: Instruction) -> Reader:
    stored, axes = contracted(group, value)

    def read(loops: Loops, index: Index) -> Number:
        element = loops.operand(stored, tuple(index[axis] for axis in axes))
        return _widened(element, value.shape.dtype, group.device)

    return read


def _operand(group: Group, value: Instruction) -> ir.Value:
    """What IREE can contract: bf16 and fp8 become f32, unless a matrix instruction has them."""
    dtype = value.shape.dtype
    stored = group.operand(value)
    if storage_type(dtype) == native_type(dtype):
        return stored
    if has_matrix_instruction(group.device, dtype):
        return bitcast(stored, native_type(dtype))
    with Loops(value.shape.lens) as loops:
        (widened,) = loops.collect([Held(stored, dtype)(loops, loops.index).value])
    return group.unfused(widened)


def has_matrix_instruction(device: Device, dtype: DType) -> bool:
    """Whether IREE's own schedule uses one. It is sound only on ROCm."""
    return device.api == "rocm" and any(shape.operand is dtype for shape in device.matrix_shapes)


def _widened(element: ir.Value, dtype: DType, device: Device) -> Number:
    number = Number(element, signed=not dtype.is_unsigned)
    if dtype.is_float:
        return number.to_float(storage_type(sum_dtype(dtype)))
    number = from_storage(number, dtype)
    if number.width >= 32:
        return number
    if device.api == "vulkan" and number.signed:
        # IREE folds a sign extension into the contraction, and its SPIR-V then loses it.
        sign = 1 << number.width - 1
        return (number.unsigned.to_integer(32) ^ sign) - sign
    return number.to_integer(32)


def _sum_of_products(loops: Loops, a: Number, b: Number, kept: int) -> ir.Value:
    return loops.fold(a * b, range(kept, len(loops.lens)), 0, operator.add)


def _padded(image: ir.Value, axes: Sequence[WindowAxis]) -> ir.Value:
    low, high = [0, *(axis.before for axis in axes), 0], [0, *(axis.reach for axis in axes), 0]
    if not any(low + high):
        return image
    element = image.type.element_type
    lens = map(sum, zip(lens_of(image), low, high, strict=True))
    zero = splat(0, element)
    pad = tensor.PadOp(tensor_of(list(lens), element), image, [], [], low, high)
    with ir.InsertionPoint(pad.region.blocks.append(*[ir.IndexType.get()] * len(low))):
        tensor.yield_(zero)
    return pad.result
