"""Asking for the parts of IR in the form that a plan needs."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise

from iree.compiler import ir


class Irregular(Exception):
    """The IR has another form, so the function gets no plan."""


def operations(block: ir.Block) -> list[ir.Operation]:
    return [view.operation for view in block]


def only_block(function: ir.Operation) -> ir.Block:
    if len(function.regions[0].blocks) != 1:
        raise Irregular
    return function.regions[0].blocks[0]


def is_result_of(value: ir.Value, name: str) -> bool:
    return not isinstance(value.owner, ir.Block) and value.owner.operation.name == name


def source(value: ir.Value, name: str) -> ir.Operation:
    if not is_result_of(value, name):
        raise Irregular
    return value.owner.operation


def integer(value: ir.Value) -> int:
    return int(source(value, "arith.constant").attributes["value"].value)


def text(op: ir.Operation, attribute: str) -> str:
    return str(op.attributes[attribute].value)


def split(values: Sequence[ir.Value], lengths: Sequence[int]) -> list[list[ir.Value]]:
    return [list(values[start:end]) for start, end in pairwise(accumulate(lengths, initial=0))]
