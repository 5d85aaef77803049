"""The functions of a program that keeps a state, in which that state can stay where it is.

A tensor that grows is stored with its growing axis outermost. Its old rows then never move, and no
kernel needs to know how much room follows them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.dims import Dim, dims_in
from dotfuse.dialects.errors import ShapeError, UnsupportedError
from dotfuse.dialects.ir.builtins import Parameter, Return
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.interface import narrowing
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.ties import Carried, carried_by, empty_lengths, flag_of, ordinary_inputs
from dotfuse.dialects.ops.elementwise import Convert
from dotfuse.dialects.ops.movement import Append, Concat
from dotfuse.dialects.program import Program
from dotfuse.pipelines.passes.caches import lay_out_by_arrival
from dotfuse.pipelines.passes.lengths import settled
from dotfuse.pipelines.pipeline import named_passes


@dataclass(frozen=True)
class Function:
    """A module that takes and gives the carried tensors last, in their stored form."""

    main: Module
    carried: tuple[Carried, ...] = ()


def functions_of(main: Module, *, appends: bool = True) -> list[Function]:
    """The most general first, and then any for special calls: single steps, or an empty state.

    Unless it `appends`, each call writes a growing tensor whole.
    """
    if not carried_by(main):
        return [Function(settled(main.copy(dims=narrowing(main))))]
    general, *first = map(_tidied, _by_flag(main.copy(dims=_named_sums(main))))
    axes = {x.name: _growing_axis(x) for x in _with_unchanged(general)}
    modules = [general, *_single_step(general, axes), *first]
    types = {name: _stored_type(name, modules) for name in axes}
    return [_in_stored_form(module, axes, types, appends) for module in modules]


def _by_flag(main: Module) -> list[Module]:
    """If an input tells it whether the state is empty, a copy for each answer, the empty last."""
    if not (flag := flag_of(main)):
        return [main]
    empty = dims_in(empty_lengths(carried_by(main), ordinary_inputs(main).values()))
    if not empty:
        raise UnsupportedError(f"{flag} chooses by whether the state is empty, but it never grows")
    filled = {empty[0].name: empty[0].within(max(empty[0].min, 1), empty[0].max)}
    unfilled = {dim.name: 0 for dim in empty}
    return [_told(main, True).copy(dims=filled), _told(main, False).copy(dims=unfilled)]


def _told(main: Module, is_filled: bool) -> Module:
    told = main.copy()
    flag = told.get_parameter(flag_of(main))
    assert flag is not None
    told.redirect(flag, told.add_literal(np.full(flag.shape.lens, is_filled)))
    told.remove_instruction(flag)
    return _simplified(settled(told))


def _named_sums(main: Module) -> dict[str, int]:
    """For each dimension with a name such as `past + new`, the sum that the name spells.

    Exporters give a mask's length a dimension of its own, and name it like that.
    """
    dims = {dim.name: dim for dim in main.dims}
    sums = {name: [term.strip() for term in name.split("+")] for name in dims if "+" in name}
    return {
        name: sum(dims[x] for x in terms) for name, terms in sums.items() if {*terms} <= {*dims}
    }


def _simplified(main: Module) -> Module:
    Program(main).apply(named_passes("simplify", "eliminate_common_subexpression"))
    return main


def _tidied(main: Module) -> Module:
    """A copy with no idle view or settled branch between a carried tensor and its `concat`."""
    main = _simplified(main.copy(dims=narrowing(main)))
    lay_out_by_arrival(main)
    return main.copy(dims=narrowing(main))


def _with_unchanged(main: Module) -> list[Carried]:
    """The carried tensors, with those marked that a call leaves as they are.

    Exporters give an empty result for such a tensor.
    """
    results = dict(zip(main.result_names, main.results, strict=True))
    return [
        replace(x, after=x.before, is_written=False)
        if x.after.elements == 0 or results[x.output] is main.get_parameter(x.name)
        else x
        for x in carried_by(main)
    ]


def _growing_axis(tensor: Carried) -> int | None:
    pairs = enumerate(zip(tensor.before.lens, tensor.after.lens, strict=True))
    axes = [i for i, (old, new) in pairs if old != new and {*dims_in([old])} & {*dims_in([new])}]
    if len(axes) > 1:
        raise UnsupportedError(
            f"the state {tensor.name} goes from {tensor.before} to {tensor.after}, and may grow "
            "along one axis only; pin the others, or leave it out of the state"
        )
    return axes[0] if axes else None


def _single_step(main: Module, axes: dict[str, int | None]) -> list[Module]:
    """A copy for calls that add one position, if others add more."""
    gains = (
        x.after.lens[axis] - x.before.lens[axis]
        for x in carried_by(main)
        if (axis := axes[x.name]) is not None
    )
    steps = {gain.name: 1 for gain in gains if isinstance(gain, Dim) and gain.min <= 1}
    try:
        return [_tidied(main.copy(dims=steps))] if steps else []
    except ShapeError:  # The model takes no single step.
        return []


def _stored_type(name: str, modules: Sequence[Module]) -> DType:
    """The narrower float type, if every reader first converts it to that one."""
    parameters = [x for module in modules if (x := module.get_parameter(name))]
    readers = [user for x in parameters for user in x.users if not isinstance(user.op, Return)]
    own, read = parameters[0].shape.dtype, {user.shape.dtype for user in readers}
    returned = (module.result_names[i] for x in parameters for module, i in _returning(x))
    stays = {x.output for x in carried_by(modules[0]) if x.name == name}.issuperset(returned)
    if stays and len(read) == 1 and all(isinstance(user.op, Convert) for user in readers):
        (dtype,) = read
        return dtype if own.is_float and dtype.is_float and dtype.size < own.size else own
    return own


def _returning(value: Instruction) -> list[tuple[Module, int]]:
    assert value.module is not None
    return [(value.module, i) for i, x in enumerate(value.module.results) if x is value]


def _in_stored_form(
    old: Module, axes: dict[str, int | None], types: dict[str, DType], appends: bool
) -> Function:
    main = Module(old.name)
    main.requirements, main.remarks = dict(old.requirements), list(old.remarks)
    results = dict(zip(old.result_names, old.results, strict=True))
    carried = [
        replace(
            x,
            before=x.before.with_dtype(types[x.name]),
            after=x.after.with_dtype(types[x.name]),
            axis=axes[x.name],
        )
        for x in _with_unchanged(old)
    ]
    shapes = ordinary_inputs(old) | {x.name: x.stored(x.before) for x in carried}
    inputs = {name: main.add_parameter(name, shape) for name, shape in shapes.items()}
    tied, stored = {x.name: x for x in carried}, {x.name: inputs[x.name] for x in carried}
    joins = {join: x for x in carried if appends and (join := _join_of(x, results[x.output]))}
    values: dict[Instruction, Instruction] = {}
    for value in old:
        build, operands = Builder(main, origin=value.origin), [values[x] for x in value.inputs]
        if isinstance(value.op, Parameter):
            values[value] = inputs[name := value.op.parameter]
            if name in tied:
                restored = _restored(build, tied[name], inputs[name])
                values[value] = build.convert(restored, value.shape.dtype)
        elif (x := joins.get(value)) is not None:
            added = operands[1] if len(operands) == 2 else build(value.op, *operands[1:])
            stored[x.name] = build(Append(), inputs[x.name], build.transpose(added, x.stored_order))
            values[value] = _restored(build, x, stored[x.name])
        elif not isinstance(value.op, Return):
            values[value] = build(value.op, *operands, modules=value.modules)
    for position, x in enumerate(carried):
        result = values[results.pop(x.output)]
        if x.is_written and x not in joins.values():
            build = Builder(main, origin=result.origin)
            stored[x.name] = build.transpose(build.convert(result, x.after.dtype), x.stored_order)
            carried[position] = replace(x, is_copied=x.axis is not None and x.before.elements != 0)
    names = (*results, *(x.output for x in carried))
    returned = Return(names, ("",) * len(results) + tuple(tied))
    main.add_instruction(returned, *(values[x] for x in results.values()), *stored.values())
    return Function(main, tuple(carried))


def _join_of(tensor: Carried, result: Instruction) -> Instruction | None:
    """The `concat` of the tensor and its new rows, if the result is that."""
    join = result.inputs[0] if isinstance(result.op, Convert) else result
    if not isinstance(join.op, Concat) or join.shape.axis(join.op.axis) != tensor.axis:
        return None
    past = join.inputs[0].inputs[0] if isinstance(join.inputs[0].op, Convert) else join.inputs[0]
    is_own = isinstance(past.op, Parameter) and past.op.parameter == tensor.name
    return join if is_own and join.shape.dtype is tensor.before.dtype else None


def _restored(build: Builder, tensor: Carried, stored: Instruction) -> Instruction:
    order = tensor.stored_order
    return build.transpose(stored, [order.index(axis) for axis in range(len(order))])
