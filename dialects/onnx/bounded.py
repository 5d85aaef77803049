"""Operators on tensors with a length that is known only at run time.

Such an operator is converted as usual, on the padded tensors. A rule says where the run-time axis
goes, and makes the padding harmless first if it could reach a result. With no rule it is refused.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dotfuse.dialects.dtypes import DType
from dotfuse.dialects.instruction import Instruction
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


def apply_to_bounded(
    op: str, method: Converter, node: Node, inputs: Sequence[Value], attributes: Mapping[str, Any]
) -> list[Value]:
    supported(op in _RULES, _REASON)
    return list(_RULES[op](_Call(op, method, node, list(inputs), attributes)))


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
    node = call.node
    first, *rest = bounded = [x for x in call.inputs if isinstance(x, Bounded)]
    axis, length = _from_end(first), first.length
    supported(len({(_from_end(x), x.padded.shape.lens[x.axis]) for x in bounded}) == 1, _REASON)
    plain = [x.shape.lens for x in call.inputs if isinstance(x, Instruction)]
    supported(all(len(lens) < -axis or lens[axis] == 1 for lens in plain), _REASON)
    if any(x.length is not length for x in rest):  # Equal at run time, unless some are 1.
        for position, x in enumerate(call.inputs):
            if isinstance(x, Bounded):
                single = node.equal(x.length, 1)
                call.inputs[position] = node.where(
                    single, node.slice(x.padded, axis, 0, 1), x.padded
                )
                length = node.where(single, length, x.length)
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
    """The -1 takes the run-time axis, and perhaps some of the axes that follow it."""
    x, wanted = call.only(0), call.node.ints(call.inputs[1], "shape")
    lens = x.padded.shape.lens
    supported(-1 in wanted and 0 not in wanted, _REASON)
    axis = wanted.index(-1)
    factor, left = divmod(math.prod(lens[x.axis + 1 :]), math.prod(wanted[axis + 1 :]))
    supported(math.prod(wanted[:axis]) == math.prod(lens[: x.axis]) and not left, _REASON)
    return call.giving(axis, x.length if factor == 1 else call.node.mul(x.length, factor))


@_rule("Slice")
def _slice(call: _Call) -> list[Value]:
    x = call.only(0)
    starts = call.node.ints(call.attributes.get("starts") or call.inputs[1], "starts")
    supported(x.axis not in x.padded.shape.axes(call.axes(3) or range(len(starts))), _REASON)
    return call.giving(x.axis, x.length)


@_rule("Split Concat")
def _along_another_axis(call: _Call) -> list[Value]:
    bounded = [x for x in call.inputs if isinstance(x, Bounded)]
    x, operands = bounded[0], call.inputs if call.op == "Concat" else call.inputs[:1]
    supported(operands == bounded and all(other.axis == x.axis for other in bounded), _REASON)
    supported(x.padded.shape.axis(call.attributes.get("axis", 0)) != x.axis, _REASON)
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
