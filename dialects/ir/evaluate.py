"""The reference evaluator: it defines what every target must compute."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import starmap
from typing import Any, TypeAlias

import numpy as np

from dotfuse.dialects.dims import Dim, Sizes
from dotfuse.dialects.dims.binding import check_requirements, out_of_range
from dotfuse.dialects.dims.requirements import Requirement, Requirements, needer
from dotfuse.dialects.errors import InputError
from dotfuse.dialects.ir.builtins import Parameter
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.interface import Checks, binder_of, checks_of
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.operator import Measuring, signature_of, with_dims
from dotfuse.dialects.ir.shape import Shape

Observer: TypeAlias = Callable[[Instruction, Any], None]


_SIZES = ContextVar("sizes", default=Sizes())  # noqa: B039


def evaluate(
    module: Module,
    arguments: Mapping[str, Array],
    context: object = None,
    observe: Observer | None = None,
) -> list[Array]:
    """Runs a module on arguments that fit its parameters. Values are freed after their last use.

    The arguments give each open dimension its size. `observe` sees each instruction of this module
    with its value.
    """
    sizes = Sizes()
    if module.dims:
        sizes = binder_of(module).bind({name: x.shape for name, x in arguments.items()})
    with at_sizes(sizes):
        return _run(module, arguments, context, observe)


@contextmanager
def at_sizes(sizes: Sizes) -> Iterator[None]:
    """Inside, `call` and `compute` give open dimensions these sizes."""
    token = _SIZES.set(sizes)
    try:
        yield
    finally:
        _SIZES.reset(token)


class _OutOfRangeError(Exception):
    """`compute` reports it, since that knows the instruction. It holds a dimension and a size."""


def current_sizes() -> Sizes:
    return _SIZES.get()


def assign(measured: Mapping[Dim, int]) -> None:
    """Gives measured dimensions their sizes from now on. Their definer's `compute` calls it."""
    for dim, size in measured.items():
        if not dim.min <= size <= dim.max:
            raise _OutOfRangeError(dim, size)
    _SIZES.set(Sizes(_SIZES.get().by_name | {dim.name: n for dim, n in measured.items()}))


def _run(
    module: Module, arguments: Mapping[str, Array], context: object, observe: Observer | None
) -> list[Array]:
    values: dict[Instruction, Any] = {}
    waiting: dict[Instruction, int] = {}
    value: Any = ()
    checks: Checks = checks_of(module) if module.measures else {None: module.requirements}
    _check(checks[None])
    for instruction in module:
        if isinstance(instruction.op, Parameter):
            value = arguments[instruction.op.parameter]
        else:
            if module.measures:
                _check_room(module, instruction)
            value = compute(instruction, [values[x] for x in instruction.inputs], context)
        if instruction in checks:
            _check(checks[instruction])
        if observe is not None:
            observe(instruction, value)
        if instruction.user_count:
            values[instruction], waiting[instruction] = value, instruction.user_count
        for used in set(instruction.inputs):
            waiting[used] -= 1
            if not waiting[used]:
                del values[used]
    return list(value) if isinstance(value, tuple) else [value]


def _check(requirements: Requirements) -> None:
    check_requirements(starmap(Requirement, requirements.items()), _SIZES.get())


def _check_room(module: Module, instruction: Instruction) -> None:
    """A length from data may be any size, and a system that overcommits would kill the process."""
    shape, sizes = instruction.shape, _SIZES.get()
    is_new = not any(x.shape.is_tuple for x in (instruction, *instruction.inputs))
    definers = module.definers_of(shape.dims) if is_new else []
    if definers and sizes[shape.bytes] > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        last = max(definers, key=lambda definer: definer.position)
        raise InputError(
            f"{needer(last.origin)} computed a length for which a tensor of "
            f"{list(sizes.of(shape.lens))} does not fit in memory"
        )


def call(module: Module, inputs: Sequence[Array], context: object = None) -> list[Array]:
    """Runs a submodule on the inputs of the instruction that holds it."""
    names = sorted(module.get_parameter_shapes())
    return _run(module, dict(zip(names, inputs, strict=True)), context, None)


def compute(instruction: Instruction, inputs: Sequence[Any], context: object = None) -> Any:
    """One instruction's value, rounded to its declared type."""
    op = instruction.op
    op = op if isinstance(op, Measuring) else with_dims(op, _SIZES.get().by_name)
    offered = {"modules": instruction.modules, "context": context}
    extras = {keyword: offered[keyword] for keyword in signature_of(type(op).compute)[2]}
    with np.errstate(all="ignore"):
        try:
            return _rounded(op.compute(*inputs, **extras), instruction.shape)
        except IndexError as error:
            raise InputError(f"{instruction.describe()}: {error}") from error
        except _OutOfRangeError as error:
            dim, size = error.args
            raise out_of_range(dim, size, instruction.origin) from None


def _rounded(value: Any, shape: Shape) -> Any:
    if shape.is_tuple:
        return tuple(map(_rounded, value, shape.parts))
    return np.asarray(value).astype(shape.dtype.numpy, copy=False)
