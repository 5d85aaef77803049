"""Activation functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.onnx.node import Node, Tensor, one_of
from dotfuse.dialects.onnx.ops.arithmetic import log_sum_exp
from dotfuse.dialects.onnx.registry import converter


@converter("LeakyRelu")
def leaky_relu(node: Node, x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return node("leaky_relu", x, alpha=alpha)


@converter("Elu")
def elu(node: Node, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return node("elu", x, alpha=alpha)


@converter("Selu", since=6, widen=True)
def selu(node: Node, x: Tensor, *, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Tensor:
    return node.mul(node("elu", x, alpha=alpha), gamma)


@converter("Celu", widen=True)
def celu(node: Node, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    below = node.mul(node("expm1", node.div(x, alpha)), alpha)
    return node.where(node.less(x, 0), below, x)


@converter("Gelu")
def gelu(node: Node, x: Tensor, *, approximate: str = "none") -> Tensor:
    one_of("approximate", approximate, "none", "tanh")
    return node("gelu", x, approximate=approximate == "tanh")


@converter("HardSigmoid", widen=True)
def hard_sigmoid(node: Node, x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return node.clip(node.add(node.mul(x, alpha), beta), 0, 1)


@converter("HardSwish", widen=True)
def hard_swish(node: Node, x: Tensor) -> Tensor:
    return node.mul(x, hard_sigmoid(node, x, alpha=1 / 6))


@converter("Softplus", widen=True)
def softplus(node: Node, x: Tensor) -> Tensor:
    """In a form that neither overflows for large x nor vanishes for very negative x."""
    return node.add(node("relu", x), node("log1p", node("exp", node("neg", node("abs", x)))))


@converter("Mish", widen=True)
def mish(node: Node, x: Tensor) -> Tensor:
    return node.mul(x, node("tanh", softplus(node, x)))


@converter("Softsign", widen=True)
def softsign(node: Node, x: Tensor) -> Tensor:
    return node.div(x, node.add(node("abs", x), 1))


@converter("Swish", widen=True)
def swish(node: Node, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return node.mul(x, node("sigmoid", x if alpha == 1 else node.mul(x, alpha)))


@converter("SwiGLU", widen=True)
def swish_gate(node: Node, gate: Tensor, value: Tensor, *, alpha: float = 1.0) -> Tensor:
    return node.mul(swish(node, gate, alpha=alpha), value)


@converter("Shrink", widen=True)
def shrink(node: Node, x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    """An integer is compared with, and moved by, the real numbers given, and then truncated."""
    if x.shape.dtype.is_float:
        low, high = node.less(x, -lambd), node.less(lambd, x)
        return node.where(low, node.add(x, bias), node.where(high, node.sub(x, bias), 0))
    lowest, highest = x.shape.dtype.limits

    def at_most(bound: float) -> Tensor:
        if bound < lowest:
            return node.full(x.shape.lens, False, DType.BOOL)
        return node("not", node.less(math.floor(min(bound, highest)), x))

    def moved(by: float) -> Tensor:
        total = node.add(x, math.floor(by) % 2**64)
        return node.where(at_most(-by), node.add(total, 1), total) if by % 1 else total

    low = at_most(math.nextafter(-lambd, -math.inf))
    return node.where(low, moved(bias), node.where(at_most(lambd), 0, moved(-bias)))


@converter("ThresholdedRelu", widen=True)
def thresholded_relu(node: Node, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return node.where(node.less(alpha, x), x, 0)


@converter("Softmax", since=13)
def softmax(node: Node, x: Tensor, *, axis: int = -1) -> Tensor:
    return node("softmax", x, axis=x.shape.axis(axis))


@converter("LogSoftmax", since=13)
def log_softmax(node: Node, x: Tensor, *, axis: int = -1) -> Tensor:
    """Unlike the IR's `logsoftmax`, it keeps the digits of a result that is close to 0."""
    wide = node.widen(x)
    shifted = node.sub(wide, node.reduce("max", wide, [axis]))
    return node.convert(node.sub(shifted, log_sum_exp(node, shifted, [axis])), x.shape.dtype)


@converter("Hardmax", since=13)
def hardmax(node: Node, x: Tensor, *, axis: int = -1) -> Tensor:
    if x.shape.elements == 0:
        return x
    axis = x.shape.axis(axis)
    positions = node.iota(x.shape.lens[axis], x.shape.rank - 1 - axis)
    return node.convert(node.equal(node("argmax", x, axis=axis), positions), x.shape.dtype)


def _over_trailing_axes(
    rule: Callable[..., Tensor], node: Node, x: Tensor, *, axis: int = 1
) -> Tensor:
    """Before opset 13, all the axes from `axis` on count as one."""
    rows = node.regroup(x, x.shape.axis(axis), x.shape.rank)
    return node.reshape(rule(node, rows), x.shape.lens)


for _name, _rule in (("Softmax", softmax), ("LogSoftmax", log_softmax), ("Hardmax", hardmax)):
    converter(_name)(partial(_over_trailing_axes, _rule))
