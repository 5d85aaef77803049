"""Building `f.recorded`, `f.replay` and `f.repeat` from the operations of `f`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from iree.compiler import ir
from iree.compiler.dialects import arith, scf

from dotfuse.pipelines.replay.reader import BARRIER, Recording
from dotfuse.runtime.plan import RECORDED_SUFFIX, REPEAT_SUFFIX, REPLAY_SUFFIX


def emit_replay(recording: Recording) -> None:
    _emit_recorded(recording)
    _emit_submission(recording)
    _emit_repeat(recording)


def _emit_recorded(recording: Recording) -> None:
    commands = recording.submit.operands[4]
    with _function(recording.name + RECORDED_SUFFIX, [], [commands.type]):
        ir.Operation.create("util.return", operands=[_clone(commands.owner, {}).result])


def _emit_submission(recording: Recording) -> None:
    device, affinity, wait, _, commands, *table = recording.submit.operands
    slot_types = [ir.Type.parse("!hal.buffer"), ir.IntegerType.get_signless(64)]
    types = [wait.type, wait.type, commands.type, *slot_types * recording.variable_slots]
    name, reflection = recording.name + REPLAY_SUFFIX, recording.plan.reflection()
    with _function(name, types, [], reflection) as arguments:
        buffers, offsets = [], []
        for place, original in zip(recording.bindings, table, strict=False):
            offset = arith.constant(ir.IndexType.get(), place.offset)
            if place.slot < recording.variable_slots:
                buffer, start = arguments[3 + 2 * place.slot :][:2]
                offset = arith.addi(offset, arith.index_cast(ir.IndexType.get(), start))
            else:
                buffer = _clone(original.owner, {}).result
            buffers.append(buffer)
            offsets.append(offset)
        queue = [_clone(value.owner, {}).result for value in (device, affinity)]
        lengths = [_clone(value.owner, {}).result for value in table[2 * len(buffers) :]]
        submit = _clone(recording.submit, {})
        for position, value in enumerate([*queue, *arguments[:3], *buffers, *offsets, *lengths]):
            submit.operands[position] = value
        ir.Operation.create("util.return")


def _emit_repeat(recording: Recording) -> None:
    """Each command is in a loop of its own, and all loops but one are empty."""
    word = ir.IntegerType.get_signless(32)
    numbers = {op: number for number, op in enumerate(recording.commands)}
    barrier = next(op for op in recording.recorder if op.name == BARRIER)
    result = recording.submit.operands[4].type
    with _function(recording.name + REPEAT_SUFFIX, [word, word], [result]) as (index, count):
        zero, one = arith.constant(word, 0), arith.constant(word, 1)
        values: dict[ir.Value, ir.Value] = {}
        for op in recording.recorder:
            if op in numbers:
                chosen = arith.cmpi(
                    arith.CmpIPredicate.eq, index, arith.constant(word, numbers[op])
                )
                with ir.InsertionPoint(
                    scf.ForOp(zero, arith.select(chosen, count, zero), one).body
                ):
                    _clone(op, values)
                    _clone(barrier, values)
                    scf.YieldOp([])
            elif op.name != BARRIER:
                values.update(zip(op.results, _clone(op, values).results, strict=True))


@contextmanager
def _function(
    name: str,
    inputs: Sequence[ir.Type],
    results: Sequence[ir.Type],
    reflection: Mapping[str, str] | None = None,
) -> Iterator[list[ir.Value]]:
    entries = {key: ir.StringAttr.get(text) for key, text in (reflection or {}).items()}
    attributes = {
        "sym_name": ir.StringAttr.get(name),
        "function_type": ir.TypeAttr.get(ir.FunctionType.get(inputs, results)),
        "iree.reflection": ir.DictAttr.get(entries),
    }
    function = ir.Operation.create("util.func", attributes=attributes, regions=1)
    block = function.regions[0].blocks.append(*inputs)
    with ir.InsertionPoint(block):
        yield list(block.arguments)


def _clone(op: ir.Operation, values: Mapping[ir.Value, ir.Value]) -> ir.Operation:
    copy = op.operation.clone().operation
    for position, operand in enumerate(op.operands):
        if operand in values:
            copy.operands[position] = values[operand]
    return copy
