"""A plan's steps, each as a function that an entry function calls.

They share two lists, of a call's buffers and of its sizes, since a step may change either.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from dotfuse.dialects.dims import Dim, dims_in
from dotfuse.dialects.dims.requirements import Requirement
from dotfuse.pipelines.iree.host import transfers, views
from dotfuse.pipelines.iree.host.slots import Slots
from dotfuse.pipelines.iree.host.text import NEVER_INLINED, Function
from dotfuse.pipelines.iree.host.transfers import BUFFER
from dotfuse.runtime.plan import (
    RECORD_SUFFIX,
    REPLAY_SUFFIX,
    WORD,
    Assign,
    Branch,
    Check,
    Invoke,
    Loop,
    Measure,
    Operand,
    Place,
    Repeat,
    Run,
    Step,
    Write,
)

_LISTS = {"%slots": f"!util.list<{BUFFER}>", "%sizes": "!util.list<i64>"}
_COUNT_BYTES = 8


class Steps:
    """`written` gathers the functions."""

    def __init__(self, slots: Slots, caller: Function, buffers: Sequence[str]) -> None:
        self.written: list[str] = []
        self._slots, self._caller = slots, caller
        self._name, self._dims = slots.entry.function, slots.entry.all_dims
        self._commands_seen = 0
        for (name, kind), count in zip(
            _LISTS.items(), map(len, (buffers, self._dims)), strict=True
        ):
            length = caller.index(count)
            caller.add(f"{name} = util.list.create {length} : {kind}")
            caller.add(f"util.list.resize {name}, {length} : {kind}")
        for slot, buffer in enumerate(buffers):
            _store(caller, "%slots", slot, buffer)
        self._set_sizes(caller, self._dims, caller.sizes)

    def add(self, steps: Sequence[Step]) -> None:
        caller = self._caller
        for step in steps:
            match step:
                case Run():
                    caller.add(self._call(self._run(len(step.commands))))
                case Check(requirements):
                    check(checking := self._step(), requirements)
                    caller.add(self._call(checking))
                case Invoke():
                    caller.add(self._call(self._invoke(step)))
                case Write():
                    caller.add(self._call(self._write(step)))
                case Measure(_, measured):
                    self._assign(measuring := self._step(), measured, self._counts(measuring, step))
                case Assign(assigned, lengths):
                    self._assign(own := self._step(), assigned, list(map(own.index, lengths)))
                case Branch(flag, if_true, if_false):
                    caller.add(f"scf.if {self._holds(flag)} {{")
                    self.add(if_true)
                    caller.add("} else {")
                    self.add(if_false)
                    caller.add("}")
                case Loop(flag, body):
                    caller.add("scf.while : () -> () {")
                    caller.add(f"scf.condition({self._holds(flag)})", "} do {")
                    self.add(body)
                    caller.add("scf.yield", "}")
                case Repeat(trips, body):
                    counting = self._step()
                    count = caller.value(self._call(counting, [counting.index(trips)], "index"))
                    zero, one = caller.index(0), caller.index(1)
                    caller.add(
                        f"scf.for %trip{len(self.written)} = {zero} to {count} step {one} {{"
                    )
                    self.add(body)
                    caller.add("}")

    def finish(self) -> list[str]:
        """Frees the temporaries, and gives a view of each result."""
        step, entry, plan = self._step(), self._slots.entry, self._slots.plan
        returned = {place.slot for place in plan.results}
        for slot in range(len(entry.inputs), len(self._slots.sizes)):
            if slot not in returned:
                transfers.free(step, self._buffer(step, slot))
        results = [
            views.view_of(step, self._buffer(step, place.slot), Operand(place, output.shape))
            for place, output in zip(plan.results, entry.results, strict=True)
        ]
        if not results:
            self._caller.add(self._call(step))
            return []
        return self._caller.values(self._call(step, results, views.VIEW), len(results))

    def _step(self) -> Function:
        def load(step: Function, dim: Dim) -> str:
            stored = step.start(_load(step, "%sizes", self._dims.index(dim)))
            return step.start(f"arith.index_cast {stored} : i64 to index")

        return Function(load=load)

    def _buffer(self, step: Function, slot: int) -> str:
        if self._slots.is_constant(slot):
            return self._slots.load_constant(step, slot)
        return step.value(_load(step, "%slots", slot))

    def _call(self, step: Function, results: Sequence[str] = (), kind: str = "") -> str:
        """Ends a step's function, whose results are of one kind, and gives the op that calls it."""
        name, kinds = f"@{self._name}.step{len(self.written)}", ", ".join([kind] * len(results))
        step.add(f"util.return {', '.join(results)} : {kinds}" if results else "util.return")
        arguments = ", ".join(map(": ".join, _LISTS.items()))
        self.written.append(
            step.text(f"util.func private {name}({arguments}) -> ({kinds}) {NEVER_INLINED}")
        )
        return (
            f"util.call {name}({', '.join(_LISTS)}) : ({', '.join(_LISTS.values())}) -> ({kinds})"
        )

    def _run(self, count: int) -> Function:
        """Its commands are recorded as the file is loaded, unless they depend on a call's sizes."""
        first, step = self._commands_seen, self._step()
        self._commands_seen += count
        kind, name = "!hal.command_buffer", f"@{self._name}.recorded{first}"
        sizes = list(map(step.index, self._dims))
        recorder = Function() if self._slots.is_loaded and not sizes else step
        numbers = [recorder.constant(n, "i32") for n in (first, first + count, 1)] + sizes
        commands = recorder.value(
            f"util.call @{self._name}{RECORD_SUFFIX}({', '.join(numbers)}) : "
            f"(i32, i32, i32{', index' * len(sizes)}) -> {kind}"
        )
        if recorder is not step:
            recorder.add(f"util.global.store {commands}, {name} : {kind}", "util.return")
            self.written += [
                f"util.global private {name} : {kind}",
                recorder.text("util.initializer"),
            ]
            commands = step.value(f"util.global.load immutable {name} : {kind}")
        done, start, slots = step.fence(), step.constant(0, "i64"), len(self._slots.sizes)
        bound = "".join(f", {self._buffer(step, slot)}, {start}" for slot in range(slots))
        step.add(
            f"util.call @{self._name}{REPLAY_SUFFIX}(%now, {done}, {commands}{bound}) : "
            f"(!hal.fence, !hal.fence, {kind}{f', {BUFFER}, i64' * slots}) -> ()"
        )
        step.wait(done)
        return step

    def _on_host(self, step: Function, place: Place, size: int) -> str:
        return transfers.on_host(step, (self._buffer(step, place.slot), place.offset), size)

    def _holds(self, flag: Place) -> str:
        step = self._step()
        staging = self._on_host(step, flag, 1)
        byte = step.value(f"hal.buffer.load<{staging} : {BUFFER}>[{step.index(0)}] : i8")
        holds = step.value(f"arith.cmpi ne, {byte}, {step.constant(0, 'i8')} : i8")
        return self._caller.value(self._call(step, [holds], "i1"))

    def _counts(self, step: Function, measure: Measure) -> list[str]:
        size = _COUNT_BYTES * len(measure.measured)
        staging = self._on_host(step, measure.counts, size)
        counts = (
            step.value(f"hal.buffer.load<{staging} : {BUFFER}>[{step.index(offset)}] : i64")
            for offset in range(0, size, _COUNT_BYTES)
        )
        return [step.value(f"arith.index_cast {count} : i64 to index") for count in counts]

    def _assign(self, step: Function, dims: Sequence[Dim], sizes: Sequence[str]) -> None:
        """Ends a step by setting some sizes, and makes room for them."""
        for dim, size in zip(dims, sizes, strict=True):
            check_range(step, dim, size, "the model computes a length that is")
        self._set_sizes(step, dims, sizes)
        self._caller.add(self._call(step))
        self._caller.add(self._making_room)

    @cached_property
    def _making_room(self) -> str:
        """One step serves every measure, since a block's size may depend on them all."""
        step, entry = self._step(), self._slots.entry
        for slot, length in enumerate(self._slots.plan.blocks, len(entry.arguments)):
            if not set(entry.inner_dims).isdisjoint(dims_in([length])):
                block = transfers.fitted(step, self._buffer(step, slot), length)
                _store(step, "%slots", slot, block)
        return self._call(step)

    def _set_sizes(self, function: Function, dims: Sequence[Dim], sizes: Sequence[str]) -> None:
        for dim, size in zip(dims, sizes, strict=True):
            wide = function.value(f"arith.index_cast {size} : index to i64")
            _store(function, "%sizes", self._dims.index(dim), wide)

    def _write(self, write: Write) -> Function:
        step = self._step()
        buffer = self._buffer(step, write.target.slot)
        for position, length in enumerate(write.words):
            word = step.value(f"arith.index_cast {step.index(length)} : index to i32")
            start = step.index(write.target.offset + WORD * position)
            transfers.queued(
                step,
                f"fill{{}} target({buffer} : {BUFFER})[{start}] length({step.index(WORD)}) "
                f"pattern({word} : i32)",
            )
        return step

    def _invoke(self, call: Invoke) -> Function:
        step = self._step()
        self.written.append(_with_constants(call, self._slots))
        variable = (x for x in call.inputs if not self._slots.is_constant(x.place.slot))
        given = [views.view_of(step, self._buffer(step, x.place.slot), x) for x in variable]
        results = views.call(step, call.function, given, len(call.outputs))
        for result, output in zip(results, call.outputs, strict=True):
            buffer = step.value(f"hal.buffer_view.buffer<{result} : {views.VIEW}> : {BUFFER}")
            target = self._buffer(step, output.place.slot), output.place.offset
            transfers.copy(step, (buffer, 0), target, step.index(output.shape.bytes))
        return step


def check(function: Function, requirements: Sequence[Requirement]) -> None:
    for needed in requirements:
        function.require(needed.condition, "the inputs' lengths break a requirement of the model")


def check_range(function: Function, dim: Dim, size: str, subject: str) -> None:
    complaint = f"{subject} out of its range, {dim.min} to {dim.max}"
    function.check("sge", size, function.index(dim.min), complaint)
    function.check("sle", size, function.index(dim.max), complaint)


def _load(function: Function, name: str, position: int) -> str:
    return f"util.list.get {name}[{function.index(position)}] : {_LISTS[name]}"


def _store(function: Function, name: str, position: int, value: str) -> None:
    function.add(f"util.list.set {name}[{function.index(position)}], {value} : {_LISTS[name]}")


def _with_constants(call: Invoke, slots: Slots) -> str:
    """The function that a plan invokes: it passes on its arguments, with the constants added."""
    function, given, taken = Function(), [], 0
    for operand in call.inputs:
        if slots.is_constant(operand.place.slot):
            constant = slots.load_constant(function, operand.place.slot)
            given.append(views.view_of(function, constant, operand))
        else:
            given.append(f"%view{taken}")
            taken += 1
    callee = call.function.partition(".")[0]
    function.add(views.returning(views.call(function, callee, given, len(call.outputs))))
    return function.text(views.header(call.function, taken, len(call.outputs)))
