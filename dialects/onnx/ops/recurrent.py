"""RNN, GRU and LSTM. The input's projection is one product; only the recurrence is a loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from dotfuse.dialects.dims import equal
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.operator import require
from dotfuse.dialects.onnx.node import Node, Tensor, one_of
from dotfuse.dialects.onnx.ops import activations as act
from dotfuse.dialects.onnx.ops.indexing import position
from dotfuse.dialects.onnx.registry import converter
from dotfuse.dialects.onnx.submodules import Step, repeat, row_of

Activation = Callable[[Node, Tensor], Tensor]


def _affine(node: Node, x: Tensor, *, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return node.add(node.mul(x, alpha), beta)


def _scaled_tanh(node: Node, x: Tensor, *, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    return node.mul(node("tanh", node.mul(x, beta)), alpha)


# Each activation, and how many of alpha and beta it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], int]] = {
    "relu": (lambda node, x: node("relu", x), 0),
    "tanh": (lambda node, x: node("tanh", x), 0),
    "sigmoid": (lambda node, x: node("sigmoid", x), 0),
    "softsign": (act.softsign, 0),
    "softplus": (act.softplus, 0),
    "leakyrelu": (act.leaky_relu, 1),
    "thresholdedrelu": (act.thresholded_relu, 1),
    "elu": (act.elu, 1),
    "affine": (_affine, 2),
    "scaledtanh": (_scaled_tanh, 2),
    "hardsigmoid": (act.hard_sigmoid, 2),
}


def named_activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    """Each takes the next alpha and beta, if it has a use for them and there are any left."""
    remaining = [("alpha", list(alphas)), ("beta", list(betas))]
    functions: list[Activation] = []
    for name in names:
        one_of("activation", name.lower(), *_ACTIVATIONS)
        function, takes = _ACTIVATIONS[name.lower()]
        functions.append(partial(function, **{k: v.pop(0) for k, v in remaining[:takes] if v}))
    return functions


@dataclass(frozen=True)
class _Direction:
    """What one direction's cell needs. `recurrence` is [hidden, gates * hidden]."""

    index: int
    recurrence: Tensor
    bias: Tensor
    activations: Sequence[Activation]
    clip: float | None
    rounded: Activation | None
    """What the hidden state goes through before its product."""

    def gate(self, node: Node, which: int, *terms: Tensor) -> Tensor:
        total = node.add(*terms)
        clipped = total if self.clip is None else node.clip(total, -self.clip, self.clip)
        return self.activations[which](node, clipped)

    def recur(self, node: Node, hidden: Tensor, first: int = 0, last: int = 4) -> Tensor:
        """The recurrent term of a range of gates."""
        start, end = (gate * hidden.shape.lens[1] for gate in (first, last))
        hidden = self.rounded(node, hidden) if self.rounded else hidden
        product = node.matmul(hidden, node.slice(self.recurrence, 1, start, end))
        return node.add(product, node.slice(self.bias, 0, start, end))


_Cell = Callable[[Node, _Direction, Tensor, list[Tensor]], list[Tensor]]


def _recurrent(
    node: Node,
    cell: _Cell,
    gates: int,
    defaults: list[str],
    inputs: tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None],
    initial: Sequence[Tensor | None],
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    rounded: Activation | None = None,
) -> tuple[Tensor, ...]:
    one_of("direction", direction, "forward", "reverse", "bidirectional")
    x, weights, recurrence, bias, lengths = inputs
    backwards = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    require(equal(weights.shape.lens[0], len(backwards)), f"the weights do not fit '{direction}'")
    if layout:
        x, initial = node.move_axis(x, 0, 1), [s and node.move_axis(s, 0, 1) for s in initial]
    functions = named_activations(activations or defaults * 2, activation_alpha, activation_beta)
    batch, hidden, dtype = x.shape.lens[1], recurrence.shape.lens[2], x.shape.dtype
    require(
        not hidden_size or equal(hidden_size, hidden),
        f"hidden_size does not match {recurrence.shape}",
    )
    weights, recurrence = (node.conform_axis(m, 1, gates * hidden) for m in (weights, recurrence))
    lengths = lengths and position(node, lengths, x.shape.lens[0] + 1, from_end=False)
    bias = bias or node.full([len(backwards), 2 * weights.shape.lens[1]], 0, dtype)
    bias = node.conform_axis(bias, 1, 2 * gates * hidden)
    lengths = lengths and node.broadcast(lengths, [batch])
    initial = [s and node.broadcast(s, [s.shape.lens[0], batch, hidden]) for s in initial]
    columns = []
    for d, backward in enumerate(backwards):
        w, r = (node.transpose(node.at(m, 0, d), [1, 0]) for m in (weights, recurrence))
        input_bias, recurrent_bias = node.split(node.at(bias, 0, d), 0, 2)
        own = _Direction(d, r, recurrent_bias, functions[d * len(defaults) :], clip, rounded)
        state = [node.at(s, 0, d) if s else node.full([batch, hidden], 0, dtype) for s in initial]
        projected = node.add(node.matmul(x, w), input_bias)
        columns.append(_sweep(node, cell, own, projected, state, lengths, backward))
    outputs, *finals = zip(*columns, strict=True)
    every = node.stack(outputs, 1)
    every = node.transpose(every, [2, 0, 1, 3]) if layout else every
    return every, *(node.stack(final, layout) for final in finals)


def _sweep(
    node: Node,
    cell: _Cell,
    direction: _Direction,
    projected: Tensor,
    state: list[Tensor],
    lengths: Tensor | None,
    backward: bool,
) -> list[Tensor]:
    """Every hidden state, then the final state. Steps past a row's length change nothing."""
    steps = projected.shape.lens[0]

    def step(inner: Node, index: Tensor, old: list[Tensor]) -> Step:
        time = inner.sub(steps - 1, index) if backward else index
        new = cell(inner, direction, row_of(inner, projected, time), old)
        if lengths is None:
            return Step(new, new[:1])
        active = inner.less(time, inner.unsqueeze(inner.convert(lengths, DType.I64), 1))
        kept = [inner.where(active, a, b) for a, b in zip(new, old, strict=True)]
        return Step(kept, [inner.where(active, new[0], 0)])

    final, (outputs,), _ = repeat(node, steps, state, step)
    return [node.flip(outputs, 0) if backward else outputs, *final]


@converter("RNN", since=7, widen=True)
def rnn(
    node: Node,
    x: Tensor,
    weights: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    **common: Any,
) -> tuple[Tensor, ...]:
    def cell(node: Node, own: _Direction, x: Tensor, state: list[Tensor]) -> list[Tensor]:
        return [own.gate(node, 0, x, own.recur(node, state[0]))]

    inputs = (x, weights, recurrence, bias, lengths)
    return _recurrent(node, cell, 1, ["tanh"], inputs, [hidden], **common)


@converter("GRU", since=7, widen=True)
def gru(
    node: Node,
    x: Tensor,
    weights: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    *,
    linear_before_reset: int = 0,
    **common: Any,
) -> tuple[Tensor, ...]:
    def cell(node: Node, own: _Direction, x: Tensor, state: list[Tensor]) -> list[Tensor]:
        (h,), gates = state, 3 if linear_before_reset else 2
        given, recurred = node.split(x, 1, 3), node.split(own.recur(node, h, 0, gates), 1, gates)
        update, reset = (own.gate(node, 0, given[i], recurred[i]) for i in (0, 1))
        if linear_before_reset:
            candidate = own.gate(node, 1, given[2], node.mul(reset, recurred[2]))
        else:
            candidate = own.gate(node, 1, given[2], own.recur(node, node.mul(reset, h), 2))
        return [node.add(node.mul(node.sub(1, update), candidate), node.mul(update, h))]

    inputs = (x, weights, recurrence, bias, lengths)
    return _recurrent(node, cell, 3, ["sigmoid", "tanh"], inputs, [hidden], **common)


@converter("LSTM", since=7, widen=True)
def lstm(
    node: Node,
    x: Tensor,
    weights: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    memory: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    input_forget: int = 0,
    **common: Any,
) -> tuple[Tensor, ...]:
    peepholes = peepholes and node.conform_axis(peepholes, 1, 3 * recurrence.shape.lens[2])

    def cell(node: Node, own: _Direction, x: Tensor, state: list[Tensor]) -> list[Tensor]:
        h, c = state
        sums = node.split(node.add(x, own.recur(node, h)), 1, 4)  # Input, output, forget, cell.
        peeks = node.split(node.at(peepholes, 0, own.index), 0, 3) if peepholes else []

        def gate(i: int, seen: Tensor) -> Tensor:
            return own.gate(node, 0, sums[i], *(node.mul(p, seen) for p in peeks[i : i + 1]))

        admit = gate(0, c)
        keep = node.sub(1, admit) if input_forget else gate(2, c)
        c = node.add(node.mul(keep, c), node.mul(admit, own.gate(node, 1, sums[3])))
        return [node.mul(gate(1, c), own.activations[2](node, c)), c]

    inputs = (x, weights, recurrence, bias, lengths)
    return _recurrent(
        node, cell, 4, ["sigmoid", "tanh", "tanh"], inputs, [hidden, memory], **common
    )
