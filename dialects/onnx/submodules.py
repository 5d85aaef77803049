"""Building `if` and `loop` instructions from code that freely uses the values around it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

from dotfuse.dialects.dims import MAX_LENGTH, dims_in, highest, lowest, maximum, possibly, typical
from dotfuse.dialects.ir.builtins import Parameter, Return
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module, parameter_name
from dotfuse.dialects.ir.operator import dims_of, require
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.onnx.entries import Unknown, as_length
from dotfuse.dialects.onnx.node import Node, Tensor, Value, supported
from dotfuse.dialects.ops.nested import Loop, differences

MAX_UNROLLED = 32
"""The passes do more for straight code than for a loop, so short ones are unrolled."""
_MAX_STACKED = 2**31
"""The most elements that are set aside for what a loop emits. A larger stack grows as it goes."""


class Step(NamedTuple):
    """What one iteration gives: the next state, values to stack, and whether to go on."""

    state: Sequence[Tensor]
    emitted: Sequence[Tensor] = ()
    again: Tensor | None = None


class Repeated(NamedTuple):
    state: list[Tensor]
    stacks: list[Tensor]
    loop: Instruction | None
    """None if it was unrolled."""


_Stepper: TypeAlias = Callable[[Node, Tensor, list[Tensor]], Step]


def tensors(values: Sequence[Value], where: str) -> list[Tensor]:
    found = [x for x in values if isinstance(x, Instruction)]
    supported(len(found) == len(values), f"{where} must be tensors")
    return found


def remove_unused(module: Module) -> None:
    for instruction in reversed(module):
        if not instruction.is_used and not isinstance(instruction.op, Parameter | Return):
            module.remove_instruction(instruction)


@contextmanager
def branches(node: Node) -> Iterator[tuple[Node, Node]]:
    """Builders for the two branches of an `if`. Call `choose` inside."""
    with _submodule(node, "then") as if_true, _submodule(node, "else") as if_false:
        yield if_true, if_false


def choose(
    node: Node, condition: Tensor, arms: Sequence[Node], results: Sequence[Sequence[Tensor]]
) -> list[Tensor]:
    """The results of one of two `branches`. Each pair of lengths that differ is a new dimension."""
    for arm, own, others in zip(arms, results, results[::-1], strict=True):
        pairs = zip(own, others, strict=True)
        arm.module.add_return([_with_rank_of(arm, x, other.shape) for x, other in pairs])
    modules = [arm.module for arm in arms]
    yes, no = (module.get_output_shapes() for module in modules)
    supported(_outlines(yes) == _outlines(no), f"one branch gives {yes} and the other {no}")
    captured = _close(node, modules, 0)
    lengths = [
        node.new_dim(max(map(highest, pair)), max(map(typical, pair)), _least(pair))
        for pair in differences(modules)
    ]
    flag = node.reshape(condition, ())
    return node.unpack(node("if", flag, *captured, modules=modules, lengths=lengths))


def _least(lengths: Sequence[int]) -> int:
    return max(min(map(lowest, lengths)), 0)


def _with_rank_of(node: Node, x: Tensor, other: Shape) -> Tensor:
    """Exporters write an absent value as an empty vector, whatever its rank should be."""
    is_absent = x.shape.lens == (0,) and other.rank > 1
    return node.full([0] * other.rank, 0, x.shape.dtype) if is_absent else x


def _outlines(shapes: Sequence[Shape]) -> list[tuple[DType, int]]:
    return [(shape.dtype, shape.rank) for shape in shapes]


def repeat(
    node: Node,
    count: Tensor | int | None,
    state: Sequence[Tensor],
    step: _Stepper,
    condition: Tensor | None = None,
) -> Repeated:
    """Calls `step(node, index, state)` at most `count` times, while the condition holds.

    What it emits is stacked. The state may change its lengths from one trip to the next.
    """
    if isinstance(count, int) and 0 < count <= MAX_UNROLLED and condition is None:
        rows = []
        for index in range(count):
            state, emitted, _ = step(node, node.constant(index), list(state))
            rows.append(emitted)
        stacks = [node.stack(column, 0) for column in zip(*rows, strict=True)]
        return Repeated(list(state), stacks, None)
    shapes, lengths = [x.shape.standard() for x in state], list[int]()
    while True:  # Each round finds more axes that change, so this ends.
        with _submodule(node, "body") as body:
            counter = _parameter(body, 0, Shape(DType.I64))
            carried = [_parameter(body, 1 + i, shape) for i, shape in enumerate(shapes)]
            done = step(body, counter, carried)
            given = [x.shape.standard() for x in done.state]
            complaint = f"its state changes type or rank, from {shapes} to {given}"
            supported(_outlines(shapes) == _outlines(given), complaint)
            looser = _loosened(node, [x.shape for x in state], shapes, given, lengths)
            if looser is None:
                return _Loop(node, body, count, state, lengths).finish(counter, done, condition)
            _discard(body)
        shapes, lengths = looser


def _loosened(
    node: Node,
    initial: Sequence[Shape],
    taken: Sequence[Shape],
    given: Sequence[Shape],
    lengths: Sequence[int],
) -> tuple[list[Shape], list[int]] | None:
    """Shapes for a loop's state and their new dimensions, unless those taken fit what is given.

    Axes share a dimension for as long as they start alike and change alike.
    """
    courses = [
        list(zip(a.lens, b.lens, c.lens, strict=True))
        for a, b, c in zip(initial, taken, given, strict=True)
    ]
    changing = {(a, b, c): None for axes in courses for a, b, c in axes if b != c or b in lengths}
    if len(changing) == len(lengths):
        return None
    node.constants.measures.forget(dims_in(lengths))
    dims = {course: node.new_dim() for course in changing}
    pairs = zip(taken, courses, strict=True)
    shapes = [x.with_lens(dims.get(course, course[1]) for course in axes) for x, axes in pairs]
    return shapes, list(dims.values())


class _Loop:
    """A `loop` under construction. It carries a counter, the state, then what the stacks need."""

    def __init__(
        self,
        node: Node,
        body: Node,
        count: Tensor | int | None,
        state: Sequence[Tensor],
        lengths: Sequence[int],
    ) -> None:
        self._node, self._body, self._count = node, body, count
        self._initial, self._lengths = [node.constant(0), *state], list(lengths)
        self._given: list[Tensor] = []
        self._trips: int | None = None
        """The length of the stacks that grow by a row in each trip."""

    def finish(self, counter: Tensor, step: Step, condition: Tensor | None) -> Repeated:
        node, body = self._node, self._body
        may_stop = step.again is not None or bool(condition and not node.is_always(condition, True))
        self._given = [body.add(counter, 1), *step.state]
        readers = [self._stack(x, counter, may_stop) for x in step.emitted]
        body.module.add_return([self._goes_on(body, self._given[0], step.again), *self._given])
        captured = _close(node, [body.module], len(self._initial))
        first = self._goes_on(node, self._initial[0], condition)
        op = Loop(len(self._initial), tuple(self._lengths), None if may_stop else self._promise())
        loop = node(op, first, *self._initial, *captured, modules=[body.module])
        final = node.unpack(loop)
        return Repeated(final[1 : 1 + len(step.state)], [read(final) for read in readers], loop)

    def _promise(self) -> int | None:
        """The trip count, if it is a length that a plan can compute."""
        count, constants = self._count, self._node.constants
        if isinstance(count, Instruction):
            if not constants.is_free_of_data(count):
                return None
            entry = constants.entries(count, "trip count").item()
            count = None if isinstance(entry, Unknown) else as_length(entry)
        return None if count is None or highest(count) > MAX_LENGTH else maximum(count, 0)

    def _goes_on(self, build: Node, index: Tensor, wish: Tensor | None) -> Tensor:
        count = self._count
        limit = build.reshape(count, ()) if isinstance(count, Instruction) else count
        wishes = [build.reshape(wish, ())] if wish else []
        limits = [] if limit is None else [build.less(index, limit)]
        return build.both(*wishes, *limits)

    def _stack(
        self, x: Tensor, counter: Tensor, may_stop: bool
    ) -> Callable[[list[Tensor]], Tensor]:
        """Carries a stack of a value. It gives what finds that among the loop's results."""
        node, body, shape, position = self._node, self._body, x.shape, len(self._given)
        if {*self._lengths, *body.module.measured_dims}.intersection(shape.dims):
            return self._stack_of_unknown_shape(x)
        if (rows := self._room_for(shape)) is None:
            self._trips = self._new_length() if self._trips is None else self._trips
            stack = self._carry(node.full([0, *shape.lens], 0, shape.dtype), self._trips)
            self._given.append(body.concat([stack, body.unsqueeze(x, 0)], 0))
            return lambda final: final[position]
        stack = self._carry(node.full([maximum(rows, 1), *shape.lens], 0, shape.dtype))
        self._given.append(body("scatter", stack, body.reshape(counter, [1]), body.unsqueeze(x, 0)))
        return lambda final: node.leading(
            final[position], node.counted(final[0], rows) if may_stop else rows
        )

    def _stack_of_unknown_shape(self, x: Tensor) -> Callable[[list[Tensor]], Tensor]:
        """Every trip must give the same shape, so that of the last is measured afterwards."""
        node, body, position = self._node, self._body, len(self._given)
        inner = {*self._lengths, *body.module.measured_dims}
        lens = [None if inner.intersection(dims_in([n])) else n for n in x.shape.lens]
        unknown = [n for n, known in zip(x.shape.lens, lens, strict=True) if known is None]
        flat = self._carry(node.full([0], 0, x.shape.dtype), self._new_length())
        self._carry(node.full([len(unknown)], 0, DType.I64))
        self._given += [body.concat([flat, body.regroup(x, 0, x.shape.rank)], 0)]
        self._given += [body.constant(unknown)]

        def read(final: list[Tensor]) -> Tensor:
            trips, *found = node.lengths(final[0], final[position + 1])
            row = [found.pop(0) if n is None else n for n in lens]
            return node.reshape(final[position], [trips, *row])

        return read

    def _room_for(self, row: Shape) -> int | None:
        """How many rows to set aside, if the trip count says so before the loop."""
        count, constants = self._count, self._node.constants
        if count is None or (
            isinstance(count, Instruction) and not constants.is_free_of_data(count)
        ):
            return None
        rows = maximum(self._node.integer(count, "trip count"), 0)
        if not possibly(fits := rows * row.elements < _MAX_STACKED) or lowest(rows) >= _MAX_STACKED:
            return None
        require(fits, "it stacks too many results")
        return rows

    def _new_length(self) -> int:
        self._lengths.append(self._node.new_dim())
        return self._lengths[-1]

    def _carry(self, initial: Tensor, rows: int | None = None) -> Tensor:
        """The parameter for one more carried value. `rows` is its first length, if that changes."""
        shape = initial.shape
        self._initial.append(initial)
        lens = shape.lens if rows is None else [rows, *shape.lens[1:]]
        return _parameter(self._body, len(self._initial) - 1, shape.with_lens(lens))


def row_of(node: Node, x: Tensor, index: Tensor) -> Tensor:
    """`x[index]`, which in an unrolled loop is a view."""
    known = index in node.constants
    return node.take(x, 0, node.known(index, "index") if known else node.convert(index, DType.I32))


def _parameter(node: Node, position: int, shape: Shape) -> Tensor:
    return node(Parameter(parameter_name("x", position), shape))


@contextmanager
def _submodule(node: Node, role: str) -> Iterator[Node]:
    """A builder for a new module. If building fails, the module is discarded."""
    inner = node.within(Module(f"{node.module.name}:{role}{len(node.module)}"))
    try:
        yield inner
    except Exception:
        _discard(inner)
        raise


def _discard(node: Node) -> None:
    """Its module lets go of the outer values, and of the names of its dimensions."""
    node.constants.measures.forget(node.module.measured_dims)
    for instruction in reversed(node.module):
        if not isinstance(instruction.op, Parameter):
            node.module.remove_instruction(instruction)


def _close(node: Node, modules: Sequence[Module], first: int) -> list[Tensor]:
    """Makes the outer values that the modules use into parameters, from position `first` on.

    Constants are copied in instead, so that passes and kernels still see them as constants.
    """
    for module in modules:
        remove_unused(module)
    outer = {x: None for m in modules for user in m for x in user.inputs if x.module is not m}
    captured = [x for x in outer if x not in node.constants]
    for module in modules:
        users, inner = list(module), node.within(module)
        inner.before = next(user for user in users if not isinstance(user.op, Parameter))
        own = {x: _parameter(inner, first + i, x.shape) for i, x in enumerate(captured)}
        _copy_constants(inner, [x for x in outer if x in node.constants], own)
        for user in users:
            if any(x in own for x in user.inputs):
                user.replace(user.op, *(own.get(x, x) for x in user.inputs))
        remove_unused(module)
    return captured


def _copy_constants(node: Node, constants: Sequence[Tensor], copies: dict[Tensor, Tensor]) -> None:
    """One that was picked out of a tensor that is only partly known becomes a literal."""
    pending = list(reversed(constants))
    while pending:
        if (x := pending.pop()) in copies:
            continue
        if dims_of(x.op) or not all(operand in node.constants for operand in x.inputs):
            copies[x] = node.folded(x)
        elif missing := [operand for operand in x.inputs if operand not in copies]:
            pending += [x, *reversed(missing)]
            continue
        else:
            copies[x] = node(x.op, *(copies[operand] for operand in x.inputs))
        copies[x].origin = x.origin
