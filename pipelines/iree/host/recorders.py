"""`f.record` and `f.replay`, which `runtime/plan.py` describes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import accumulate, chain
from typing import NamedTuple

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
_ENTRY_BYTES = 8


class _Callee(NamedTuple):
    """A function that records one command."""

    text: str
    """All that follows its name."""
    dims: tuple[Dim, ...]


class _Recorder(Function):
    """It is given the `%table`, and the `%row` there of the command that it is to record."""

    def __init__(self, dims: Sequence[Dim]) -> None:
        super().__init__(dims)
        self.row: list[int] = []

    def looked_up(self, number: int) -> str:
        self.row.append(number)
        place = self.value(f"arith.addi %row, {self.index(len(self.row))} : index")
        return _entry(self, place)


def recorders(slots: Slots, exports: Mapping[str, Export]) -> str:
    """Commands that differ only in their places share a function, which finds those in a table.

    IREE is slow over each function, however short, and a network's layers repeat a few commands.
    """
    callees: dict[_Callee, int] = {}

    @cache  # The trips of a loop that is written out repeat a few commands.
    def row_of(command: Command, ends_stage: bool) -> tuple[int, ...]:
        """The number of its function, and then all that this looks up."""
        used = {dim.name for dim in dims_in(_lengths_of(command))}
        dims = tuple(dim for dim in slots.entry.all_dims if dim.name in used)
        function = _Recorder(dims)
        _add_command(function, slots, command, exports)
        function.add(*[_BARRIER] * ends_stage, "util.return")
        given = ["%commands: !hal.command_buffer", "%table: !util.buffer", "%row: index"]
        text = function.text(f"({', '.join(given + function.size_arguments)}) {NEVER_INLINED}")
        return callees.setdefault(_Callee(text, dims), len(callees)), *function.row

    runs = (step for step in each_step(slots.plan.steps) if isinstance(step, Run))
    rows = [
        row_of(command, position == len(stage.commands))
        for run in runs
        for stage in run.stages
        for position, command in enumerate(stage.commands, 1)
    ]
    named = {f"@{slots.entry.function}.command{number}": x for x, number in callees.items()}
    written = (f"util.func private {name}{callee.text}" for name, callee in named.items())
    return "\n".join([*written, _record(slots, named, _table(rows)), _replay(slots)])


def _table(rows: Sequence[tuple[int, ...]]) -> list[int]:
    """Where each command's row starts, and then the distinct rows."""
    distinct = list(dict.fromkeys(rows))
    starts = dict(zip(distinct, accumulate(map(len, distinct), initial=len(rows)), strict=False))
    return [*map(starts.__getitem__, rows), *chain.from_iterable(distinct)] or [0]


def _entry(function: Function, place: str) -> str:
    """The table's entry at a place, as an index."""
    size = function.index(_ENTRY_BYTES)
    start = function.value(f"arith.muli {place}, {size} : index")
    whole = function.value("util.buffer.size %table : !util.buffer")
    entry = function.value(
        f"util.buffer.load %table[{start} for {size}] : !util.buffer{{{whole}}} -> i64"
    )
    return function.value(f"arith.index_cast {entry} : i64 to index")


def _lengths_of(command: Command) -> list[int]:
    match command:
        case Launch(grid=grid, sizes=sizes, constants=constants):
            return [*grid, *sizes, *constants]
        case Fill(size=size) | Copy(size=size):
            return [size]


def _add_command(
    function: _Recorder, slots: Slots, command: Command, exports: Mapping[str, Export]
) -> None:
    def buffer(place: Place) -> str:
        """A constant is bound now, and any other slot when the commands are submitted."""
        if slots.is_constant(place.slot):
            return f"({slots.load_constant(function, place.slot)} : !hal.buffer)"
        return f"({function.looked_up(place.slot)} : index)"

    def extent(place: Place, *size: int) -> str:
        numbers = [function.looked_up(place.offset), *map(function.index, size)]
        return f"{buffer(place)}[{', '.join(numbers)}]"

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


def _record(slots: Slots, callees: Mapping[str, _Callee], table: Sequence[int]) -> str:
    function = Function(slots.entry.all_dims)
    zero, one = function.index(0), function.index(1)
    function.add(
        *(f"%{x} = arith.index_cast %{x}_i32 : i32 to index" for x in ("first", "stop", "times")),
        '%commands = hal.command_buffer.create device(%device : !hal.device) mode("None") '
        'categories("Transfer|Dispatch") affinity(%anywhere) '
        f"bindings({function.index(len(slots.sizes))}) : !hal.command_buffer",
        f"%table = util.buffer.constant : !util.buffer = dense<{table}> : tensor<{len(table)}xi64>",
        f"scf.for %time = {zero} to %times step {one} {{",
        f"scf.for %command = %first to %stop step {one} {{",
    )
    row = _entry(function, "%command")
    function.add(f"scf.index_switch {_entry(function, row)}")
    for number, (name, callee) in enumerate(callees.items()):
        indices = [row, *map(function.index, callee.dims)]
        kinds = ", ".join(["!hal.command_buffer", "!util.buffer", *["index"] * len(indices)])
        call = f"util.call {name}(%commands, %table, {', '.join(indices)}) : ({kinds}) -> ()"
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
