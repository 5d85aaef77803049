"""Computing at compile time whatever depends on no parameter."""

from __future__ import annotations

import numpy as np

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.errors import InputError
from dotfuse.dialects.ir.builtins import Literal
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.evaluate import compute
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.operator import Operator, defined_by, dims_of, signature_of
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.ops import numerics
from dotfuse.dialects.ops.elementwise import DequantizeLinear
from dotfuse.dialects.ops.linear import Contraction, Convolution
from dotfuse.dialects.ops.movement import Concat, Pad, Scatter
from dotfuse.dialects.ops.nested import If
from dotfuse.dialects.ops.reductions import Reduce
from dotfuse.dialects.ops.views import MultiBroadcast, Reshape, Slice, Transpose
from dotfuse.dialects.ops.windows import Pooling
from dotfuse.pipelines.passes.cleanup import ensure_return
from dotfuse.pipelines.passes.matching import is_constant, scalar_of, source_of, view_chain
from dotfuse.pipelines.passes.rewrite import Replacement, rule

MAX_FOLDED_ELEMENTS = 1 << 22
"""A fold may read or make this many elements, or as many as its literals already hold."""
MAX_FOLDED_PRODUCTS = 1 << 30


@rule(Operator)
def empty_as_literal(root: Instruction, build: Builder) -> Replacement:
    """Any value with no elements -> a constant, so that no kernel sees one"""
    if root.shape.elements != 0 or root.literal is not None or not root.user_count:
        return None
    if not root.shape.is_open:
        return build.literal(np.empty(root.shape.lens, root.shape.dtype.numpy))
    is_splat = isinstance(root.op, MultiBroadcast) and root.inputs[0].literal is not None
    return None if is_splat and not root.inputs[0].shape.rank else build.splat(0, root)


@rule(Concat, Scatter, Pad, Contraction, Reduce, Pooling)
def skip_empty_inputs(root: Instruction, build: Builder) -> Replacement:
    """An operator on an empty tensor -> what is left of it"""
    filled = [x for x in root.inputs if x.shape.elements != 0]
    if len(filled) == len(root.inputs):
        return None
    match root.op:
        case Concat():
            return build(root.op, *filled)
        case Scatter():
            return root.inputs[0]
        case Pad(_, value):
            return build.splat(value, root)
        case Reduce(name="reduce_mean") | Pooling(mode="average", count_include_pad=False):
            return build.splat(np.nan if root.shape.dtype.is_float else 0, root)
        case Reduce(kind=kind) | Pooling(mode=kind):
            return build.splat(numerics.identity_of(kind, root.shape.dtype), root)
    return build.splat(0, root)


@rule(Literal)
def literal_as_broadcast(root: Instruction, build: Builder) -> Replacement:
    """A literal that repeats one number, or repeats along an axis of stride 0 -> a broadcast"""
    array = root.literal
    assert array is not None
    if not array.ndim or not array.size:
        return None
    small = array[tuple(slice(None if stride else 1) for stride in array.strides)]
    bits = small.view(f"u{small.itemsize}")
    first = bits.flat[0]
    if (bits.flat[:: 1 + bits.size // 16] == first).all() and (bits == first).all():
        small = np.array(small.flat[0], small.dtype)
    if small.shape == array.shape:
        return None
    return build.broadcast(build.literal(small), array.shape)


@rule(Transpose, Reshape, Slice)
def fold_view(root: Instruction, build: Builder) -> Replacement:
    """view(literal) -> a literal that shares the memory, wherever numpy can"""
    array = root.inputs[0].literal
    return None if array is None or dims_of(root.op) else build.literal(root.op.compute(array))


@rule(Trait.COMPUTES)
def fold_computation(root: Instruction, build: Builder) -> Replacement:
    """f(constants) -> a literal. Quantized weights stay quantized."""
    if not all(map(is_constant, root.inputs)) or _depends_on_sizes(root) or _is_too_large(root):
        return None
    if signature_of(type(root.op).compute)[2]:
        return None  # A user's operator that needs the program's context.
    if isinstance(root.op, DequantizeLinear):
        stored = source_of(root.inputs[0]).shape
        if stored.dtype.size == 1 and stored.rank > 1:
            return None
    try:
        value = compute(root, [_value_of(x) for x in root.inputs])
    except InputError:
        return None  # An index is out of range, perhaps in a branch that never runs.
    return [build.literal(part) for part in (value if root.shape.is_tuple else [value])]


def _depends_on_sizes(root: Instruction) -> bool:
    """For an instruction whose inputs are views of literals."""
    return any(dims_of(x.op) for x in (root, *(v for x in root.inputs for v in view_chain(x))))


def _value_of(constant: Instruction) -> Array:
    *views, source = view_chain(constant)
    array: Array = source.op.compute()
    for view in reversed(views):
        array = view.op.compute(array)
    return array


def _is_too_large(root: Instruction) -> bool:
    limit = max(MAX_FOLDED_ELEMENTS, sum(source_of(x).shape.elements for x in root.inputs))
    if max(x.shape.elements for x in (root, *root.inputs)) > limit:
        return True
    if not isinstance(root.op, Contraction):
        return False
    weights = root.inputs[1].shape
    is_convolution = isinstance(root.op, Convolution)
    depth = weights.elements // weights.lens[0] if is_convolution else weights.lens[-2]
    return root.shape.elements * depth > MAX_FOLDED_PRODUCTS


@rule(If)
def fold_branch(root: Instruction, build: Builder) -> Replacement:
    """if(constant) -> the branch that it takes"""
    condition = scalar_of(root.inputs[0])
    if condition is None or defined_by(root.op):  # See `lengths.settled`.
        return None
    taken = root.modules[0 if condition else 1]
    ensure_return(taken)
    return build.inline(taken, root.inputs[1:])


EMPTY_RULES = (empty_as_literal, skip_empty_inputs)
FOLDING_RULES = (literal_as_broadcast, fold_view, fold_computation, fold_branch)
