"""Computing in f16 or bf16, except where that is known to go wrong."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import ml_dtypes
import numpy as np

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.ir.builtins import Parameter
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.operator import Operator
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.ops.elementwise import (
    BitCast,
    DequantizeLinear,
    Elementwise,
)
from dotfuse.dialects.ops.movement import Concat, Pad
from dotfuse.dialects.ops.networks import Attention
from dotfuse.dialects.ops.reductions import Reduce
from dotfuse.dialects.ops.views import MultiBroadcast, Reshape, Transpose
from dotfuse.pipelines.passes.matching import is_constant, replay, source_of, view_chain
from dotfuse.pipelines.passes.rewrite import Replacement, Rewrite, rule
from dotfuse.pipelines.quantization.layers import Exemptions, layer_roots, made_from_sizes

_WIDE = (DType.F32, DType.F64)
_STANDS_FOR_INFINITY = 1e9
_TAKES_MASKS = Trait.MASKS | Trait.MOVES
_DECODING = (Elementwise, MultiBroadcast, Reshape, Transpose, Concat)


@dataclass(frozen=True)
class NarrowFloats:
    """Surrounds each operator with converts, which `narrow_storage` then cancels."""

    name = "narrow_floats"
    dtype: DType
    exemptions: Exemptions = field(default_factory=Exemptions)

    def apply(self, module: Module) -> None:
        if _only_decides(module):
            return
        exempt = self.exemptions.within(module)
        exempt |= _sensitive(module, self.dtype)
        decoded = _decoded(module)

        @rule(Operator)
        def narrow(root: Instruction, build: Builder) -> Replacement:
            if root in exempt or not narrowable(root):
                return None
            inputs, narrows = list(root.inputs), root not in decoded or _decodes_weights(root)
            if root.op.has(_TAKES_MASKS) or (narrows and root.op.has(Trait.BOUNDS)):
                inputs = [_with_finite_masks(build, x, self.dtype) for x in inputs]
            op = root.op
            if isinstance(op, Pad):
                op = replace(op, value=_clamped(np.array(op.value, float), self.dtype).item())
            if narrows:
                for position, x in enumerate(inputs):
                    if x.shape.dtype in _WIDE and not _is_given_bias(root, position):
                        inputs[position] = _converted(build, x, self.dtype)
            return build.convert(build(op, *inputs), root.shape.dtype)

        Rewrite(self.name, (narrow,), revisit=False).apply(module)


def _only_decides(module: Module) -> bool:
    """Whether it is a branch or a body that has no root, and gives no floats.

    It may compare floats, but it has nothing to store in fewer bits.
    """
    gives_floats = any(shape.dtype.is_float for shape in module.get_output_shapes())
    return not (module.name == "main" or gives_floats or any(x.op.has(Trait.ROOT) for x in module))


def narrowable(instruction: Instruction) -> bool:
    """Whether this has a counterpart in a 16-bit type, and is not that already."""
    op = instruction.op
    if not (isinstance(op, Elementwise) or op.has(Trait.ROOT | Trait.MOVES)):
        return False
    if isinstance(op, BitCast) or op.has(Trait.ENCODES | Trait.DECODES):
        return _decodes_weights(instruction)
    if isinstance(op, Attention) and instruction.shape.dtype not in _WIDE:
        return False
    return any(x.shape.dtype in _WIDE for x in instruction.inputs)


def _decodes_weights(instruction: Instruction) -> bool:
    """Whether it dequantizes a dot's weights, which must then decode straight to the dot's type."""
    if not isinstance(instruction.op, DequantizeLinear):
        return False
    dtype = instruction.inputs[0].shape.dtype
    if dtype in (DType.I8, DType.U8) and all(map(is_constant, instruction.inputs)):
        return _is_multiplied(instruction)
    return dtype.bits == 4


def _is_multiplied(value: Instruction) -> bool:
    """Whether a dot has it, or a view of it, as its second operand."""
    return any(
        _is_multiplied(user)
        if user.op.has(Trait.VIEW)
        else user.name == "dot" and user.inputs[1] is value
        for user in value.users
    )


def _converted(build: Builder, value: Instruction, dtype: DType) -> Instruction:
    """Converts a value. A constant is converted before its views, so a broadcast stays small."""
    *views, source = view_chain(value) if is_constant(value) else [value]
    return replay(build, views, build.convert(source, dtype))


def _is_given_bias(instruction: Instruction, position: int) -> bool:
    """Whether this is a parameter that attention takes as its bias.

    Attention takes a bias of any type, so converting it would only add a dispatch.
    """
    is_bias = isinstance(instruction.op, Attention) and position == 3
    return is_bias and isinstance(source_of(instruction.inputs[3]).op, Parameter)


def _sensitive(module: Module, dtype: DType) -> set[Instruction]:
    """Reductions, the powers that they sum, and operators with a constant that the type lacks.

    The arithmetic after those is included, up to where it meets a later layer. That covers any
    spelling of a norm or a softmax.
    """
    roots = layer_roots(module)
    found: set[Instruction] = set()
    for instruction in module:
        follows = isinstance(instruction.op, Elementwise | MultiBroadcast | Reshape) and any(
            x in found and roots[x] is roots[instruction] for x in instruction.inputs
        )
        if follows or isinstance(instruction.op, Reduce) or _has_unfit_constant(instruction, dtype):
            found.add(instruction)
    for reduction in [x for x in found if isinstance(x.op, Reduce)]:
        (summed,) = reduction.inputs
        if summed.op.has(Trait.GROWS) and summed.user_count == 1:
            found.add(summed)
    return found


def _decoded(module: Module) -> set[Instruction]:
    """Arithmetic on floats that were integers: positions, masks, and the sums of int8 layers.

    It costs nothing to do in f32, since only its end is stored: before a reduction at the latest.
    """
    found = made_from_sizes(module)
    for instruction in module:
        ends = any(isinstance(user.op, Reduce) for user in instruction.users)
        if isinstance(instruction.op, _DECODING) and not ends:
            floats = [
                x for x in instruction.inputs if x.shape.dtype.is_float and not is_constant(x)
            ]
            if isinstance(instruction.op, DequantizeLinear) or found.issuperset(floats):
                found.add(instruction)
    return found


def _wide_constant(value: Instruction) -> Array | None:
    return source_of(value).literal if value.shape.dtype in _WIDE else None


def _overflowing(array: Array, dtype: DType) -> Array:
    """The finite elements that the type cannot hold."""
    highest = dtype.limits[1]
    if not array.size or (-highest <= array.min() and array.max() <= highest):
        return np.empty(0, array.dtype)
    return np.asarray(array[np.isfinite(array) & (np.abs(array) > highest)])


def _are_masks(instruction: Instruction, numbers: Array) -> bool:
    """Whether these numbers mean "lower than anything", or "no bound"."""
    if instruction.op.has(Trait.BOUNDS):
        return bool((np.abs(numbers) >= _STANDS_FOR_INFINITY).all())
    return instruction.op.has(_TAKES_MASKS) and bool((numbers <= -_STANDS_FOR_INFINITY).all())


def _has_unfit_constant(instruction: Instruction, dtype: DType) -> bool:
    if not narrowable(instruction):
        return False
    fills = [np.array(instruction.op.value, float)] if isinstance(instruction.op, Pad) else []
    for array in (*map(_wide_constant, instruction.inputs), *fills):
        if array is None:
            continue
        if array.size == 1 and 0 < abs(array.item()) < float(ml_dtypes.finfo(dtype.numpy).tiny):
            return True
        if (beyond := _overflowing(array, dtype)).size and not _are_masks(instruction, beyond):
            return True
    return False


def _with_finite_masks(build: Builder, value: Instruction, dtype: DType) -> Instruction:
    """The value, or if it is a mask that would round to infinity, the type's largest instead."""
    array = _wide_constant(value)
    if array is None or not _overflowing(array, dtype).size:
        return value
    return replay(build, view_chain(value)[:-1], build.literal(_clamped(array, dtype)))


def _clamped(array: Array, dtype: DType) -> Array:
    return np.where(np.isfinite(array), np.clip(array, *dtype.limits), array)
