"""`main` and the other entry functions, by which IREE's own runtime follows a plan."""

from __future__ import annotations

from dotfuse.dialects.ir.shape import Shape
from dotfuse.lowering.types import tensor_type
from dotfuse.pipelines.iree.host import transfers, views
from dotfuse.pipelines.iree.host.slots import Slots
from dotfuse.pipelines.iree.host.steps import Steps, check, check_range
from dotfuse.pipelines.iree.host.text import USAGE, Function
from dotfuse.pipelines.iree.variants import asking_for_architecture
from dotfuse.runtime.plan import function_on
from dotfuse.runtime.signature import Specialization


def declaration(entry: Specialization) -> str:
    """The function's type, as IREE's tools show it."""
    inputs = (f"%input{i}: {tensor_type(x)}" for i, x in enumerate(entry.arguments.values()))
    outputs = (f"%output{i}: {tensor_type(x.shape)}" for i, x in enumerate(entry.results))
    return f"sync func @{entry.function}({', '.join(inputs)}) -> ({', '.join(outputs)})"


def entry_function(slots: Slots) -> str:
    """It takes a view for each input, allocates the blocks, and returns when the work is done.

    It leaves the caller's state as it is, and works on a copy.
    """
    entry = slots.entry
    function = Function(entry.all_dims)
    function.add(transfers.ALLOCATOR)
    _bind_dims(function, entry)
    buffers = [_checked(function, *item) for item in enumerate(entry.arguments.values())]
    for slot, x in enumerate(entry.state, len(entry.inputs)):
        buffers[slot] = transfers.moved(function, buffers[slot], x.before.bytes, slots.sizes[slot])
    sizes = (function.index(transfers.whole_words(size)) for size in slots.plan.blocks)
    steps = Steps(slots, function, buffers + transfers.allocated(function, list(sizes)))
    steps.add(slots.plan.steps)
    function.add(views.returning(steps.finish()))
    header = views.header(entry.function, len(entry.arguments), len(entry.results))
    return "\n".join([*steps.written, function.text(header)])


def choosing_function(entry: Specialization, architectures: int) -> str:
    """In a file of several architectures, it calls the entry function of the one in use."""
    function, count = Function(), len(entry.results)
    given = [f"%view{position}" for position in range(len(entry.arguments))]
    function.add(asking_for_architecture("%architecture"))
    chosen = function.value("arith.index_cast %architecture : i32 to index")
    kinds = views.types(count)
    results = function.values(f"scf.index_switch {chosen} -> {kinds}", count) if count else []
    function.add(*[f"scf.index_switch {chosen}"] * (not count))
    for position in (*range(1, architectures), 0):
        function.add(f"case {position} {{" if position else "default {")
        name = function_on(entry.function, position)
        if count:
            found = views.call(function, name, given, count)
            function.add(f"scf.yield {', '.join(found)} : {kinds}", "}")
        else:
            call = f"util.call @{name}({', '.join(given)}) : ({views.types(len(given))}) -> ()"
            function.add(call, "scf.yield", "}")
    function.add(views.returning(results))
    return function.text(views.header(entry.function, len(given), count))


def _bind_dims(function: Function, entry: Specialization) -> None:
    """Defines the sizes, and checks them. A message numbers a dimension as the signature does."""
    names = list(entry.arguments)
    for dim, name, axis, factor, rest in entry.binder().sources:
        view = f"<%view{names.index(name)} : {views.VIEW}>"
        length = function.start(f"hal.buffer_view.dim{view}[{axis}] : index")
        multiple = function.start(f"arith.subi {length}, {function.index(rest)} : index")
        size, which = function.index(dim), f"dimension {entry.dims.index(dim)}"
        function.start(f"arith.floordivsi {multiple}, {function.index(factor)} : index", size)
        check_range(function, dim, size, f"input{names.index(name)} takes {which}")
    for dim in entry.inner_dims:
        function.start(f"arith.constant {dim.min} : index", function.index(dim))
    check(function, entry.requirements)


def _checked(function: Function, position: int, shape: Shape) -> str:
    view, message = f"<%view{position} : {views.VIEW}>", f'message("input{position}")'
    function.add(f"hal.buffer_view.assert{view} {message} {views.layout(function, shape)}")
    buffer = function.value(f"hal.buffer_view.buffer{view} : !hal.buffer")
    function.add(
        f"hal.buffer.assert<{buffer} : !hal.buffer> {message} "
        f"allocator(%allocator : !hal.allocator) minimum_length({function.index(shape.bytes)}) "
        f'type(DeviceVisible) usage("{USAGE}")'
    )
    return buffer
