"""Copies of a dot's operands in whole words, for those whose lines in memory are not.

A loader would gather such an operand piece by piece, and do so again for every tile that reads it.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.dims import ceil_div, highest, is_open, typical
from dotfuse.dialects.ir.builtins import Parameter
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.ops.linear import Convolution
from dotfuse.lowering import scalar
from dotfuse.lowering.kernels import vectors
from dotfuse.lowering.kernels.bindings import Tensor
from dotfuse.lowering.kernels.index import Index, Variable, flatten, guards, lane_index, unflatten
from dotfuse.lowering.kernels.job import Job
from dotfuse.lowering.kernels.limits import THIN_ROWS
from dotfuse.lowering.kernels.maps import each_item
from dotfuse.lowering.kernels.problem import Operand, Product, matrix_operand
from dotfuse.lowering.kernels.views import Chain

# From these sizes on, a copy repays its time on Hopper.
LEAST_WORK = 1 << 25
LEAST_DEPTH = 256
LEAST_READERS = 128
"""The rows of the other operand, each of which meets every element of this one."""
_MOST_ELEMENTS = 1 << 28
_LANES = 4
_SECTOR = 32


class Copy(NamedTuple):
    source: Operand
    copy: Operand
    """Its lines run along the depth, and end in zeros."""


def aligned(
    product: Product, constants: Collection[Instruction], device: Device
) -> tuple[Product, list[Copy]]:
    """The product as its tiles are to read it, and the copies that must be made for that."""
    a, b = product.a, product.b
    if isinstance(product.root.op, Convolution) or is_open(a.depth) or a.depth < LEAST_DEPTH:
        return product, []
    if typical(math.prod(product.lengths)) < LEAST_WORK or typical(a.rows) <= THIN_ROWS:
        return product, []
    copies: list[Copy] = []

    def as_read(operand: Operand, other: Operand) -> Operand:
        is_reread = typical(other.rows) >= LEAST_READERS
        if not (is_reread and _is_ragged(operand, constants) and _has_room(operand, device)):
            return operand
        copies.append(Copy(operand, _copy_of(operand)))
        return copies[-1].copy

    tiled = replace(product, a=as_read(a, b), b=as_read(b, a))
    return (tiled if copies else product), copies


def make_copies(job: Job, copies: list[Copy]) -> Job:
    """Adds their launches, and gives a job that can read them."""
    for source, copy in copies:
        stored = Tensor(copy.value.shape)
        _emit_copy(job, source, stored)
        job = replace(job, sources={**job.sources, copy.value: stored})
    return job


def _is_ragged(operand: Operand, constants: Collection[Instruction]) -> bool:
    chain = Chain.ending_at(operand.value)
    if chain is None or chain.broadcasts or operand.is_constant(constants):
        return False
    is_copyable = any(operand.is_copyable(along_depth) for along_depth in (True, False))
    return operand.dtype.bits in (8, 16) and not is_copyable


def _has_room(operand: Operand, device: Device) -> bool:
    """A copy may pass the limit on a tensor's size a little, which AMD's checked loads forbid."""
    size = highest if device.can(Ability.AMDGPU) else typical
    return size(operand.value.shape.elements) <= _MOST_ELEMENTS


def _copy_of(operand: Operand) -> Operand:
    per_sector = _SECTOR // operand.dtype.size
    lens = operand.batch, operand.rows, ceil_div(operand.depth, per_sector) * per_sector
    stored = Instruction(Parameter("aligned", Shape(operand.dtype, lens)))
    return matrix_operand(stored, depth_is_last=True)


def _emit_copy(job: Job, source: Operand, stored: Tensor) -> None:
    """If the source lies the other way, neighbouring threads fill a sector of each of some rows."""
    batches, rows, depth = stored.shape.lens
    across = (depth if _runs_along_depth(source) else _SECTOR // source.dtype.size) // _LANES
    items = batches, depth // (_LANES * across), rows, across
    with job.kernel("aligning") as elements, each_item(elements.kernel, math.prod(items)) as item:
        batch, stretch, row, vector = unflatten(item, items)
        k = (stretch * across + vector) * _LANES + lane_index(_LANES)
        at = source.place(batch, row, k)
        value = elements.value_or(source.value, at, 0, *guards(k, source.depth))
        elements.bindings.writing(stored).store(
            flatten((batch, row, k), stored.shape.lens),
            scalar.narrow(vectors.spread(value, _LANES), source.dtype),
        )


def _runs_along_depth(operand: Operand) -> bool:
    chain, k = Chain.ending_at(operand.value), Index.of(Variable(operand.depth))
    assert chain is not None
    offset, _ = chain.locate(operand.place(Index(), Index(), k))
    return list(map(offset.terms.get, k.terms)) == [1]
