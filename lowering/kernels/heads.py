"""Attention, seen as batches of rows that each attend to one matrix of keys and one of values."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from dotfuse.dialects.dims import is_open
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ops.networks import Attention
from dotfuse.lowering.kernels.index import Coordinates, Index, Variable, unflatten
from dotfuse.lowering.kernels.problem import Operand
from dotfuse.lowering.kernels.views import Chain


@dataclass(frozen=True)
class Heads:
    """The heads that share their keys and values are one batch, so that those are read once.

    Its rows are the first query of each head in the group, then the second of each, and so on.
    """

    root: Instruction

    @property
    def op(self) -> Attention:
        assert isinstance(self.root.op, Attention)
        return self.root.op

    @cached_property
    def _grouped_axes(self) -> list[int]:
        return [
            axis
            for axis, length in enumerate(self.root.shape.lens[:-2])
            if not is_open(length) and all(_repeats(x, axis) for x in self.root.inputs[1:3])
        ]

    @cached_property
    def _batch_lens(self) -> list[int]:
        lens = enumerate(self.root.shape.lens[:-2])
        return [1 if axis in self._grouped_axes else length for axis, length in lens]

    @cached_property
    def _group_lens(self) -> list[int]:
        lens = enumerate(self.root.shape.lens[:-2])
        return [length if axis in self._grouped_axes else 1 for axis, length in lens]

    @cached_property
    def batch(self) -> int:
        return math.prod(self._batch_lens)

    @cached_property
    def group(self) -> int:
        return math.prod(self._group_lens)

    @property
    def queries(self) -> int:
        return self.root.shape.lens[-2]

    @cached_property
    def rows(self) -> int:
        return self.queries * self.group

    @property
    def keys(self) -> int:
        return self.root.inputs[1].shape.lens[-2]

    @property
    def width(self) -> int:
        """The length of one row of the values, and so of one row of the result."""
        return self.root.shape.lens[-1]

    @cached_property
    def terms_vary(self) -> list[bool]:
        """For each mask or bias, whether it differs from one query to the next."""
        return [not _repeats(x, x.shape.rank - 2) for x in self.root.inputs[3:]]

    def place(self, batch: Index, row: Index, column: Index) -> Coordinates:
        """Coordinates in the queries, the result, or any other value with a row for each query."""
        query, head = divmod(row, self.group)
        parts = unflatten(batch, self._batch_lens), unflatten(head, self._group_lens)
        return (*map(Index.__add__, *parts), query, column)

    @cached_property
    def q(self) -> Operand:
        q = self.root.inputs[0]
        return Operand(q, self.batch, self.rows, q.shape.lens[-1], self.place)

    @cached_property
    def k(self) -> Operand:
        return Operand(self.root.inputs[1], self.batch, self.keys, self.q.depth, self._key_place)

    @cached_property
    def v(self) -> Operand:
        """A row for each key, like `k`."""
        return Operand(self.root.inputs[2], self.batch, self.keys, self.width, self._key_place)

    @cached_property
    def turned_v(self) -> Operand:
        """With the keys as its depth, as a product with the weights reads it."""

        def place(batch: Index, column: Index, key: Index) -> Coordinates:
            return self._key_place(batch, key, column)

        return Operand(self.v.value, self.batch, self.width, self.keys, place)

    def _key_place(self, batch: Index, key: Index, column: Index) -> Coordinates:
        return (*unflatten(batch, self._batch_lens), key, column)


def _repeats(value: Instruction, axis: int) -> bool:
    """Whether it is a view whose address does not depend on an axis."""
    if (chain := Chain.ending_at(value)) is None or not chain.broadcasts:
        return False
    at = tuple(Index.of(Variable(length)) for length in value.shape.lens)
    return chain.locate(at) == chain.locate((*at[:axis], Index(), *at[axis + 1 :]))
