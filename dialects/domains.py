"""Which values a program's parameters may take, found by following each use back to them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dotfuse.dialects.ir.builtins import Parameter
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.traits import Trait


class _Limit(NamedTuple):
    safe: int
    """Values from 0 up to, but not including, this one cause no error."""
    certain: int | None
    """If known, any value outside [-certain, certain) causes one."""


def safe_index_limits(module: Module) -> dict[str, int]:
    """For each integer parameter that feeds an index, an n for which 0 <= value < n is valid."""
    return {name: limit.safe for name, limit in _parameter_limits(module).items()}


def index_limits(module: Module) -> dict[str, int]:
    """For each parameter that is itself an index, an n for which -n <= value < n is required."""
    limits = _parameter_limits(module)
    return {name: limit.certain for name, limit in limits.items() if limit.certain is not None}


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


def _parameter_limits(module: Module) -> dict[str, _Limit]:
    return {
        found.op.parameter: limit
        for found, limit in _limits(module, None).items()
        if isinstance(found.op, Parameter)
    }


def _limits(module: Module, of_results: _Limit | None) -> dict[Instruction, _Limit]:
    limits = {} if of_results is None else dict.fromkeys(module.results, of_results)
    for instruction in reversed(module):
        for value, limit in _demands(instruction, limits.get(instruction)):
            if value.shape.dtype.is_integer or value.shape.is_tuple:
                other = limits.get(value, limit)
                known = [n for n in (limit.certain, other.certain) if n is not None]
                safe = max(1, min(limit.safe, other.safe))
                limits[value] = _Limit(safe, min(known, default=None))
    return limits


def _demands(user: Instruction, limit: _Limit | None) -> Iterator[tuple[Instruction, _Limit]]:
    """What an instruction asks of its inputs, for itself and so that its result meets a limit."""
    name, inputs = user.name, user.inputs
    if name in ("gather", "scatter"):
        length = inputs[0].shape.lens[user.op.attributes().get("axis", 0)]
        yield inputs[1], _Limit(length, length if user.shape.elements else None)
    if user.modules:
        yield from _demands_of_submodules(user, limit)
    elif limit is not None and user.op.has(Trait.KEEPS_VALUES):
        yield from ((value, limit) for value in inputs)
    elif limit is not None:
        sources = inputs[:1] if name == "gather" else inputs
        safe = _safe_input_limit(user, sources, limit.safe)
        widens = name == "convert" and user.shape.dtype.size >= inputs[0].shape.dtype.size
        exact = widens and user.shape.dtype.is_unsigned == inputs[0].shape.dtype.is_unsigned
        yield from ((value, _Limit(safe, limit.certain if exact else None)) for value in sources)


def _demands_of_submodules(
    user: Instruction, limit: _Limit | None
) -> Iterator[tuple[Instruction, _Limit]]:
    always_runs = user.name in ("mlir_op", "pointwise") and not user.shape.is_tuple
    for module in user.modules:
        limits = _limits(module, limit)
        for value, parameter in zip(user.inputs[::-1], module.bound_parameters[::-1], strict=False):
            if (found := limits.get(parameter)) is not None:
                yield value, found if always_runs else _Limit(found.safe, None)


def _safe_input_limit(user: Instruction, inputs: Sequence[Instruction], limit: int) -> int:
    if user.op.has(Trait.KEEPS_RANGE):
        return limit
    if user.name in ("add", "mul"):
        constants = [value for value in map(_constant, inputs) if value is not None and value.size]
        if constants:
            largest = int(constants[0].max())
            return limit - largest if user.name == "add" else (limit - 1) // max(1, largest) + 1
        if user.name == "add":
            return (limit + 1) // 2
    return 1


def _constant(value: Instruction) -> Array | None:
    while value.op.output_alias() == 0:
        value = value.inputs[0]
    return value.literal
