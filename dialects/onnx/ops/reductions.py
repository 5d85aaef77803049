"""Reductions, scans and sorting."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.onnx.computed import sizes
from dotfuse.dialects.onnx.node import Ints, Node, Tensor
from dotfuse.dialects.onnx.ops.arithmetic import log_sum_exp
from dotfuse.dialects.onnx.registry import converter

_Rule = Callable[[Node, Tensor, Ints], Tensor]


def _plain(kind: str, node: Node, x: Tensor, axes: Ints) -> Tensor:
    return node.reduce(kind, x, axes)


def _l1(node: Node, x: Tensor, axes: Ints) -> Tensor:
    return node.reduce("sum", node("abs", x), axes)


def _sum_square(node: Node, x: Tensor, axes: Ints) -> Tensor:
    x = node.widen(x)
    return node.reduce("sum", node.mul(x, x), axes)


def _as_float(node: Node, x: Tensor) -> Tensor:
    return node.widen(x) if x.shape.dtype.is_float else node.convert(x, DType.F64)


def _l2(node: Node, x: Tensor, axes: Ints) -> Tensor:
    return node("sqrt", _sum_square(node, _as_float(node, x), axes))


def _log_sum(node: Node, x: Tensor, axes: Ints) -> Tensor:
    return node("log", node.reduce("sum", _as_float(node, x), axes))


def _log_sum_exp(node: Node, x: Tensor, axes: Ints) -> Tensor:
    return log_sum_exp(node, _as_float(node, x), axes)


_REDUCTIONS: dict[str, _Rule] = {
    **{f"Reduce{kind}": partial(_plain, kind.lower()) for kind in ("Max", "Min", "Mean", "Prod")},
    "ReduceSum": partial(_plain, "sum"),
    "ReduceL1": _l1,
    "ReduceL2": _l2,
    "ReduceLogSum": _log_sum,
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceSumSquare": _sum_square,
}


def _reduction(
    rule: _Rule,
    node: Node,
    x: Tensor,
    given: Tensor | None = None,
    *,
    axes: Ints = (),
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    chosen = sorted({x.shape.axis(axis) for axis in node.ints(given or axes, "axes")})
    if not chosen and not noop_with_empty_axes:
        chosen = list(range(x.shape.rank))
    reduced = node.convert(rule(node, x, chosen), x.shape.dtype)
    return reduced if keepdims else node.squeeze(reduced, *chosen)


for _name, _rule in _REDUCTIONS.items():
    converter(_name)(partial(_reduction, _rule))


def _arg_extreme(
    op: str, node: Node, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    found = node(op, x, axis=x.shape.axis(axis), select_last_index=bool(select_last_index))
    return found if keepdims else node.squeeze(found, axis)


for _name in ("ArgMax", "ArgMin"):
    converter(_name)(partial(_arg_extreme, _name.lower()))


@converter("TopK")
def top_k(
    node: Node,
    x: Tensor,
    count: Tensor | None = None,
    *,
    k: int = 1,
    axis: int = -1,
    largest: int = 1,
    sorted: int = 1,
) -> tuple[Tensor, ...]:
    (k,) = sizes(node, count or [k], "k")
    return tuple(node.unpack(node("topk", x, k=k, axis=x.shape.axis(axis), largest=bool(largest))))


@converter("CumSum")
def cumulative_sum(
    node: Node, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0
) -> Tensor:
    along = x.shape.axis(node.integer(axis, "axis"))
    return node("prefix_scan_sum", x, axis=along, exclusive=bool(exclusive), reverse=bool(reverse))


@converter("CumProd", widen=True)
def cumulative_product(
    node: Node, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0
) -> Tensor:
    """Each step doubles the span of elements that every product covers."""
    along = x.shape.axis(node.integer(axis, "axis"))

    def shifted(value: Tensor, by: int) -> Tensor:
        return node.pad(value, along, *((-by, by) if reverse else (by, -by)), value=1)

    x = shifted(x, 1) if exclusive else x
    for doubling in range(max(x.shape.lens[along] - 1, 0).bit_length()):
        x = node.mul(x, shifted(x, 1 << doubling))
    return x
