"""If, Loop and Scan."""

from __future__ import annotations

from functools import partial

from dotfuse.dialects.dims import Dim, NeedsNumberError
from dotfuse.dialects.errors import UnsupportedError
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.operator import defined_by, require
from dotfuse.dialects.onnx.constants import NeedsValuesError
from dotfuse.dialects.onnx.graph import Subgraph
from dotfuse.dialects.onnx.lengths import common_lens
from dotfuse.dialects.onnx.node import Element, Ints, Node, Packed, Tensor, Value, supported
from dotfuse.dialects.onnx.packing import flattened, packed, rebuilt, shared_form
from dotfuse.dialects.onnx.registry import converter
from dotfuse.dialects.onnx.submodules import Step, branches, choose, repeat, row_of, tensors

MAX_UNROLLED_LOOP = 4096


@converter("If", note="the branches give the same ranks, unless the condition is known")
def if_(
    node: Node, condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph
) -> tuple[Value, ...]:
    at_run_time = partial(_branched, node, condition, then_branch, else_branch)
    if not node.constants.could_know(condition):
        return tuple(at_run_time())
    if condition not in node.constants and (results := then_branch.attempt(at_run_time)):
        return tuple(results)
    return tuple((then_branch if node.integer(condition, "condition") else else_branch)(node))


def _branched(node: Node, condition: Tensor, *graphs: Subgraph) -> list[Value]:
    known = set(node.constants.measures.dims)
    with branches(node) as arms:
        results = [graph(arm) for graph, arm in zip(graphs, arms, strict=True)]
        hidden = node.constants.measures.dims - known
        forms = [shared_form(a, b, hidden) for a, b in zip(*results, strict=True)]
        results = [_in_forms(arm, own, forms) for arm, own in zip(arms, results, strict=True)]
        return rebuilt(results[0], choose(node, condition, arms, list(map(flattened, results))))


def _in_forms(node: Node, values: list[Value], forms: list[Element | None]) -> list[Value]:
    pairs = zip(values, forms, strict=True)
    return [x if form is None else packed(node, x, form) for x, form in pairs]


@converter("Loop", sequences=True, note="unrolled if its shapes change and its trips are known")
def loop(
    node: Node,
    count: Tensor | None = None,
    condition: Tensor | None = None,
    *state: Value,
    body: Subgraph,
) -> tuple[Value, ...]:
    """Unrolling gives fixed shapes, so it comes before a `loop` that would measure lengths."""
    require(count or condition, "with no trip count and no condition, it never ends")
    rolled = _Rolled(node, count, condition, list(state), body)
    unrolled = partial(_unrolled, node, count, condition, list(state), body)
    if not all(node.constants.could_know(x) for x in (count, condition) if x):
        return tuple(rolled())
    if results := body.attempt(rolled):
        return tuple((rolled.is_worth_unrolling and body.attempt(unrolled)) or results)
    try:
        return tuple(unrolled())
    except (NeedsValuesError, NeedsNumberError):
        raise
    except UnsupportedError:
        return tuple(rolled())  # Unrolling was no way out, so the first reason is the one to give.


class _RepackError(Exception):
    """A sequence in a loop's state needs a more general form. It holds that of each value."""


class _Rolled:
    """Calling it builds a `loop`, and gives its results."""

    def __init__(
        self,
        node: Node,
        count: Tensor | None,
        condition: Tensor | None,
        state: list[Value],
        body: Subgraph,
    ) -> None:
        self._node, self._count, self._condition = node, count, condition
        self._state, self._body = state, body
        self._outer_dims = set(node.constants.measures.dims)
        self._is_heeded = False
        self.is_worth_unrolling = False

    def __call__(self) -> list[Value]:
        node = self._node
        while True:
            try:
                done = repeat(
                    node, self._count, flattened(self._state), self._step, self._condition
                )
            except _RepackError as error:
                self._state = _in_forms(node, self._state, list(error.args))
            else:
                assert done.loop is not None
                self.is_worth_unrolling = self._measures(done.loop) and not self._is_long()
                return [*rebuilt(self._state, done.state), *done.stacks]

    def _step(self, inner: Node, index: Tensor, carried: list[Tensor]) -> Step:
        condition, state = self._condition, rebuilt(self._state, carried)
        true = inner.full(condition.shape.lens if condition else (), True, DType.BOOL)
        wish, *results = self._body(inner, [index, true, *state], index)
        again, *emitted = tensors([wish, *results[len(state) :]], "stacked outputs")
        self._is_heeded = condition is not None and not inner.is_always(again, True)
        supported(self._count or self._is_heeded, "it never ends")
        hidden, changed = inner.constants.measures.dims - self._outer_dims, results[: len(state)]
        forms = [shared_form(a, b, hidden) for a, b in zip(state, changed, strict=True)]
        if forms != [x.element if isinstance(x, Packed) else None for x in state]:
            raise _RepackError(*forms)
        given = flattened(_in_forms(inner, changed, forms))
        return Step(given, emitted, again if self._is_heeded else None)

    def _measures(self, loop: Instruction) -> bool:
        """Whether it defines a dimension that unrolling might turn into numbers."""
        dims: list[Dim] = [*defined_by(loop.op), *loop.modules[0].measured_dims]
        return any(dim not in self._node.constants.measures.capacities for dim in dims)

    def _is_long(self) -> bool:
        count = self._count
        is_known = count is not None and count in self._node.constants and not self._is_heeded
        return is_known and self._node.integer(count or 0, "trip count") > MAX_UNROLLED_LOOP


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
    supported(rows or len(node.wanted) <= len(state), "it stacks the results of no trip")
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
