"""Putting the weights on the device as IREE loads the file."""

from __future__ import annotations

from collections.abc import Mapping

from dotfuse.pipelines.iree.host.text import ON_DEVICE, QUEUE, USAGE, Function
from dotfuse.pipelines.planning.placing import EMBEDDED_NAME
from dotfuse.runtime.plan import Constant
from dotfuse.runtime.weights import SCOPE

_KIND = "type(%memory) usage(%usage)"
_KINDS = (
    f"%memory = hal.memory_type<{ON_DEVICE}> : i32",
    f'%usage = hal.buffer_usage<"{USAGE}|SharingImmutable"> : i32',
)


def loading(names: Mapping[Constant, str]) -> str:
    """A global for each constant, and the initializer that fills them."""
    function = Function()
    function.add(*_KINDS)
    external = [constant for constant in names if constant.external]
    buffers = dict(zip(external, _load_parameters(function, external), strict=True))
    for constant, name in names.items():
        buffer = buffers.get(constant) or _load_member(function, constant.size)
        function.add(f"util.global.store {buffer}, {name} : !hal.buffer")
    function.add("util.return")
    declared = (f"util.global private {name} : !hal.buffer" for name in names.values())
    return "\n".join([*declared, function.text("util.initializer")])


def _load_parameters(function: Function, constants: list[Constant]) -> list[str]:
    if not constants:
        return []

    def text(content: str) -> str:
        return function.value(f'util.buffer.constant : !util.buffer = "{content}"')

    scope, start, done = text(SCOPE), function.constant(0, "i64"), function.fence()
    parameters = ", ".join(
        f"{scope}::{text(x.name)}[{start}] : !hal.buffer{{{function.index(x.size)}}}"
        for x in constants
    )
    buffers = function.values(
        f"io_parameters.load{QUEUE} wait(%now) signal({done}) {_KIND} {{{parameters}}}",
        len(constants),
    )
    function.wait(done)
    return buffers


def _load_member(function: Function, size: int) -> str:
    """The device uses the file's own bytes if it can. Data with a media type becomes a member."""
    zero, length = function.index(0), function.index(size)
    allocator = "<%allocator : !hal.allocator>"
    function.add(
        f'%data = util.buffer.constant "{EMBEDDED_NAME}" '
        '<alignment = 64, mime_type = "application/octet-stream"> : !util.buffer = '
        "dense<0> : tensor<1xi8>",  # `embedding.py` puts the weights in its place.
        "%allocator = hal.device.allocator<%device : !hal.device> : !hal.allocator",
        f"%is_mapped, %mapped = hal.allocator.import{allocator} source(%data : !util.buffer)"
        f"[{zero}, {length}] affinity(%anywhere) {_KIND} : i1, !hal.buffer",
        "%member = scf.if %is_mapped -> !hal.buffer {",
        "scf.yield %mapped : !hal.buffer",
        "} else {",
        f"%copy = hal.allocator.allocate{allocator} affinity(%anywhere) {_KIND} "
        f": !hal.buffer{{{length}}}",
        "%file = hal.ex.file.from_memory device(%device : !hal.device) affinity(%anywhere) "
        f"access(Read) buffer(%data : !util.buffer)[{zero} for {length}] "
        f"flags({function.constant(0, 'i32')}) : !hal.file",
    )
    done = function.fence()
    function.add(
        f"hal.device.queue.read{QUEUE} wait(%now) signal({done}) "
        f"source(%file : !hal.file)[{function.constant(0, 'i64')}] "
        f'target(%copy : !hal.buffer)[{zero}] length({length}) flags("None")'
    )
    function.wait(done)
    function.add("scf.yield %copy : !hal.buffer", "}")
    return "%member"
