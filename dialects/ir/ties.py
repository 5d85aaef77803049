"""Results that are fed back as inputs, and what they hold before the first call."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from dotfuse.dialects.dims import dims_in, is_open
from dotfuse.dialects.dims.binding import Binder
from dotfuse.dialects.errors import InputError
from dotfuse.dialects.ir.builtins import Return
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.shape import Shape

Lens = tuple[int, ...]


@dataclass(frozen=True)
class Carried:
    """A tensor that one call gives and the next takes. Its shapes have the model's own order."""

    name: str
    """The name of the input that takes it."""
    output: str
    before: Shape
    after: Shape
    axis: int | None = None
    """The axis along which it grows. It is stored outermost, so that new rows go at the end."""
    is_written: bool = True
    is_copied: bool = False
    """Whether it grows, but each call has to write all of it."""

    def stored(self, shape: Shape) -> Shape:
        return shape.with_lens(shape.lens[axis] for axis in self.stored_order)

    @property
    def stored_order(self) -> list[int]:
        return sorted(range(self.before.rank), key=lambda axis: axis != self.axis)


def carried_by(main: Module) -> list[Carried]:
    """The ties as they are marked, in the inputs' order, with nothing worked out about them."""
    if not (isinstance(main.last.op, Return) and main.last.op.state):
        return []
    results = zip(main.last.op.state, main.result_names, main.get_output_shapes(), strict=True)
    tied = {name: (output, shape) for name, output, shape in results if name}
    shapes = main.get_parameter_shapes()
    if unknown := [name for name in tied if name not in shapes]:
        raise InputError(f"the state '{unknown[0]}' is no input of the program")
    return [
        Carried(name, tied[name][0], shape.standard(), tied[name][1])
        for name, shape in shapes.items()
        if name in tied
    ]


def flag_of(main: Module) -> str:
    """The input that tells the program whether its state holds anything, if one does."""
    return main.last.op.flag if isinstance(main.last.op, Return) else ""


def ordinary_inputs(main: Module) -> dict[str, Shape]:
    """The inputs that a caller gives, which leaves out the state and its flag."""
    hidden = {flag_of(main), *(x.name for x in carried_by(main))}
    return {name: x for name, x in main.get_parameter_shapes().items() if name not in hidden}


def empty_lengths(carried: Sequence[Carried], inputs: Collection[Shape]) -> list[int]:
    """The open lengths that start at 0: those that a call changes, and that no input gives."""
    given = {length for shape in inputs for length in shape.lens}
    pairs = (pair for x in carried for pair in zip(x.before.lens, x.after.lens, strict=True))
    return list({n: None for n, after in pairs if is_open(n) and n != after and n not in given})


def first_lens(
    carried: Sequence[Carried],
    inputs: Mapping[str, Shape],
    given: Mapping[str, Sequence[int]],
    capacity: int | None,
) -> list[Lens]:
    """The lengths of each tensor of an empty state, for a call on inputs of the given lengths.

    A dimension that nothing else decides, such as the length of a static cache, is the capacity.
    """
    known = dict.fromkeys(empty_lengths(carried, inputs.values()), 0)
    decided = dims_in([*known, *(n for shape in inputs.values() for n in shape.lens)])
    for tensor in carried:
        for dim in (dim for dim in tensor.before.dims if dim not in decided):
            if capacity is None:
                raise InputError(
                    f"nothing gives the size of {dim} in the state {tensor.name}; pin it, or give "
                    "new_state a capacity"
                )
            known[dim] = capacity
    name = f"{carried[0].name}, which starts empty,"
    lens = {**{name: shape.lens for name, shape in inputs.items()}, name: tuple(known)}
    binder = Binder(lens, dims_in([*decided, *known]))
    sizes = binder.bind({**given, name: tuple(known.values())})
    return [sizes.of(tensor.before.lens) for tensor in carried]
