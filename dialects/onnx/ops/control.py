"""If, Loop and Scan."""

from __future__ import annotations

from functools import partial

from dotfuse.dialects.dims import NeedsNumberError
from dotfuse.dialects.errors import UnsupportedError
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.operator import require
from dotfuse.dialects.onnx.constants import NeedsValuesError
from dotfuse.dialects.onnx.graph import Subgraph
from dotfuse.dialects.onnx.lengths import common_lens
from dotfuse.dialects.onnx.node import Bounded, Ints, Node, Tensor, Value, supported
from dotfuse.dialects.onnx.registry import converter
from dotfuse.dialects.onnx.submodules import Step, branch, repeat, row_of, tensors

MAX_UNROLLED_LOOP = 4096


@converter("If", note="the branches give the same shapes, unless the condition is known")
def if_(
    node: Node, condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph
) -> tuple[Value, ...]:
    def at_run_time() -> list[Value]:
        return [*branch(node, condition, then_branch, else_branch)]

    if not node.constants.could_know(condition):
        return tuple(at_run_time())
    if condition not in node.constants and (results := then_branch.attempt(at_run_time)):
        return tuple(results)
    return tuple((then_branch if node.integer(condition, "condition") else else_branch)(node))


@converter("Loop", sequences=True, note="unrolled if its shapes change between iterations")
def loop(
    node: Node,
    count: Tensor | None = None,
    condition: Tensor | None = None,
    *state: Value,
    body: Subgraph,
) -> tuple[Value, ...]:
    require(count or condition, "with no trip count and no condition, it never ends")
    rolled = partial(_rolled, node, count, condition, list(state), body)
    if not all(node.constants.could_know(x) for x in (count, condition) if x):
        return tuple(rolled())
    try:
        return tuple(body.attempt(rolled) or _unrolled(node, count, condition, list(state), body))
    except (NeedsValuesError, NeedsNumberError):
        raise
    except UnsupportedError:
        return tuple(rolled())  # Unrolling was no way out, so the first reason is the one to give.


def _rolled(
    node: Node, count: Tensor | None, condition: Tensor | None, state: list[Value], body: Subgraph
) -> list[Value]:
    may_stop = condition is not None and not node.is_always(condition, True)

    def step(inner: Node, index: Tensor, carried: list[Tensor]) -> Step:
        nonlocal may_stop
        true = inner.full(condition.shape.lens if condition else (), True, DType.BOOL)
        again, *results = tensors(body(inner, [index, true, *carried], index), "a loop's results")
        heeded = condition is not None and not inner.is_always(again, True)
        supported(count or heeded, "it never ends")
        may_stop |= heeded
        return Step(results[: len(carried)], results[len(carried) :], again if heeded else None)

    done = repeat(node, count, tensors(state, "a loop's values"), step, condition)
    return [*done.state, *(Bounded(x, 0, done.iterations) if may_stop else x for x in done.stacks)]


def _unrolled(
    node: Node, count: Tensor | None, condition: Tensor | None, state: list[Value], body: Subgraph
) -> list[Value]:
    limit = node.integer(count, "trip count") if count else MAX_UNROLLED_LOOP + 1
    again, rows = condition or node.constant(True, DType.BOOL), list[list[Tensor]]()
    while len(rows) < limit and (condition is None or node.integer(again, "condition")):
        supported(len(rows) < MAX_UNROLLED_LOOP, f"it would unroll over {MAX_UNROLLED_LOOP} times")
        again, *results = body(node, [node.constant(len(rows)), again, *state], len(rows))
        state = results[: len(state)]
        rows.append(tensors(results[len(state) :], "stacked outputs"))
    return [*state, *(node.stack(column, 0) for column in zip(*rows, strict=True))]


@converter("Scan", since=9)
def scan(
    node: Node,
    *inputs: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> tuple[Tensor, ...]:
    state, scanned = inputs[:-num_scan_inputs], list(inputs[-num_scan_inputs:])
    for i, axis in enumerate(scan_input_axes):
        scanned[i] = node.move_axis(scanned[i], axis, 0)
    for i, backward in enumerate(scan_input_directions):
        scanned[i] = node.flip(scanned[i], 0) if backward else scanned[i]
    (count,) = common_lens(*(x.shape.lens[:1] for x in scanned))

    def step(inner: Node, index: Tensor, carried: list[Tensor]) -> Step:
        rows = [row_of(inner, x if count != 0 else inner.pad(x, 0, 0, 1), index) for x in scanned]
        results = tensors(body(inner, carried + rows, index), "a scan's results")
        pairs = zip(results, carried, strict=False)
        state = [
            inner.conform(x, old.shape.lens) if old.shape.is_open or x.shape.is_open else x
            for x, old in pairs
        ]
        return Step(state, results[len(carried) :])

    final, stacks, _ = repeat(node, count, state, step)
    for i, backward in enumerate(scan_output_directions):
        stacks[i] = node.flip(stacks[i], 0) if backward else stacks[i]
    for i, axis in enumerate(scan_output_axes):
        stacks[i] = node.move_axis(stacks[i], 0, axis)
    return *final, *stacks


@converter("Scan", since=8)
def batched_scan(
    node: Node,
    lengths: Tensor | None = None,
    *inputs: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Ints = (),
) -> tuple[Tensor, ...]:
    """In opset 8, every input and output has a batch axis first."""
    supported(lengths is None, "sequence_lens is not supported")
    one = partial(
        scan, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions
    )
    batches = range(inputs[0].shape.lens[0])
    results = [one(node, *(node.at(x, 0, batch) for x in inputs)) for batch in batches]
    return tuple(node.stack(column, 0) for column in zip(*results, strict=True))
