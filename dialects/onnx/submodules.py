"""Building `if` and `loop` instructions from code that freely uses the values around it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from dotfuse.dialects.dims import maximum, possibly
from dotfuse.dialects.ir.builtins import Parameter, Return
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module, parameter_name
from dotfuse.dialects.ir.operator import require
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.ir.structure import dependency_order
from dotfuse.dialects.onnx.lengths import are_same
from dotfuse.dialects.onnx.node import Node, Tensor, Value, supported

MAX_UNROLLED = 32
"""A loop reads its condition back from the device at each step, so short ones are unrolled."""


class Step(NamedTuple):
    """What one iteration gives: the next state, values to stack, and whether to go on."""

    state: Sequence[Tensor]
    emitted: Sequence[Tensor] = ()
    again: Tensor | None = None


class Repeated(NamedTuple):
    state: list[Tensor]
    stacks: list[Tensor]
    iterations: Tensor


def tensors(values: Sequence[Value], where: str) -> list[Tensor]:
    found = [x for x in values if isinstance(x, Instruction)]
    supported(len(found) == len(values), f"{where} must be tensors of a fixed shape")
    return found


def remove_unused(module: Module) -> None:
    for instruction in reversed(module):
        if not instruction.is_used and not isinstance(instruction.op, Parameter | Return):
            module.remove_instruction(instruction)


def branch(node: Node, condition: Tensor, *arms: Callable[[Node], Sequence[Value]]) -> list[Tensor]:
    with _submodule(node, "then") as if_true, _submodule(node, "else") as if_false:
        for inner, arm in zip((if_true, if_false), arms, strict=True):
            inner.module.add_return(tensors(arm(inner), "the results of a branch"))
        modules = [if_true.module, if_false.module]
        yes, no = (module.get_output_shapes() for module in modules)
        supported(are_same(yes, no), f"one branch gives {yes} and the other {no}")
        captured = _close(node, modules, 0)
    return node.unpack(node("if", node.reshape(condition, ()), *captured, modules=modules))


def repeat(
    node: Node,
    count: Tensor | int | None,
    state: Sequence[Tensor],
    step: Callable[[Node, Tensor, list[Tensor]], Step],
    condition: Tensor | None = None,
) -> Repeated:
    """Calls `step(node, index, state)` at most `count` times, while the condition holds.

    What it emits is stacked, which needs a count that depends on no data.
    Unreached rows hold zeros.
    """
    if isinstance(count, int) and 0 < count <= MAX_UNROLLED and condition is None:
        rows = []
        for index in range(count):
            state, emitted, _ = step(node, node.constant(index), list(state))
            rows.append(emitted)
        stacks = [node.stack(column, 0) for column in zip(*rows, strict=True)]
        return Repeated(list(state), stacks, node.constant(count))

    def goes_on(build: Node, index: Tensor, wish: Tensor | None) -> Tensor:
        limit = build.reshape(count, ()) if isinstance(count, Instruction) else count
        wishes = [build.reshape(wish, ())] if wish else []
        limits = [] if limit is None else [build.less(index, limit)]
        return build.both(*wishes, *limits)

    initial = [node.constant(0), *state]
    with _submodule(node, "body") as body:
        counter, *carried = (_parameter(body, i, x.shape) for i, x in enumerate(initial))
        changed, emitted, again = step(body, counter, carried)
        before, after = ([x.shape for x in values] for values in (carried, changed))
        supported(are_same(before, after), f"its state changes shape, from {before} to {after}")
        results = [body.add(counter, 1), *changed]
        for x in emitted:
            supported(count is not None, "stacked outputs need a trip count")
            length = maximum(node.integer(0 if count is None else count, "trip count"), 0)
            fits = length * x.shape.elements < 2**31
            complaint = f"it may stack {length:,} results; give it a smaller trip count"
            supported(possibly(fits), complaint)
            require(fits, complaint)
            initial.append(node.full([maximum(length, 1), *x.shape.lens], 0, x.shape.dtype))
            stack = _parameter(body, len(results), initial[-1].shape)
            results.append(body("scatter", stack, body.reshape(counter, [1]), body.unsqueeze(x, 0)))
        body.module.add_return([goes_on(body, results[0], again), *results])
        captured = _close(node, [body.module], len(initial))
    first = goes_on(node, initial[0], condition)
    loop = node("loop", first, *initial, *captured, modules=[body.module], carried=len(initial))
    iterations, *final = node.unpack(loop)
    stacks = [node.slice(x, 0, 0, length) for x in final[len(state) :]]
    return Repeated(final[: len(state)], stacks, iterations)


def row_of(node: Node, x: Tensor, index: Tensor) -> Tensor:
    """`x[index]`, which in an unrolled loop is a view."""
    known = index in node.constants
    return node.take(x, 0, node.known(index, "index") if known else node.convert(index, DType.I32))


def _parameter(node: Node, position: int, shape: Shape) -> Tensor:
    return node(Parameter(parameter_name("x", position), shape))


@contextmanager
def _submodule(node: Node, role: str) -> Iterator[Node]:
    """A builder for a new module. If building fails, the module lets go of the outer values."""
    module = Module(f"{node.module.name}:{role}{len(node.module)}")
    try:
        yield node.within(module)
    except Exception:
        for instruction in reversed(module):
            module.remove_instruction(instruction)
        raise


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
        for x in dependency_order(x for x in outer if x in node.constants):
            own[x] = inner(x.op, *(own[operand] for operand in x.inputs))
            own[x].origin = x.origin
        for user in users:
            if any(x in own for x in user.inputs):
                user.replace(user.op, *(own.get(x, x) for x in user.inputs))
        remove_unused(module)
    return captured
