"""`f.record` and `f.replay`, which `runtime/plan.py` describes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache

from dotfuse.dialects.dims import Dim, dims_in, is_open
from dotfuse.pipelines.iree.edits import Export
from dotfuse.pipelines.iree.host.slots import Slots
from dotfuse.pipelines.iree.host.text import NEVER_INLINED, QUEUE, Function
from dotfuse.runtime.plan import (
    RECORD_SUFFIX,
    REPLAY_SUFFIX,
    Command,
    Copy,
    Fill,
    Launch,
    Place,
    Run,
    each_step,
)

_COMMANDS = "<%commands : !hal.command_buffer>"
_BARRIER = (
    f'hal.command_buffer.execution_barrier{_COMMANDS} source("Dispatch|Transfer|CommandRetire") '
    'target("CommandIssue|Dispatch|Transfer") flags("None")'
)


def recorders(slots: Slots, exports: Mapping[str, Export]) -> str:
    name = f"@{slots.entry.function}.command"
    written: list[str] = []

    @cache  # The trips of a loop that is written out repeat a few commands.
    def recorder(command: Command, ends_stage: bool) -> tuple[str, list[Dim]]:
        used = {dim.name for dim in dims_in(_lengths_of(command))}
        dims = [dim for dim in slots.entry.all_dims if dim.name in used]
        callee, function = f"{name}{len(written)}", Function(dims)
        _add_command(function, slots, command, exports)
        function.add(*[_BARRIER] * ends_stage, "util.return")
        arguments = ", ".join(["%commands: !hal.command_buffer", *function.size_arguments])
        written.append(function.text(f"util.func private {callee}({arguments}) {NEVER_INLINED}"))
        return callee, dims

    runs = (step for step in each_step(slots.plan.steps) if isinstance(step, Run))
    callees = [
        recorder(command, position == len(stage.commands))
        for run in runs
        for stage in run.stages
        for position, command in enumerate(stage.commands, 1)
    ]
    return "\n".join([*written, _record(slots, callees), _replay(slots)])


def _lengths_of(command: Command) -> list[int]:
    match command:
        case Launch(_, _, grid, buffers, sizes, constants):
            return [*grid, *(place.offset for place in buffers), *sizes, *constants]
        case Fill(place, size):
            return [place.offset, size]
        case Copy(source, place, size):
            return [source.offset, place.offset, size]


def _add_command(
    function: Function, slots: Slots, command: Command, exports: Mapping[str, Export]
) -> None:
    def buffer(place: Place) -> str:
        """A constant is bound now, and any other slot when the commands are submitted."""
        if slots.is_constant(place.slot):
            return f"({slots.load_constant(function, place.slot)} : !hal.buffer)"
        return f"({function.index(place.slot)} : index)"

    def extent(place: Place, *size: int) -> str:
        return f"{buffer(place)}[{function.indices([place.offset, *size])}]"

    def word(number: int) -> str:
        if not is_open(number):
            return function.constant(number, "i32")
        return function.value(f"arith.index_cast {function.index(number)} : index to i32")

    match command:
        case Launch(_, kernel, grid, buffers, sizes, constants):
            export = exports[kernel]
            code = function.value(
                "hal.executable.lookup device(%device : !hal.device) "
                f"executable(@{export.executable}) : !hal.executable"
            )
            target = f"target({code} : !hal.executable)"
            entry = function.value(
                f"hal.executable.lookup.function {target} "
                f"function(@{export.executable}::@{export.variant}::@{kernel}) : i64"
            )
            numbers = ", ".join(map(word, constants))
            bindings = ", ".join(map(extent, buffers, sizes))
            op = (
                f"dispatch{_COMMANDS} {target}[{entry}] workgroups([{_counts(function, grid)}]) "
                f"{f'constants([{numbers}])' if constants else ''} bindings([{bindings}])"
            )
        case Fill(place, size, pattern, pattern_size):
            kind = f"i{8 * pattern_size}"
            op = (
                f"fill_buffer{_COMMANDS} target{extent(place, size)} "
                f"pattern({function.constant(pattern, kind)} : {kind})"
            )
        case Copy(source, place, size):
            op = (
                f"copy_buffer{_COMMANDS} source{extent(source)} target{extent(place)} "
                f"length({function.index(size)})"
            )
    function.add(f'hal.command_buffer.{op} flags("None")')


def _counts(function: Function, grid: Sequence[int]) -> str:
    """IREE skips a dispatch only if every count is 0, and CUDA refuses one that has some other."""
    counts = list(map(function.index, grid))
    has_work = function.index(1)
    for count in map(function.index, filter(is_open, grid)):
        has_work = function.value(f"arith.minsi {has_work}, {count} : index")
    if is_open(*grid):
        counts = [function.value(f"arith.muli {count}, {has_work} : index") for count in counts]
    return ", ".join(counts)


def _record(slots: Slots, commands: Sequence[tuple[str, Sequence[Dim]]]) -> str:
    function = Function(slots.entry.all_dims)
    zero, one = function.index(0), function.index(1)
    function.add(
        *(f"%{x} = arith.index_cast %{x}_i32 : i32 to index" for x in ("first", "stop", "times")),
        '%commands = hal.command_buffer.create device(%device : !hal.device) mode("None") '
        'categories("Transfer|Dispatch") affinity(%anywhere) '
        f"bindings({function.index(len(slots.sizes))}) : !hal.command_buffer",
        f"scf.for %time = {zero} to %times step {one} {{",
        f"scf.for %command = %first to %stop step {one} {{",
        "scf.index_switch %command",
    )
    for number, (callee, dims) in enumerate(commands):
        sizes = list(map(function.index, dims))
        kinds = ", ".join(["!hal.command_buffer", *["index"] * len(sizes)])
        call = f"util.call {callee}({', '.join(['%commands', *sizes])}) : ({kinds}) -> ()"
        function.add(f"case {number} {{", call, "scf.yield", "}")
    function.add(
        "default {}",
        "}",
        f"%repeats = arith.cmpi ugt, %times, {one} : index",
        f"scf.if %repeats {{ {_BARRIER} }}",
        "}",
        f"hal.command_buffer.finalize{_COMMANDS}",
        "util.return %commands : !hal.command_buffer",
    )
    arguments = ", ".join(
        ["%first_i32: i32, %stop_i32: i32, %times_i32: i32", *function.size_arguments]
    )
    name = slots.entry.function + RECORD_SUFFIX
    return function.text(
        f"util.func public @{name}({arguments}) -> !hal.command_buffer {NEVER_INLINED}"
    )


def _replay(slots: Slots) -> str:
    function, bindings = Function(), []
    arguments = ["%wait: !hal.fence", "%signal: !hal.fence", "%commands: !hal.command_buffer"]
    for slot, size in enumerate(slots.sizes):
        arguments += [f"%buffer{slot}: !hal.buffer", f"%offset{slot}: i64"]
        offset = function.value(f"arith.index_cast %offset{slot} : i64 to index")
        if is_open(size):  # The commands were recorded with the true size.
            whole = function.value(f"hal.buffer.length<%buffer{slot} : !hal.buffer> : index")
            length = function.value(f"arith.subi {whole}, {offset} : index")
        else:
            length = function.index(size)
        bindings.append(f"(%buffer{slot} : !hal.buffer)[{offset}, {length}]")
    submit = f"{QUEUE} wait(%wait) signal(%signal) commands(%commands)"
    if bindings:
        function.add(
            f"hal.device.queue.execute.indirect{submit} bindings([{', '.join(bindings)}]) "
            'flags("None")'
        )
    function.add("util.return")
    name = slots.entry.function + REPLAY_SUFFIX
    return function.text(f"util.func public @{name}({', '.join(arguments)}) {NEVER_INLINED}")
