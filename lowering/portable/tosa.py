"""The instructions that tosa says exactly. Each function gives None for one that it does not.

That is so of any with open lengths: tosa would ask at each call whether a dynamic axis stretches.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import tosa

from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ops.views import MultiBroadcast
from dotfuse.lowering.portable.group import Group
from dotfuse.lowering.tensors import reshape
from dotfuse.lowering.types import storage_type, tensor_of, tensor_type

_MAX_RANK = 6
_ON_BOTH = {"add": "add", "sub": "sub", "abs": "abs"}
_NAMES = {
    DType.I32: _ON_BOTH | {"max": "maximum", "min": "minimum"},  # On floats, GPUs would drop NaN.
    DType.F32: _ON_BOTH | {name: name for name in ("mul", "ceil", "floor", "rsqrt")},
}


def matmul(group: Group, dot: Instruction) -> ir.Value | None:
    """An f32 or f16 dot of two plain matrices or batches of them, with f32 sums."""
    dtype, operands = dot.shape.dtype, _tensors(group, dot.inputs)
    if dot.name != "dot" or dtype not in (DType.F32, DType.F16) or not operands:
        return None
    if dtype not in group.device.types:
        return None
    batch = math.prod(dot.shape.lens[:-2])
    a, b = (reshape(operand, [batch, *operand.type.shape[-2:]]) for operand in operands)
    zero = _constant(0, [1], dtype)
    sums = tensor_of([batch, *dot.shape.lens[-2:]], storage_type(DType.F32))
    return reshape(tosa.matmul(sums, a, b, zero, zero), dot.shape.lens)


def elementwise(group: Group, value: Instruction) -> ir.Value | None:
    """An f32 or i32 operator whose inputs are tensors already, or broadcasts of them."""
    dtype, rank = value.shape.dtype, value.shape.rank
    name = _NAMES.get(dtype, {}).get("max" if value.name == "relu" else value.name)
    sources = [x.inputs[0] if isinstance(x.op, MultiBroadcast) else x for x in value.inputs]
    tensors = _tensors(group, sources)
    spans_result = any(source.shape.lens == value.shape.lens for source in sources)
    if name is None or not tensors or rank > _MAX_RANK or not spans_result:
        return None
    operands = [reshape(x, [1] * (rank - x.type.rank) + x.type.shape) for x in tensors]
    if value.name == "relu":
        operands.append(_constant(0, [1] * rank, dtype))
    if name == "mul":
        operands.append(_constant(0, [1], DType.I8))
    results = [tensor_type(value.shape)]
    return ir.Operation.create(f"tosa.{name}", results=results, operands=operands).result


def _tensors(group: Group, values: Sequence[Instruction]) -> list[ir.Value]:
    """The tensors that hold these values, or none unless each has one of fixed lengths."""
    found = [group.existing_tensor(x, x.shape.dtype) for x in values]
    return found if all(found) and not any(x.shape.is_open for x in values) else []


def _constant(number: int, lens: Sequence[int], dtype: DType) -> ir.Value:
    element = storage_type(dtype)
    attribute = (ir.FloatAttr if dtype.is_float else ir.IntegerAttr).get(element, number)
    return tosa.const(ir.DenseElementsAttr.get_splat(tensor_of(lens, element), attribute))
