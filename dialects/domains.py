"""Which values a program's parameters may take, found by following each use back to them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from dotfuse.dialects.dims import dims_in, lowest, maximum, minimum
from dotfuse.dialects.indices import index_use
from dotfuse.dialects.ir.builtins import Parameter
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.ops.movement import Iota


def safe_index_limits(module: Module) -> dict[str, int]:
    """For each integer parameter that feeds an index, an n for which 0 <= value < n is valid.

    If n would depend on the data, this is the least that it can be.
    """
    measured = set(module.measured_dims)
    return {
        found.op.parameter: limit if measured.isdisjoint(dims_in([limit])) else lowest(limit)
        for found, limit in _limits(module, None).items()
        if isinstance(found.op, Parameter)
    }


def positive_parameters(module: Module) -> set[str]:
    """The parameters that reach a square root, a logarithm or a scale through views alone."""
    positive: set[Instruction] = set()
    for instruction in reversed(module):
        if (position := instruction.op.positive_input()) is not None:
            positive.add(instruction.inputs[position])
        keeps_signs = instruction.op.has(Trait.KEEPS_VALUES | Trait.VIEW)
        if instruction in positive and (keeps_signs or instruction.name == "convert"):
            positive.update(instruction.inputs)
    return {found.op.parameter for found in positive if isinstance(found.op, Parameter)}


def _limits(module: Module, of_results: int | None) -> dict[Instruction, int]:
    limits = {} if of_results is None else dict.fromkeys(module.results, of_results)
    for instruction in reversed(module):
        for value, limit in _demands(instruction, limits.get(instruction)):
            if value.shape.dtype.is_integer or value.shape.is_tuple:
                limits[value] = maximum(1, minimum(limit, limits.get(value, limit)))
    return limits


def _demands(user: Instruction, limit: int | None) -> Iterator[tuple[Instruction, int]]:
    """What an instruction asks of its inputs, for itself and so that its result meets a limit."""
    if (use := index_use(user)) is not None:
        yield use.indices, use.valid.stop
    for module in user.modules:
        inner = _limits(module, limit)
        pairs = zip(user.inputs[::-1], module.bound_parameters[::-1], strict=False)
        yield from ((value, inner[parameter]) for value, parameter in pairs if parameter in inner)
    if limit is not None and not user.modules:
        sources = user.inputs[:1] if user.name == "gather" else user.inputs
        yield from ((value, _safe_input_limit(user, sources, limit)) for value in sources)


def _safe_input_limit(user: Instruction, inputs: Sequence[Instruction], limit: int) -> int:
    if user.op.has(Trait.KEEPS_VALUES | Trait.KEEPS_RANGE):
        return limit
    if user.name in ("add", "mul"):
        largest = next((n for n in map(_largest, inputs) if n is not None), None)
        if largest is not None:
            return limit - largest if user.name == "add" else (limit - 1) // maximum(1, largest) + 1
        if user.name == "add":
            return (limit + 1) // 2
    return 1


def _largest(value: Instruction) -> int | None:
    """The largest element of a literal or an iota, seen through views."""
    while value.op.output_alias() == 0:
        value = value.inputs[0]
    if isinstance(value.op, Iota):
        return value.op.start + value.op.length - 1
    return int(value.literal.max()) if value.literal is not None and value.literal.size else None
