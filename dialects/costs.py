"""The least work that an instruction needs, which turns a time into a rate."""

from __future__ import annotations

import math

from dotfuse.dialects.dims import minimum
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ops.elementwise import Elementwise
from dotfuse.dialects.ops.linear import Contraction, Convolution, Dot
from dotfuse.dialects.ops.networks import Attention
from dotfuse.dialects.ops.reductions import Reduce
from dotfuse.dialects.ops.windows import Pooling


def operation_count(instruction: Instruction) -> int:
    """Arithmetic operations, those of a submodule included. A multiply-add is two."""
    inputs, elements = [value.shape for value in instruction.inputs], instruction.shape.elements
    match instruction.op:
        case Dot():
            return 2 * elements * inputs[0].lens[-1]
        case Convolution():
            return 2 * elements * math.prod(inputs[1].lens[1:])
        case Attention():
            return 2 * inputs[1].lens[-2] * (inputs[0].elements + elements)
        case Pooling(lengths=lengths):
            return elements * math.prod(lengths)
        case Reduce():
            return inputs[0].elements
        case Elementwise():
            return elements
    return sum(operation_count(inner) for module in instruction.modules for inner in module)


def multiplied_type(instruction: Instruction) -> DType | None:
    """The type of the first operand of a group's dot, convolution or attention, if any."""
    products = (x for x in instruction.modules[0] if isinstance(x.op, Contraction | Attention))
    return next((x.inputs[0].shape.dtype for x in products), None)


def byte_count(instruction: Instruction) -> int:
    """Bytes that a fused group reads and writes. A slice or a gather reads only what it takes."""
    total = instruction.shape.bytes
    for parameter in instruction.modules[0].bound_parameters:
        taken = sum(
            user.shape.bytes
            if user.name in ("slice", "gather") and user.inputs[0] is parameter
            else parameter.shape.bytes
            for user in parameter.users
        )
        total += minimum(taken, parameter.shape.bytes)
    return total
