"""Channels-last images, with the transposes that this needs pushed together until they cancel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.ir.builtins import Literal
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.shape import MAX_RANK
from dotfuse.dialects.ops.elementwise import Elementwise
from dotfuse.dialects.ops.linear import Convolution
from dotfuse.dialects.ops.movement import Concat, Gather, Pad
from dotfuse.dialects.ops.reductions import Reduce
from dotfuse.dialects.ops.views import MultiBroadcast, Reshape, Slice, Transpose
from dotfuse.dialects.ops.windows import Pooling
from dotfuse.pipelines.passes.matching import inverse, is_broadcast, is_cast, reshape_groups
from dotfuse.pipelines.passes.regrouping import Regrouping
from dotfuse.pipelines.passes.rewrite import Replacement, Rewrite, rule
from dotfuse.pipelines.passes.simplify_views import merge_transposes

_CONVOLUTION_REACH = 6


def _channels_to_end(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def _transposed(build: Builder, x: Instruction, permutation: Sequence[int]) -> Instruction:
    if isinstance(x.op, Transpose):
        return build.transpose(x.inputs[0], [x.op.permutation[axis] for axis in permutation])
    return build.transpose(x, permutation)


@rule(Convolution, Pooling)
def put_channels_last(root: Instruction, build: Builder) -> Replacement:
    """convolution(x, w) -> transpose(convolution[channels_last](transpose(x), transpose(w)))"""
    assert isinstance(root.op, Convolution | Pooling)
    if root.op.channels_last:
        return None
    order = _channels_to_end(root.shape.rank)
    inputs = [_transposed(build, x, order) for x in root.inputs]
    return build.transpose(build(replace(root.op, channels_last=True), *inputs), inverse(order))


@rule(Elementwise, Concat, Pad, Reduce, Slice, Gather, MultiBroadcast)
def sink_transpose(root: Instruction, build: Builder) -> Replacement:
    """f(transpose(x), y) -> transpose(f(x, inverse transpose(y)))"""
    op, shape = root.op, root.inputs[0].shape
    data = root.inputs[:1] if isinstance(op, Gather) else root.inputs
    if (order := _common_order(data)) is None:
        return None
    undo = inverse(order)
    match op:
        case Gather(axis) if root.inputs[1].shape.rank == 1:
            op = Gather(order[axis])
        case MultiBroadcast(lens) if is_cast(root) and len(lens) == shape.rank:
            op = MultiBroadcast(tuple(lens[axis] for axis in undo))
        case Gather() | MultiBroadcast():
            return None
        case Concat(axis):
            op = Concat(order[axis])
        case Reduce(axes=axes) | Slice(axes=axes):
            op = replace(op, axes=tuple(order[axis] for axis in shape.axes(axes)))
        case Pad():
            before, after = zip(*(op.widths()[axis] for axis in undo), strict=True)
            op = replace(op, pads=before + after)
    inputs = [_transposed(build, x, undo) for x in data]
    return build.transpose(build(op, *inputs, *root.inputs[len(data) :]), order)


def _common_order(inputs: Sequence[Instruction]) -> tuple[int, ...] | None:
    """The permutation to move past an operator, if that leaves no input worse off.

    An input with a layout of its own gives way only to an image that a kernel has computed.
    """
    rank = inputs[0].shape.rank
    orders = [(x.op.permutation, x.inputs[0]) for x in inputs if isinstance(x.op, Transpose)]
    image = inverse(_channels_to_end(rank))
    if any(order == image and _is_computed_image(source) for order, source in orders):
        return image
    adaptable = all(isinstance(x.op, Transpose | MultiBroadcast | Literal) for x in inputs)
    return orders[0][0] if orders and adaptable else None


def _is_computed_image(value: Instruction) -> bool:
    """With three axes it might be a batch of matrices, unless a convolution shortly precedes it."""
    if value.shape.rank != 3:
        return value.shape.rank > 3 and bool(value.inputs)
    level = {value}
    for _ in range(_CONVOLUTION_REACH):
        if any(isinstance(x.op, Convolution | Pooling) for x in level):
            return True
        passing = (x for x in level if isinstance(x.op, Elementwise | Reshape | Slice | Pad))
        level = {operand for x in passing for operand in x.inputs}
    return False


@rule(Reshape)
def sink_transpose_past_reshape(root: Instruction, build: Builder) -> Replacement:
    """reshape(transpose(x)) -> transpose(reshape(transpose(x))), the inner moving all it must

    The inner transpose is left only where merged axes were not neighbours, as in a channel shuffle.
    """
    match root:
        case Instruction(_, [Instruction(Transpose(order), [x]) as moved]) if (
            root.shape.elements != 0
        ):
            groups = reshape_groups(moved.shape.lens, root.shape.lens)
            groups.sort(key=lambda group: max((order[axis] for axis in group[0]), default=-1))
            given = [axis for _, axes in groups for axis in axes]
            long = [axis for axis in given if root.shape.lens[axis] != 1]
            if long != sorted(long):
                inner = build.transpose(x, [order[axis] for axes, _ in groups for axis in axes])
                reshaped = build.reshape(inner, [root.shape.lens[axis] for axis in given])
                return build.transpose(reshaped, inverse(given))
    return None


@rule(Elementwise, Reduce)
def sink_regrouping(root: Instruction, build: Builder) -> Replacement:
    """f(reshape(transpose(image))) -> reshape(transpose(f(image with its axes split)))

    So a group norm, whose reshape merges channels with pixels, leaves the channels last.
    """
    regrouped = [x for x in root.inputs if not is_broadcast(x)]
    if not regrouped or not all(map(_reshapes_an_image, regrouped)):
        return None
    moved = regrouped[0].inputs[0]
    assert isinstance(moved.op, Transpose)
    if any(x.inputs[0].shape.lens != moved.shape.lens for x in regrouped):
        return None
    found = Regrouping.of(moved.op.permutation, moved.shape.lens, regrouped[0].shape.lens)
    if found is None or len(found.lens) > MAX_RANK:
        return None
    inputs = [
        found.store_broadcast(build, x)
        if is_broadcast(x)
        else build.reshape(x.inputs[0].inputs[0], found.lens)
        for x in root.inputs
    ]
    if isinstance(root.op, Reduce):
        op = replace(root.op, axes=found.axes(root.shape.axes(root.op.axes)))
        return found.restore(build, build(op, *inputs), root.shape.lens) if op.axes else None
    image = build.reshape(build(root.op, *inputs), moved.inputs[0].shape.lens)
    return build.reshape(build(moved.op, image), root.shape.lens)


def _reshapes_an_image(value: Instruction) -> bool:
    match value:
        case Instruction(Reshape(), [Instruction(Transpose(order), [x])]):
            return order == inverse(_channels_to_end(len(order))) and bool(x.inputs)
    return False


@rule(Reshape)
def undo_regrouping(root: Instruction, build: Builder) -> Replacement:
    """reshape(reshape(transpose(image))) -> transpose(image), if that is the same shape"""
    (x,) = root.inputs
    is_undone = _reshapes_an_image(x) and x.inputs[0].shape.lens == root.shape.lens
    return x.inputs[0] if is_undone else None


def channels_last() -> Rewrite:
    rules = (
        *(put_channels_last, merge_transposes, sink_transpose, sink_transpose_past_reshape),
        *(sink_regrouping, undo_regrouping),
    )
    return Rewrite("channels_last", rules, revisit=False)
