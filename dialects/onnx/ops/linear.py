"""Matrix products."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from dotfuse.dialects.dims import is_open
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.operator import require
from dotfuse.dialects.onnx.lengths import joint_lens
from dotfuse.dialects.onnx.node import Node, Tensor, supported
from dotfuse.dialects.onnx.registry import converter


@converter("MatMul")
def matmul(node: Node, a: Tensor, b: Tensor) -> Tensor:
    return node.matmul(a, b)


@converter("Gemm")
def gemm(
    node: Node,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 1,
) -> Tensor:
    a, b = (node.move_axis(x, -1, -2) if flip else x for x, flip in ((a, transA), (b, transB)))
    dtype, product = a.shape.dtype, node.matmul(a, b)
    terms = [(product, alpha)]
    if c and beta:
        terms.append((node.broadcast(c, product.shape.lens), beta))
    if dtype.is_integer and (alpha % 1 or beta % 1):
        terms = [(node.convert(x, DType.F64), factor) for x, factor in terms]
    total = node.add(*(x if factor == 1 else node.mul(x, factor) for x, factor in terms))
    return node.convert(total, dtype)


@dataclass(frozen=True)
class _Term:
    """An operand of an einsum, with a distinct label for each axis."""

    value: Tensor
    labels: Sequence[str]

    def lens(self, labels: Sequence[str]) -> list[int]:
        return [self.value.shape.lens[self.labels.index(label)] for label in labels]

    def grouped(self, node: Node, *groups: Sequence[str]) -> Tensor:
        """Transposed and reshaped to have one axis for each group of labels."""
        order = [self.labels.index(label) for group in groups for label in group]
        lens = [math.prod(self.lens(group)) for group in groups]
        return node.reshape(node.transpose(self.value, order), lens)

    def summed(self, node: Node, kept: set[str]) -> _Term:
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        labels = [label for label in self.labels if label in kept]
        return _Term(node.reduce("sum", self.value, axes, keep=False), labels)


@converter("Einsum")
def einsum(node: Node, first: Tensor, *rest: Tensor, equation: str) -> Tensor:
    operands = [first, *rest]
    spelled, output = _parse_equation(equation, [x.shape.rank for x in operands])
    sizes: dict[str, int] = {}
    for x, labels in zip(operands, spelled, strict=True):
        for label, length in zip(labels, x.shape.lens, strict=True):
            (sizes[label],) = joint_lens((sizes.get(label, 1),), (length,))
    terms = [_term(node, x, labels, sizes) for x, labels in zip(operands, spelled, strict=True)]
    result = terms.pop(0)
    while terms:
        other = terms.pop(0)
        result = _contract(node, result, other, set(output).union(*(t.labels for t in terms)))
    return result.summed(node, set(output)).grouped(node, *([label] for label in output))


def _parse_equation(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """The labels of each operand and of the result. An ellipsis's axes are `.1`, `.2` leftward."""
    left, arrow, right = equation.replace(" ", "").partition("->")

    def labels_of(text: str, hidden: int) -> list[str]:
        require(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", text), f"cannot read '{equation}'")
        before, dots, after = text.partition("...")
        return [*before, *(f".{n}" for n in range(hidden if dots else 0, 0, -1)), *after]

    texts = left.split(",")
    require(len(texts) == len(ranks), f"'{equation}' needs {len(texts)} input(s)")
    hidden = [rank - len(text.replace("...", "")) for text, rank in zip(texts, ranks, strict=True)]
    operands = list(map(labels_of, texts, hidden))
    require(list(map(len, operands)) == list(ranks), f"'{equation}' does not fit the inputs' ranks")
    if not arrow:
        counts = Counter(filter(str.isalpha, left))
        right = "..." + "".join(sorted(label for label, n in counts.items() if n == 1))
    return operands, labels_of(right, max(hidden))


def _term(node: Node, x: Tensor, labels: list[str], sizes: dict[str, int]) -> _Term:
    """Takes the diagonal of each repeated label, and drops the axes that only broadcast."""
    for label, count in Counter(labels).items():
        for _ in range(count - 1):
            pair = [axis for axis, other in enumerate(labels) if other == label][:2]
            others = [axis for axis in range(len(labels)) if axis not in pair]
            length = x.shape.lens[pair[0]]
            square = node.conform_axis(node.transpose(x, others + pair), -1, length)
            flat = node.regroup(square, -2, 2)
            if is_open(length):  # A slice has no open step.
                x = node.take(flat, -1, node.mul(node.iota(length), length + 1))
            else:
                x = node.slice(flat, -1, 0, length * length, length + 1)
            labels = [*(labels[axis] for axis in others), label]
    dropped = [axis for axis, label in enumerate(labels) if x.shape.lens[axis] == 1 != sizes[label]]
    kept = [label for axis, label in enumerate(labels) if axis not in dropped]
    return _Term(node.broadcast(node.squeeze(x, *dropped), [sizes[k] for k in kept]), kept)


def _contract(node: Node, a: _Term, b: _Term, needed: set[str]) -> _Term:
    a, b = a.summed(node, needed.union(b.labels)), b.summed(node, needed.union(a.labels))
    shared = [label for label in a.labels if label in b.labels]
    batch = [label for label in shared if label in needed]
    inner = [label for label in shared if label not in needed]
    rows, columns = ([label for label in x.labels if label not in shared] for x in (a, b))
    leading = [[label] for label in batch]
    left, right = a.grouped(node, *leading, rows, inner), b.grouped(node, *leading, inner, columns)
    product = node("dot", left, right) if inner else node.mul(left, right)
    lens = a.lens(batch + rows) + b.lens(columns)
    return _Term(node.reshape(product, lens), batch + rows + columns)


@converter("Det", widen=True, note="up to 64 by 64")
def determinant(node: Node, x: Tensor) -> Tensor:
    """Gaussian elimination with partial pivoting, unrolled."""
    supported(x.shape.lens[-1] <= 64, "the matrix is larger than 64 by 64")
    result = node.full((*x.shape.lens[:-2], 1, 1), 1, x.shape.dtype)
    for size in range(x.shape.lens[-1], 0, -1):
        best = node("argmax", node("abs", node.slice(x, -1, 0, 1)), axis=x.shape.rank - 2)
        is_best = node.equal(best, node.iota(size, 1))
        row = node.reduce("sum", node.where(is_best, x, 0), [-2])
        pivot = node.slice(row, -1, 0, 1)
        result = node.mul(result, node.where(node.equal(best, 0), pivot, node("neg", pivot)))
        others = node.slice(node.where(is_best, node.slice(x, -2, 0, 1), x), -2, 1, size)
        factors = node.div(node.slice(others, -1, 0, 1), node.where(node.equal(pivot, 0), 1, pivot))
        x = node.slice(node.sub(others, node.mul(factors, row)), -1, 1, size)
    return node.squeeze(result, -2, -1)
