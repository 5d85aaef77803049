"""Allocating and copying buffers, in the file's own functions. Each waits until it is done."""

from __future__ import annotations

from collections.abc import Sequence

from dotfuse.dialects.dims import ceil_div, maximum
from dotfuse.pipelines.iree.host.text import NEVER_INLINED, ON_DEVICE, QUEUE, USAGE, Function
from dotfuse.runtime.plan import WORD

BUFFER = "!hal.buffer"
ALLOCATOR = "%allocator = hal.device.allocator<%device : !hal.device> : !hal.allocator"
_MOVED, _FITTED = "@buffer.moved", "@buffer.fitted"
_MOST_FENCES = 32
"""That IREE's runtime can wait for at once."""


def allocated(function: Function, sizes: Sequence[str]) -> list[str]:
    memory = function.value(f"hal.memory_type<{ON_DEVICE}> : i32")
    usage = function.value(f'hal.buffer_usage<"{USAGE}"> : i32')
    fences = [function.fence() for _ in sizes]
    blocks = [
        function.value(
            f"hal.device.queue.alloca{QUEUE} wait(%now) signal({fence}) "
            f"pool({function.constant(0, 'i64')}) type({memory}) usage({usage}) "
            f'flags("None") : {BUFFER}{{{size}}}'
        )
        for size, fence in zip(sizes, fences, strict=True)
    ]
    for first in range(0, len(fences), _MOST_FENCES):
        function.wait(", ".join(fences[first : first + _MOST_FENCES]))
    return blocks


def free(function: Function, buffer: str) -> None:
    queued(function, f"dealloca{{}} buffer({buffer} : {BUFFER})")


def copy(function: Function, source: tuple[str, int], target: tuple[str, int], size: str) -> None:
    """Each end is a buffer and an offset."""
    ends = (f"({buffer} : {BUFFER})[{function.index(at)}]" for buffer, at in (source, target))
    queued(function, "copy{{}} source{} target{} length({})".format(*ends, size))


def on_host(function: Function, source: tuple[str, int], size: int) -> str:
    """A copy of some bytes, which `hal.buffer.load` can read."""
    function.add(ALLOCATOR)
    memory = function.value('hal.memory_type<"HostLocal|DeviceVisible"> : i32')
    usage = function.value('hal.buffer_usage<"Transfer|Mapping"> : i32')
    staging = function.value(
        "hal.allocator.allocate<%allocator : !hal.allocator> affinity(%anywhere) "
        f"type({memory}) usage({usage}) : {BUFFER}{{{function.index(whole_words(size))}}}"
    )
    copy(function, source, (staging, 0), function.index(size))
    return staging


def moved(function: Function, buffer: str, held: int, size: int) -> str:
    """A new buffer of some size, which begins with the `held` bytes of another."""
    lengths = function.indices([held, whole_words(size)])
    kind = f"({BUFFER}, index, index) -> {BUFFER}"
    return function.value(f"util.call {_MOVED}({buffer}, {lengths}) : {kind}")


def fitted(function: Function, block: str, size: int) -> str:
    """The block, or if it is smaller than this, a larger one that replaces it."""
    kind = f"({BUFFER}, index) -> {BUFFER}"
    return function.value(
        f"util.call {_FITTED}({block}, {function.index(whole_words(size))}) : {kind}"
    )


def shared_functions() -> str:
    """The text of the functions that `moved` and `fitted` call."""
    moving, fitting = Function(), Function()
    (new,) = allocated(moving, ["%size"])
    moving.add(f"%any = arith.cmpi ne, %held, {moving.index(0)} : index", "scf.if %any {")
    copy(moving, ("%old", 0), (new, 0), "%held")
    moving.add("}", f"util.return {new} : {BUFFER}")
    fitting.add(
        f"%held = hal.buffer.length<%old : {BUFFER}> : index",
        "%is_small = arith.cmpi slt, %held, %size : index",
        f"%block = scf.if %is_small -> {BUFFER} {{",
        f"%new = util.call {_MOVED}(%old, %held, %size) : ({BUFFER}, index, index) -> {BUFFER}",
    )
    free(fitting, "%old")
    fitting.add(f"scf.yield %new : {BUFFER}", "} else {", f"scf.yield %old : {BUFFER}", "}")
    fitting.add(f"util.return %block : {BUFFER}")
    header = f"util.func private {{}}(%old: {BUFFER}, {{}}%size: index) -> {BUFFER} "
    return "\n".join(
        [
            moving.text(header.format(_MOVED, "%held: index, ") + NEVER_INLINED),
            fitting.text(header.format(_FITTED, "") + NEVER_INLINED),
        ]
    )


def queued(function: Function, op: str) -> None:
    """Queues an op and waits for it. Its fences take the place of `{}`."""
    done = function.fence()
    fenced = op.format(f"{QUEUE} wait(%now) signal({done})")
    function.add(f'hal.device.queue.{fenced} flags("None")')
    function.wait(done)


def whole_words(size: int) -> int:
    """A device may refuse an empty buffer, and may touch all of a word."""
    return ceil_div(maximum(size, 1), WORD) * WORD
