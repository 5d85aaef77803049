"""Making dots fewer and larger."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.ir.builtins import Return
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module, Remark
from dotfuse.dialects.ir.operator import Operator
from dotfuse.dialects.ir.structure import operator_key
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.ops.elementwise import Elementwise
from dotfuse.dialects.ops.linear import Dot
from dotfuse.dialects.ops.networks import Attention
from dotfuse.dialects.ops.reductions import Reduce
from dotfuse.dialects.ops.views import Reshape, Slice, Transpose
from dotfuse.lowering.kernels.cuts import GRANULE
from dotfuse.pipelines.passes.cleanup import ensure_return, erase_if_dead
from dotfuse.pipelines.passes.matching import (
    constant_along,
    constant_of,
    is_broadcast,
    is_constant,
    origins,
    reshaped_strides,
    strides_through,
    unbroadcast,
    varying_lens,
    view_chain,
)
from dotfuse.pipelines.passes.rewrite import Replacement, Rewrite, rule
from dotfuse.pipelines.passes.simplify import SIMPLIFYING_RULES

_MOST_MERGED = 4
_MAX_TAIL = 8


@rule(Dot)
def collapse_batch(root: Instruction, build: Builder) -> Replacement:
    """dot(a, broadcast(matrix)) -> reshape(dot(reshape(a), matrix))"""
    a, b = root.inputs
    if a.shape.rank == 2 or set(varying_lens(b)[:-2]) != {1}:
        return None
    rows = (math.prod(a.shape.lens[:-1]), a.shape.lens[-1])
    strides = strides_through(view_chain(a))
    if strides is not None and reshaped_strides(a.shape.lens, strides, rows) is None:
        return None  # The batched dot reads a view that the flat one would have to copy.
    matrix = build.broadcast(build.reshape(unbroadcast(b), varying_lens(b)[-2:]), b.shape.lens[-2:])
    return build.reshape(build(root.op, build.reshape(a, rows), matrix), root.shape.lens)


@rule("dot")
def outer_product(root: Instruction, build: Builder) -> Replacement:
    """dot(column, row) -> mul(broadcast(column), broadcast(row)), as for rotary angles"""
    a, b = root.inputs
    is_outer = a.shape.lens[-1] == 1 and root.shape.dtype.is_float
    return build.elementwise("mul", a, b) if is_outer and not is_constant(b) else None


@rule(Transpose)
def transpose_outer_product(root: Instruction, build: Builder) -> Replacement:
    """transpose(mul(broadcast(a), broadcast(b))) -> the mul of the transposed broadcasts"""
    (x,) = root.inputs
    if x.name != "mul" or x.user_count > 1 or not all(map(is_broadcast, x.inputs)):
        return None
    return build(x.op, *(build(root.op, factor) for factor in x.inputs))


def collapse_dots() -> Rewrite:
    rules = outer_product, transpose_outer_product, collapse_batch
    return Rewrite("collapse_dots", (*SIMPLIFYING_RULES, *rules))


@dataclass(frozen=True)
class _Step:
    """An elementwise operator whose other inputs are constants, each the same in every row."""

    instruction: Instruction
    position: int

    @property
    def key(self) -> Hashable:
        commutes = self.instruction.op.has(Trait.COMMUTATIVE)
        types = tuple(x.shape.dtype for x in self.instruction.inputs)
        return operator_key(self.instruction.op), 0 if commutes else self.position, types

    @property
    def constants(self) -> list[Instruction]:
        return [x for i, x in enumerate(self.instruction.inputs) if i != self.position]

    @property
    def is_optional(self) -> bool:
        """Whether a dot that lacks this step can cheaply be given one that changes nothing."""
        op = self.instruction.op
        is_first = op.has(Trait.COMMUTATIVE) or not self.position
        return is_first and op.neutral_operand() is not None and not op.has(Trait.COSTLY)


@dataclass(frozen=True)
class _Projection:
    """A dot by constant weights, with its bias and the like."""

    dot: Instruction
    tail: list[_Step]

    @staticmethod
    def of(dot: Instruction) -> _Projection:
        found = _Projection(dot, [])
        while found.value.user_count == 1 and len(found.tail) < _MAX_TAIL:
            (user,) = found.value.users
            step = _Step(user, user.inputs.index(found.value))
            if not isinstance(user.op, Elementwise):
                break
            if any(constant_along(x, -1) is None for x in step.constants):
                break
            found.tail.append(step)
        return found

    @property
    def value(self) -> Instruction:
        return self.tail[-1].instruction if self.tail else self.dot

    def is_read_in_place(self) -> bool:
        """Whether the value is stored as it is, so that nothing is lost by making it a slice."""
        readers = self._readers(lambda op: op.has(Trait.REARRANGES))
        returned = any(isinstance(reader.op, Return) for reader in readers)
        return not returned and any(isinstance(x.op, Attention | Dot | Slice) for x in readers)

    def is_only_moved(self) -> bool:
        """Whether it is copied as it is, as into a cache. A GPU's dot can store such a slice."""
        readers = self._readers(lambda op: op.has(Trait.REARRANGES))
        is_moved = not any(isinstance(x.op, Elementwise | Reduce) for x in readers)
        return is_moved and self.dot.shape.lens[1] % GRANULE == 0

    def meets(self, other: _Projection) -> bool:
        """Whether arithmetic joins their values column by column, as a gate does."""
        width = self.dot.shape.lens[1]
        if width != other.dot.shape.lens[1] or width % GRANULE:
            return False
        mine, theirs = (x._readers(lambda op: isinstance(op, Elementwise)) for x in (self, other))
        return any(isinstance(x.op, Elementwise) for x in set(mine).intersection(theirs))

    def _readers(self, looks_past: Callable[[Operator], bool]) -> list[Instruction]:
        readers = list(self.value.users)
        for reader in readers:
            if looks_past(reader.op) and len(readers) < 4 * _MAX_TAIL:
                readers += reader.users
        return readers

    def aligned(self, model: Sequence[_Step]) -> list[_Step | None] | None:
        """This tail, with a gap for each optional step of a longer one that it lacks."""
        rest = list(self.tail)
        steps: list[_Step | None] = []
        for wanted in model:
            if rest and rest[0].key == wanted.key:
                steps.append(rest.pop(0))
            elif wanted.is_optional:
                steps.append(None)
            else:
                return None
        return None if rest else steps


@dataclass(frozen=True)
class MergeDots:
    """Dots of one matrix by several constants, such as Q, K and V, become one dot and slices.

    `for_gpu` merges more, since there a dot's epilogue takes the slices and what follows them.
    """

    name = "merge_dots"
    for_gpu: bool = False

    def apply(self, module: Module) -> None:
        ensure_return(module)
        siblings: dict[Hashable, list[Instruction]] = {}
        for found in module:
            if isinstance(found.op, Dot) and found.shape.rank == 2:
                a, b = found.inputs
                if arrays := stored_weights(b):
                    outline = tuple((array.dtype, array.shape[:-1]) for array in arrays)
                    siblings.setdefault((found.name, a, outline), []).append(found)
        for dots in siblings.values():
            for projections in self._sets(list(map(_Projection.of, dots))):
                self._merge(module, projections)

    def _sets(self, siblings: list[_Projection]) -> list[list[_Projection]]:
        if self.for_gpu and len(siblings) == 2 and siblings[0].meets(siblings[1]):
            return [siblings]
        sliced = [
            x for x in siblings if x.is_read_in_place() or (self.for_gpu and x.is_only_moved())
        ]
        return [sliced[i : i + _MOST_MERGED] for i in range(0, len(sliced), _MOST_MERGED)]

    def _merge(self, module: Module, candidates: list[_Projection]) -> None:
        model = max((found.tail for found in candidates), key=len)
        parts = [(p, steps) for p in candidates if (steps := p.aligned(model)) is not None]
        if len(parts) < 2:
            return
        dots = [projection.dot for projection, _ in parts]
        widths = [dot.shape.lens[1] for dot in dots]
        build = Builder(module, dots[0], origins(dots))
        by_role = zip(*(stored_weights(dot.inputs[1]) for dot in dots), strict=True)
        stored, *decoding = (build.literal(np.concatenate(arrays, -1)) for arrays in by_role)
        weights = build.elementwise("dequantizelinear", stored, *decoding) if decoding else stored
        value = build(dots[0].op, dots[0].inputs[0], build.reshape(weights, (-1, sum(widths))))
        module.remarks.append(Remark(self.name, True, f"{len(dots)} dots become one", value.origin))
        for wanted, *steps in zip(model, *(steps for _, steps in parts), strict=True):
            assert wanted is not None
            build.origin = origins(step.instruction for step in steps if step)
            value = _merged_step(build, value, wanted, list(zip(steps, widths, strict=True)))
        start = 0
        for (projection, _), width in zip(parts, widths, strict=True):
            columns = build("slice", value, axes=[1], starts=[start], ends=[start + width])
            module.redirect(projection.value, columns)
            start += width
        erase_if_dead(module, [projection.value for projection, _ in parts])


def stored_weights(weights: Instruction) -> list[Array]:
    """A constant matrix, or all that it is dequantized from, each with a column for each column."""
    if weights.literal is not None:
        return [weights.literal]
    decoded = weights.inputs[0] if isinstance(weights.op, Reshape) else weights
    columns = weights.shape.lens[-1:]
    if (
        weights.shape.is_open
        or decoded.name != "dequantizelinear"
        or decoded.shape.lens[-1:] != columns
    ):
        return []
    arrays = [array for array in map(constant_of, decoded.inputs) if array is not None]
    if len(arrays) < len(decoded.inputs) or arrays[0].shape != decoded.shape.lens:
        return []
    return [np.broadcast_to(array, array.shape[:-1] + columns) for array in arrays]


def _merged_step(
    build: Builder, value: Instruction, model: _Step, parts: list[tuple[_Step | None, int]]
) -> Instruction:
    inputs = []
    for i, constant in enumerate(model.constants):
        neutral = model.instruction.op.neutral_operand()
        vectors = []
        for step, width in parts:
            vector = constant_along(step.constants[i], -1) if step else None
            dtype = constant.shape.dtype.numpy
            vectors.append(np.full(width, neutral, dtype) if vector is None else vector)
        inputs.append(build.broadcast(build.literal(np.concatenate(vectors)), value.shape.lens))
    inputs.insert(model.position, value)
    return build(model.instruction.op, *inputs)
