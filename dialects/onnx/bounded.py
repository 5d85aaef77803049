"""Operators on tensors with a length that is known only at run time.

Such an operator is converted as usual, on the padded tensors. A rule says where the run-time axis
goes, and makes the padding harmless first if it could reach a result. With no rule it is refused.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dotfuse.dialects.dims import NeedsNumberError, maximum
from dotfuse.dialects.errors import UnsupportedError
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.onnx.node import Bounded, Node, Tensor, Value, supported
from dotfuse.dialects.onnx.registry import Converter
from dotfuse.dialects.ops.numerics import identity_of

_REASON = "an input's length depends on data, which this use of it does not support"


@dataclass
class _Call:
    op: str
    method: Converter
    node: Node
    inputs: list[Any]
    attributes: Mapping[str, Any]

    def only(self, position: int) -> Bounded:
        """The input at this position, which must be the one bounded input."""
        found = [i for i, x in enumerate(self.inputs) if isinstance(x, Bounded)]
        supported(found == [position], _REASON)
        bounded: Bounded = self.inputs[position]
        return bounded

    def run(self) -> list[Any]:
        padded = [x.padded if isinstance(x, Bounded) else x for x in self.inputs]
        return self.method.apply(self.node, padded, self.attributes)

    def giving(self, axis: int, length: Tensor) -> list[Value]:
        return [Bounded(x, x.shape.axis(axis), length) for x in self.run()]

    def axes(self, position: int = 1) -> list[int]:
        given = self.inputs[position] if position < len(self.inputs) else None
        return self.node.ints(given or self.attributes.get("axes"), "axes")


_Rule = Callable[[_Call], Sequence[Value]]
_RULES: dict[str, _Rule] = {}


def _rule(names: str) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def involves_bounded(op: str, node: Node, inputs: Sequence[Value]) -> bool:
    """Whether an input is bounded, or the node makes a tensor with a count for one length."""
    if any(isinstance(x, Bounded) for x in inputs):
        return True
    shape = inputs[-1] if op in ("Expand", "ConstantOfShape") else None
    if not isinstance(shape, Instruction) or node.constants.is_free_of_data(shape):
        return False
    unknown = [x for x in _entries(node, shape) if isinstance(x, Instruction)]
    return len(unknown) == 1 and _upper_bound(unknown[0]) is not None


def apply_to_bounded(
    op: str, method: Converter, node: Node, inputs: Sequence[Value], attributes: Mapping[str, Any]
) -> list[Value]:
    supported(op in _RULES, _REASON)
    try:
        return list(_RULES[op](_Call(op, method, node, list(inputs), attributes)))
    except UnsupportedError as error:
        tensors = (x.padded if isinstance(x, Bounded) else x for x in inputs)
        names = {d.name: None for x in tensors if isinstance(x, Instruction) for d in x.shape.dims}
        if names and str(error) == _REASON:  # The rules compare lengths, which may yet be equal.
            raise NeedsNumberError(names) from error
        raise


def _entries(node: Node, shape: Value) -> list[int | Tensor]:
    """Each length of a shape: a scalar if it depends on data."""
    if not isinstance(shape, Instruction):
        raise UnsupportedError(_REASON)
    scalars = (node.at(shape, 0, i) for i in range(shape.shape.elements))
    return [node.integer(x, "shape") if node.constants.is_free_of_data(x) else x for x in scalars]


def _upper_bound(count: Tensor, inputs: Sequence[Value] = ()) -> int | None:
    """The most that a count can be, if it is an input's length or counts a mask's true elements."""
    sizes = {x.length: x.padded.shape.lens[x.axis] for x in inputs if isinstance(x, Bounded)}
    while (
        count not in sizes and count.name in ("reshape", "convert") and count.shape.dtype.is_integer
    ):
        count = count.inputs[0]
    if count in sizes:
        return sizes[count]
    if count.name == "where":
        a, b = map(_upper_bound, count.inputs[1:])
        return None if a is None or b is None else maximum(a, b)
    if count.name != "reduce_sum" or count.inputs[0].name != "convert":
        return None
    mask = count.inputs[0].inputs[0].shape
    return mask.elements if mask.dtype is DType.BOOL else None


def _padded_to(node: Node, x: Bounded, size: int) -> Tensor:
    return node.pad(x.padded, x.axis, 0, size - x.padded.shape.lens[x.axis])


def _is_real(node: Node, x: Bounded) -> Tensor:
    shape = x.padded.shape
    return node.less(node.iota(shape.lens[x.axis], shape.rank - 1 - x.axis), x.length)


def _filled(node: Node, x: Bounded, value: float) -> Tensor:
    return node.where(_is_real(node, x), x.padded, value)


def _from_end(x: Bounded) -> int:
    return x.axis - x.padded.shape.rank


@_rule(
    "Abs Add And Cast Ceil Clip Cos Div Equal Erf Exp Floor Greater GreaterOrEqual Identity IsInf "
    "IsNaN LeakyRelu Less LessOrEqual Log Max Min Mod Mul Neg Not Or Pow Reciprocal Relu Round "
    "Sigmoid Sign Sin Sqrt Sub Sum Tanh Where Xor"
)
def _elementwise(call: _Call) -> list[Value]:
    call.inputs, axis, length = _aligned(call.node, call.inputs)
    return call.giving(axis, length)


def _aligned(node: Node, inputs: Sequence[Any]) -> tuple[list[Any], int, Tensor]:
    """Plain tensors that broadcast as these do, and the run-time axis and length of the result."""
    first, *rest = bounded = [x for x in inputs if isinstance(x, Bounded)]
    axis, length = _from_end(first), first.length
    supported(all(_from_end(x) == axis for x in rest), _REASON)
    plain = [x.shape.lens for x in inputs if isinstance(x, Instruction)]
    supported(all(len(lens) < -axis or lens[axis] == 1 for lens in plain), _REASON)
    size, aligned = maximum(*(x.padded.shape.lens[axis] for x in bounded)), list(inputs)
    for position, x in enumerate(inputs):
        if isinstance(x, Bounded):
            aligned[position] = padded = _padded_to(node, x, size)
            if any(other.length is not first.length for other in rest):
                single = node.equal(x.length, 1)  # The lengths are equal, or else this one is 1.
                aligned[position] = node.where(single, node.slice(padded, axis, 0, 1), padded)
                length = node.where(single, length, x.length)
    return aligned, axis, length


@_rule("Expand ConstantOfShape")
def _expand(call: _Call) -> list[Value]:
    node, (*data, shape) = call.node, call.inputs
    entries = _entries(node, shape)
    counts = {axis: x for axis, x in enumerate(entries) if isinstance(x, Instruction)}
    lens = [_upper_bound(x, data) if isinstance(x, Instruction) else x for x in entries]
    supported(len(counts) <= 1 and None not in lens, _REASON)
    blank = node.full([n for n in lens if n is not None], False, DType.BOOL)
    template = Bounded(blank, *counts.popitem()) if counts else blank
    (*data, blank), axis, length = _aligned(node, [*data, template])
    call.inputs = [*data, node.constant(blank.shape.lens)]
    return call.giving(axis, length)


@_rule("Transpose")
def _transpose(call: _Call) -> list[Value]:
    x = call.only(0)
    order = x.padded.shape.axes(call.attributes.get("perm", range(x.padded.shape.rank)[::-1]))
    return call.giving(order.index(x.axis), x.length)


@_rule("Unsqueeze")
def _unsqueeze(call: _Call) -> list[Value]:
    x, added = call.only(0), call.axes()
    rank = x.padded.shape.rank + len(added)
    kept = [axis for axis in range(rank) if axis not in added and axis - rank not in added]
    return call.giving(kept[x.axis], x.length)


@_rule("Squeeze")
def _squeeze(call: _Call) -> list[Value]:
    x = call.only(0)
    dropped = x.padded.shape.axes(call.axes())
    supported(dropped and x.axis not in dropped, _REASON)
    return call.giving(x.axis - sum(axis < x.axis for axis in dropped), x.length)


@_rule("Reshape")
def _reshape(call: _Call) -> list[Value]:
    """The one unknown length takes the run-time axis, and perhaps some axes after it."""
    x = call.only(0)
    wanted = [-1 if isinstance(n, Instruction) else n for n in _entries(call.node, call.inputs[1])]
    lens, call.inputs[1] = x.padded.shape.lens, call.node.constant(wanted)
    supported(wanted.count(-1) == 1 and 0 not in wanted, _REASON)
    axis = wanted.index(-1)
    factor, left = divmod(math.prod(lens[x.axis + 1 :]), math.prod(wanted[axis + 1 :]))
    supported(math.prod(wanted[:axis]) == math.prod(lens[: x.axis]) and not left, _REASON)
    return call.giving(axis, x.length if factor == 1 else call.node.mul(x.length, factor))


@_rule("Slice")
def _slice(call: _Call) -> list[Value]:
    x, node = call.only(0), call.node
    starts = node.ints(call.attributes.get("starts") or call.inputs[1], "starts")
    axes = x.padded.shape.axes(call.axes(3) or range(len(starts)))
    if x.axis not in axes:
        return call.giving(x.axis, x.length)
    steps = node.ints(call.inputs[4], "steps") if len(call.inputs) > 4 else [1]
    supported(len(axes) == 1 and starts[0] >= 0 and steps == [1], _REASON)
    end = node.constant(call.attributes["ends"]) if call.attributes else call.inputs[2]
    end, size = node.convert(node.reshape(end, ()), DType.I64), x.padded.shape.lens[x.axis]
    last = node.integer(end, "end") if end in node.constants else size
    kept = node.slice(x.padded, x.axis, starts[0], last if last >= 0 else size)
    end = node.elementwise(
        "min", node.where(node.less(end, 0), node.add(end, x.length), end), x.length
    )
    return [Bounded(kept, x.axis, node.sub(node.elementwise("max", end, starts[0]), starts[0]))]


@_rule("Softmax LogSoftmax ArgMax ArgMin TopK")
def _along_a_later_axis(call: _Call) -> list[Value]:
    x = call.only(0)
    default = 0 if "Arg" in call.op else 1 if "Softmax" in call.op and call.node.opset < 13 else -1
    supported(x.padded.shape.axis(call.attributes.get("axis", default)) > x.axis, _REASON)
    return call.giving(x.axis, x.length)


@_rule("MatMul Gemm")
def _rows_by_a_matrix(call: _Call) -> list[Value]:
    x, (_, matrix, *bias) = call.only(0), call.inputs
    supported(_from_end(x) < -1 and matrix.shape.rank <= 2, _REASON)
    supported(not call.attributes.get("transA") and all(b.shape.rank < 2 for b in bias), _REASON)
    return call.giving(x.axis, x.length)


@_rule("Split Concat")
def _along_another_axis(call: _Call) -> list[Value]:
    bounded = [x for x in call.inputs if isinstance(x, Bounded)]
    x, operands = bounded[0], call.inputs if call.op == "Concat" else call.inputs[:1]
    supported(operands == bounded and all(other.axis == x.axis for other in bounded), _REASON)
    supported(x.padded.shape.axis(call.attributes.get("axis", 0)) != x.axis, _REASON)
    size = maximum(*(other.padded.shape.lens[x.axis] for other in bounded))
    call.inputs[: len(bounded)] = [_padded_to(call.node, other, size) for other in bounded]
    return call.giving(x.axis, x.length)


@_rule("Gather")
def _gather(call: _Call) -> list[Value]:
    data, indices = call.inputs
    shape = (data.padded if isinstance(data, Bounded) else data).shape
    axis = shape.axis(call.attributes.get("axis", 0))
    if not isinstance(data, Bounded):
        call.inputs[1] = _filled(call.node, indices, 0)
        return call.giving(axis + indices.axis, indices.length)
    if data.axis != axis:
        call.only(0)
        return call.giving(data.axis + (indices.shape.rank - 1) * (axis < data.axis), data.length)
    plain = _filled(call.node, indices, 0) if isinstance(indices, Bounded) else indices
    plain = call.node.convert(plain, DType.I64)
    call.inputs[1] = call.node.where(
        call.node.less(plain, 0), call.node.add(plain, data.length), plain
    )
    if isinstance(indices, Bounded):
        return call.giving(axis + indices.axis, indices.length)
    return call.run()


@_rule("GatherND")
def _gather_nd(call: _Call) -> list[Value]:
    indices = call.only(1)
    supported(call.attributes.get("batch_dims", 0) <= indices.axis, _REASON)
    supported(_from_end(indices) != -1, _REASON)
    call.inputs[1] = _filled(call.node, indices, 0)
    return call.giving(indices.axis, indices.length)


@_rule("ScatterND")
def _scatter_nd(call: _Call) -> list[Value]:
    """The padding is written to a spare row, which is then dropped."""
    node, (data, indices, updates) = call.node, call.inputs
    supported(isinstance(data, Instruction), _REASON)
    supported(all(isinstance(x, Bounded) and x.axis == 0 for x in (indices, updates)), _REASON)
    size, *_, depth = indices.padded.shape.lens
    lens = data.shape.lens[:depth]
    wrapped = node.add(indices.padded, node.constant(lens))
    real = node.where(node.less(indices.padded, 0), wrapped, indices.padded)
    targets = node.where(
        _is_real(node, indices), real, node.constant([lens[0]] + [0] * (depth - 1))
    )
    call.inputs = [node.pad(data, 0, 0, 1), targets, _padded_to(node, updates, size)]
    return [node.slice(call.run()[0], 0, 0, lens[0])]


@_rule("RoiAlign")
def _roi_align(call: _Call) -> list[Value]:
    image, *regions = call.inputs
    supported(all(isinstance(x, Bounded) and x.axis == 0 for x in regions), _REASON)
    supported(isinstance(image, Instruction), _REASON)
    call.inputs[1:] = [_filled(call.node, x, 0) for x in regions]
    return call.giving(0, regions[0].length)


@_rule("ReduceSum ReduceProd ReduceMax ReduceMin ReduceMean")
def _reduce(call: _Call) -> list[Value]:
    x, node = call.only(0), call.node
    shape, kind = x.padded.shape, call.op.removeprefix("Reduce").lower()
    everything = () if call.attributes.get("noop_with_empty_axes") else range(shape.rank)
    axes = shape.axes(call.axes() or everything)
    if x.axis not in axes:
        dropped = 0 if call.attributes.get("keepdims", 1) else sum(a < x.axis for a in axes)
        return call.giving(x.axis - dropped, x.length)
    call.inputs[0] = _filled(node, x, identity_of(kind, shape.dtype))
    if kind != "mean":
        return call.run()
    total = node.reduce("sum", node.widen(call.inputs[0]), axes, call.attributes.get("keepdims", 1))
    count = node.mul(x.length, math.prod(shape.lens[a] for a in axes if a != x.axis))
    return [node.convert(node.div(total, node.convert(count, total.shape.dtype)), shape.dtype)]


@_rule("Shape Size")
def _shape(call: _Call) -> list[Value]:
    x, node = call.only(0), call.node
    lens = [
        x.length if a == x.axis else node.constant(n) for a, n in enumerate(x.padded.shape.lens)
    ]
    if call.op == "Size":
        return [node.mul(*lens)]
    kept = lens[call.attributes.get("start") : call.attributes.get("end")]
    return [node.stack(kept, 0)] if kept else call.run()
