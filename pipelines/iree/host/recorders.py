"""`f.record` and `f.replay`, which `runtime/plan.py` describes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import accumulate, chain

from dotfuse.dialects.dims import Dim, is_open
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
_SIZES = "!util.list<i64>"
_GIVEN = {
    "%commands": "!hal.command_buffer",
    "%sizes": _SIZES,
    "%table": "!util.buffer",
    "%row": "index",
}
"""What every `_Recorder` takes."""


class _Recorder(Function):
    """It records one command, whose places and dimensions it finds in a row of the table."""

    def __init__(self, dims: Sequence[Dim]) -> None:
        super().__init__(load=lambda _, dim: self._size(dims.index(dim)))
        self.row: list[int] = []

    def looked_up(self, number: int) -> str:
        self.row.append(number)
        place = self.start(f"arith.addi %row, {self.index(len(self.row))} : index")
        return _entry(self, self.start, place)

    def _size(self, position: int) -> str:
        size = self.start(f"util.list.get %sizes[{self.looked_up(position)}] : {_SIZES}")
        return self.start(f"arith.index_cast {size} : i64 to index")


def recorders(slots: Slots, exports: Mapping[str, Export]) -> str:
    """Commands share a function if they differ only in their places and their dimensions' names.

    IREE is slow over each function, however short, and a network's layers repeat a few commands.
    """
    numbers: dict[str, int] = {}
    header = f"({', '.join(map(': '.join, _GIVEN.items()))}) {NEVER_INLINED}"

    @cache  # The trips of a loop that is written out repeat a few commands.
    def row_of(command: Command, ends_stage: bool) -> tuple[int, ...]:
        """The number of its function, and then all that this looks up."""
        function = _Recorder(slots.entry.all_dims)
        _add_command(function, slots, command, exports)
        function.add(*[_BARRIER] * ends_stage, "util.return")
        return numbers.setdefault(function.text(header), len(numbers)), *function.row

    runs = (step for step in each_step(slots.plan.steps) if isinstance(step, Run))
    rows = [
        row_of(command, position == len(stage.commands))
        for run in runs
        for stage in run.stages
        for position, command in enumerate(stage.commands, 1)
    ]
    names = [f"@{slots.entry.function}.command{number}" for number in numbers.values()]
    written = map("util.func private {}{}".format, names, numbers)
    return "\n".join([*written, _record(slots, names, _table(rows)), _replay(slots)])


def _table(rows: Sequence[tuple[int, ...]]) -> list[int]:
    """Where each command's row starts, and then the distinct rows. A buffer cannot be empty."""
    distinct = list(dict.fromkeys(rows))
    starts = dict(zip(distinct, accumulate(map(len, distinct), initial=len(rows)), strict=False))
    return [*map(starts.__getitem__, rows), *chain.from_iterable(distinct)] or [0]


def _entry(function: Function, add: Callable[[str], str], place: str) -> str:
    """The table's entry at a place, as an index. `add` puts each op into the function."""
    size, whole = function.index(_ENTRY_BYTES), add("util.buffer.size %table : !util.buffer")
    start = add(f"arith.muli {place}, {size} : index")
    entry = add(f"util.buffer.load %table[{start} for {size}] : !util.buffer{{{whole}}} -> i64")
    return add(f"arith.index_cast {entry} : i64 to index")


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


def _record(slots: Slots, callees: Sequence[str], table: Sequence[int]) -> str:
    function = Function(slots.entry.all_dims)
    zero, one, count = (function.index(n) for n in (0, 1, len(function.sizes)))
    function.add(
        f"%sizes = util.list.create {count} : {_SIZES}",
        f"util.list.resize %sizes, {count} : {_SIZES}",
    )
    for position, size in enumerate(function.sizes):
        wide = function.value(f"arith.index_cast {size} : index to i64")
        function.add(f"util.list.set %sizes[{function.index(position)}], {wide} : {_SIZES}")
    function.add(
        *(f"%{x} = arith.index_cast %{x}_i32 : i32 to index" for x in ("first", "stop", "times")),
        '%commands = hal.command_buffer.create device(%device : !hal.device) mode("None") '
        'categories("Transfer|Dispatch") affinity(%anywhere) '
        f"bindings({function.index(len(slots.sizes))}) : !hal.command_buffer",
        f"%table = util.buffer.constant : !util.buffer = dense<{table}> : tensor<{len(table)}xi64>",
        f"scf.for %time = {zero} to %times step {one} {{",
        f"scf.for %command = %first to %stop step {one} {{",
    )
    row = _entry(function, function.value, "%command")
    function.add(f"scf.index_switch {_entry(function, function.value, row)}")
    kinds = ", ".join(_GIVEN.values())
    for number, callee in enumerate(callees):
        call = f"util.call {callee}(%commands, %sizes, %table, {row}) : ({kinds}) -> ()"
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
