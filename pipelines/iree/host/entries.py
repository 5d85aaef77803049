"""`main` and the other entry functions, by which IREE's own runtime follows a plan."""

from __future__ import annotations

from collections.abc import Sequence

from dotfuse.dialects.dims import ceil_div, maximum
from dotfuse.dialects.dims.requirements import Requirement
from dotfuse.dialects.ir.shape import Shape
from dotfuse.lowering.types import storage_type, tensor_type
from dotfuse.pipelines.iree.host.slots import Slots
from dotfuse.pipelines.iree.host.text import NEVER_INLINED, ON_DEVICE, QUEUE, USAGE, Function
from dotfuse.runtime.plan import (
    RECORD_SUFFIX,
    REPLAY_SUFFIX,
    Branch,
    Check,
    Invoke,
    Loop,
    Operand,
    Place,
    Run,
    Step,
)
from dotfuse.runtime.signature import Specialization

_VIEW = "!hal.buffer_view"
_ALLOCATOR = "%allocator = hal.device.allocator<%device : !hal.device> : !hal.allocator"


def declaration(entry: Specialization) -> str:
    """The function's type, as IREE's tools show it."""
    inputs = (f"%input{i}: {tensor_type(x.shape)}" for i, x in enumerate(entry.inputs))
    outputs = (f"%output{i}: {tensor_type(x.shape)}" for i, x in enumerate(entry.outputs))
    return f"sync func @{entry.function}({', '.join(inputs)}) -> ({', '.join(outputs)})"


def entry_function(slots: Slots) -> str:
    """It takes a view for each input, allocates the blocks, and returns when the work is done."""
    function, entry, plan = Function(slots.entry.dims), slots.entry, slots.plan
    function.add(_ALLOCATOR)
    _bind_dims(function, entry)
    buffers = [_checked(function, position, x.shape) for position, x in enumerate(entry.inputs)]
    buffers += _allocated(function, plan.blocks)
    steps = _Steps(slots, function, buffers)
    steps.add(plan.steps)
    returned = {place.slot for place in plan.results}
    for slot in range(len(entry.inputs), len(buffers)):
        if slot not in returned:
            _queue(function, f"dealloca{{}} buffer({buffers[slot]} : !hal.buffer)")
    views = [
        _view(function, buffers[place.slot], Operand(place, output.shape))
        for place, output in zip(plan.results, entry.outputs, strict=True)
    ]
    function.add(_returning(views))
    header = _header(entry.function, len(entry.inputs), len(views))
    return "\n".join([*steps.written, function.text(header)])


def _bind_dims(function: Function, entry: Specialization) -> None:
    """Defines the sizes, and checks them. A message numbers a dimension as the signature does."""
    names = list(entry.input_shapes)
    for dim, name, axis, factor, rest in entry.binder().sources:
        view = f"<%view{names.index(name)} : {_VIEW}>"
        length = function.start(f"hal.buffer_view.dim{view}[{axis}] : index")
        multiple = function.start(f"arith.subi {length}, {function.index(rest)} : index")
        size, which = function.index(dim), f"dimension {entry.dims.index(dim)}"
        function.start(f"arith.floordivsi {multiple}, {function.index(factor)} : index", size)
        complaint = (
            f"input{names.index(name)} takes {which} out of its range, {dim.min} to {dim.max}"
        )
        function.check("sge", size, function.index(dim.min), complaint)
        function.check("sle", size, function.index(dim.max), complaint)
    _check(function, entry.requirements)


def _check(function: Function, requirements: Sequence[Requirement]) -> None:
    for needed in requirements:
        function.require(needed.condition, "the inputs' lengths break a requirement of the model")


def _checked(function: Function, position: int, shape: Shape) -> str:
    view = f"<%view{position} : {_VIEW}>"
    function.add(
        f'hal.buffer_view.assert{view} message("input{position}") {_layout(function, shape)}'
    )
    buffer = function.value(f"hal.buffer_view.buffer{view} : !hal.buffer")
    function.add(
        f'hal.buffer.assert<{buffer} : !hal.buffer> message("input{position}") '
        f"allocator(%allocator : !hal.allocator) minimum_length({function.index(shape.bytes)}) "
        f'type(DeviceVisible) usage("{USAGE}")'
    )
    return buffer


def _allocated(function: Function, sizes: Sequence[int]) -> list[str]:
    memory = function.value(f"hal.memory_type<{ON_DEVICE}> : i32")
    usage = function.value(f'hal.buffer_usage<"{USAGE}"> : i32')
    fences = [function.fence() for _ in sizes]
    blocks = [
        function.value(
            f"hal.device.queue.alloca{QUEUE} wait(%now) signal({fence}) "
            f"pool({function.constant(0, 'i64')}) type({memory}) usage({usage}) "
            f'flags("None") : !hal.buffer{{{function.index(_whole_words(size))}}}'
        )
        for size, fence in zip(sizes, fences, strict=True)
    ]
    function.wait(", ".join(fences) or "%now")
    return blocks


class _Steps:
    """Adds a plan's steps to a function, each as a call of one more that takes every buffer."""

    def __init__(self, slots: Slots, caller: Function, buffers: Sequence[str]) -> None:
        self.written: list[str] = []
        self._slots, self._caller, self._buffers = slots, caller, buffers
        self._name = slots.entry.function
        self._commands_seen = 0

    def add(self, steps: Sequence[Step]) -> None:
        caller = self._caller
        for step in steps:
            match step:
                case Run():
                    caller.add(self._call(self._run(len(step.commands))))
                case Check(requirements):
                    _check(checking := self._step(), requirements)
                    caller.add(self._call(checking))
                case Invoke():
                    caller.add(self._call(self._invoke(step)))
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

    def _step(self) -> Function:
        return Function(self._slots.entry.dims)

    def _call(self, step: Function, flag: str = "") -> str:
        """Ends a step's function, which may return a flag, and gives the op that calls it."""
        name, kinds = f"@{self._name}.step{len(self.written)}", ["!hal.buffer"] * len(self._buffers)
        arguments = [
            f"%slot{slot}: {kind}" for slot, kind in enumerate(kinds)
        ] + step.size_arguments
        kinds += ["index"] * len(step.sizes)
        result = "i1" if flag else "()"
        step.add(f"util.return {flag} : i1" if flag else "util.return")
        header = f"util.func private {name}({', '.join(arguments)}) -> {result} {NEVER_INLINED}"
        self.written.append(step.text(header))
        passed = ", ".join([*self._buffers, *step.sizes])
        return f"util.call {name}({passed}) : ({', '.join(kinds)}) -> {result}"

    def _run(self, count: int) -> Function:
        """Its commands are recorded as the file is loaded, unless they depend on a call's sizes."""
        first, step = self._commands_seen, self._step()
        self._commands_seen += count
        kind, name = "!hal.command_buffer", f"@{self._name}.recorded{first}"
        recorder = step if step.sizes else Function()
        numbers = [recorder.constant(n, "i32") for n in (first, first + count, 1)] + step.sizes
        commands = recorder.value(
            f"util.call @{self._name}{RECORD_SUFFIX}({', '.join(numbers)}) : "
            f"(i32, i32, i32{', index' * len(step.sizes)}) -> {kind}"
        )
        if recorder is not step:
            recorder.add(f"util.global.store {commands}, {name} : {kind}", "util.return")
            self.written += [
                f"util.global private {name} : {kind}",
                recorder.text("util.initializer"),
            ]
            commands = step.value(f"util.global.load immutable {name} : {kind}")
        done, start, slots = step.fence(), step.constant(0, "i64"), len(self._buffers)
        bound = "".join(f", %slot{slot}, {start}" for slot in range(slots))
        step.add(
            f"util.call @{self._name}{REPLAY_SUFFIX}(%now, {done}, {commands}{bound}) : "
            f"(!hal.fence, !hal.fence, {kind}{', !hal.buffer, i64' * slots}) -> ()"
        )
        step.wait(done)
        return step

    def _holds(self, flag: Place) -> str:
        step = self._step()
        step.add(_ALLOCATOR)
        memory = step.value('hal.memory_type<"HostLocal|DeviceVisible"> : i32')
        usage = step.value('hal.buffer_usage<"Transfer|Mapping"> : i32')
        staging = step.value(
            "hal.allocator.allocate<%allocator : !hal.allocator> affinity(%anywhere) "
            f"type({memory}) usage({usage}) : !hal.buffer{{{step.index(_whole_words(1))}}}"
        )
        is_constant = self._slots.is_constant(flag.slot)
        source = self._slots.load_constant(step, flag.slot) if is_constant else f"%slot{flag.slot}"
        _copy(step, (source, flag.offset), (staging, 0), 1)
        byte = step.value(f"hal.buffer.load<{staging} : !hal.buffer>[{step.index(0)}] : i8")
        holds = step.value(f"arith.cmpi ne, {byte}, {step.constant(0, 'i8')} : i8")
        return self._caller.value(self._call(step, holds))

    def _invoke(self, call: Invoke) -> Function:
        step = self._step()
        self.written.append(_with_constants(call, self._slots))
        variable = (x for x in call.inputs if not self._slots.is_constant(x.place.slot))
        views = [_view(step, f"%slot{x.place.slot}", x) for x in variable]
        results = _call(step, call.function, views, len(call.outputs))
        for result, output in zip(results, call.outputs, strict=True):
            buffer = step.value(f"hal.buffer_view.buffer<{result} : {_VIEW}> : !hal.buffer")
            target = f"%slot{output.place.slot}", output.place.offset
            _copy(step, (buffer, 0), target, output.shape.bytes)
        return step


def _copy(function: Function, source: tuple[str, int], target: tuple[str, int], size: int) -> None:
    """Each end is a buffer and an offset."""
    ends = (f"({buffer} : !hal.buffer)[{function.index(at)}]" for buffer, at in (source, target))
    _queue(function, "copy{{}} source{} target{} length({})".format(*ends, function.index(size)))


def _queue(function: Function, op: str) -> None:
    """Queues an op and waits for it. Its fences take the place of `{}`."""
    done = function.fence()
    fenced = op.format(f"{QUEUE} wait(%now) signal({done})")
    function.add(f'hal.device.queue.{fenced} flags("None")')
    function.wait(done)


def _with_constants(call: Invoke, slots: Slots) -> str:
    """The function that a plan invokes: it passes on its arguments, with the constants added."""
    function, views, taken = Function(), [], 0
    for operand in call.inputs:
        if slots.is_constant(operand.place.slot):
            views.append(
                _view(function, slots.load_constant(function, operand.place.slot), operand)
            )
        else:
            views.append(f"%view{taken}")
            taken += 1
    callee = call.function.partition(".")[0]
    function.add(_returning(_call(function, callee, views, len(call.outputs))))
    return function.text(_header(call.function, taken, len(call.outputs)))


def _call(function: Function, name: str, views: Sequence[str], results: int) -> list[str]:
    kind = f"({_views(len(views))}) -> ({_views(results)})"
    return function.values(f"util.call @{name}({', '.join(views)}) : {kind}", results)


def _view(function: Function, buffer: str, operand: Operand) -> str:
    extent = function.indices([operand.place.offset, operand.shape.bytes])
    return function.value(
        f"hal.buffer_view.create buffer({buffer} : !hal.buffer)[{extent}] "
        f"{_layout(function, operand.shape)} : {_VIEW}"
    )


def _layout(function: Function, shape: Shape) -> str:
    element = function.value(f"hal.element_type<{storage_type(shape.dtype)}> : i32")
    encoding = function.value("hal.encoding_type<dense_row_major> : i32")
    return f"shape([{function.indices(shape.lens)}]) type({element}) encoding({encoding})"


def _header(name: str, inputs: int, results: int) -> str:
    arguments = ", ".join(f"%view{position}: {_VIEW}" for position in range(inputs))
    return f"util.func public @{name}({arguments}) -> ({_views(results)})"


def _returning(views: Sequence[str]) -> str:
    return f"util.return {', '.join(views)} : {_views(len(views))}" if views else "util.return"


def _views(count: int) -> str:
    return ", ".join([_VIEW] * count)


def _whole_words(size: int) -> int:
    """A device may refuse an empty buffer, and may touch all of a word."""
    return ceil_div(maximum(size, 1), 4) * 4
