"""A plan's commands as a CUDA graph, which is built once and pointed at each call's buffers.

IREE launches kernels one by one from a worker thread, at several times the cost.
"""

from __future__ import annotations

import ctypes
from collections import defaultdict
from collections.abc import Sequence
from ctypes import byref, c_size_t, c_uint, c_uint8, c_uint64, c_void_p
from functools import partial
from typing import Any

from dotfuse.dialects.dims import Sizes
from dotfuse.dialects.errors import DeviceError
from dotfuse.runtime.cuda.kernels import CudaKernels
from dotfuse.runtime.cuda.queue import STREAM
from dotfuse.runtime.memory import Region
from dotfuse.runtime.plan import Command, Copy, Fill, Launch, Stage
from dotfuse.runtime.streams import address

_DEVICE_MEMORY = 2
_PROGRAMMATIC_EDGE = (c_uint8 * 8)(1, 0, 1)
_BRIEF = 0.25
"""With this share of products that take one wave, early starts are worth more than the cache."""
_MAX_EDGES = 16
"""Between two stages. Past that, an empty node joins the first."""


class _KernelParameters(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_memory", c_uint),
        ("arguments", c_void_p),
        ("extra", c_void_p),
    )


class _FillParameters(ctypes.Structure):
    _fields_ = (
        ("target", c_uint64),
        ("pitch", c_size_t),
        ("pattern", c_uint),
        ("pattern_size", c_uint),
        ("width", c_size_t),
        ("height", c_size_t),
    )


class _CopyEnd(ctypes.Structure):
    _fields_ = (
        ("origin", c_size_t * 4),
        ("memory", c_uint),
        ("host", c_void_p),
        ("device", c_uint64),
        ("unused", c_size_t * 4),
    )


class _CopyParameters(ctypes.Structure):
    _fields_ = (("source", _CopyEnd), ("target", _CopyEnd), ("extent", c_size_t * 3))


class _Node:
    """One command, with the driver's parameters for it."""

    def __init__(self, command: Command, kernels: CudaKernels, sizes: Sizes) -> None:
        self.handle = c_void_p()
        self.function: c_void_p | None = None
        self.starts_early = self.spreads = False
        self.places = command.places
        self._parameters: ctypes.Structure
        self._context = () if isinstance(command, Launch) else (kernels.queue.context,)
        match command:
            case Launch():
                self.kind = "Kernel"
                (self.function, export), grid = kernels.find(command), sizes.of(command.grid)
                self.spreads = export.spreads(grid, kernels.units)
                self.starts_early = export.waits_for_itself
                count = len(command.buffers) + len(command.constants)
                values = (c_uint64 * count)(
                    *[0] * len(command.buffers), *sizes.of(command.constants)
                )
                self._cells = [c_uint64.from_buffer(values, 8 * i) for i in range(count)]
                self._arguments = (c_void_p * count)(*map(ctypes.addressof, self._cells))
                self._parameters = _KernelParameters(
                    self.function,
                    grid,
                    export.block,
                    export.memory_for(grid, kernels.units),
                    ctypes.addressof(self._arguments),
                )
            case Fill(_, size, pattern, pattern_size):
                self.kind = "Memset"
                width = size // pattern_size
                self._parameters = _FillParameters(0, 0, pattern, pattern_size, width, 1)
                self._cells = [c_uint64.from_buffer(self._parameters)]
            case Copy(_, _, size):
                self.kind = "Memcpy"
                end = _CopyEnd(memory=_DEVICE_MEMORY)
                self._parameters = copy = _CopyParameters(end, end, (size, 1, 1))
                offset = _CopyEnd.device.offset
                self._cells = [c_uint64.from_buffer(e, offset) for e in (copy.source, copy.target)]

    def parameters(self, addresses: Sequence[int]) -> tuple[Any, ...]:
        for cell, place in zip(self._cells, self.places, strict=False):
            cell.value = addresses[place.slot] + place.offset
        return (byref(self._parameters), *self._context)


class _Owner:
    """The driver's graph is destroyed once this is gone."""


class Graph:
    def __init__(
        self,
        kernels: CudaKernels,
        stages: Sequence[Stage],
        slots: Sequence[Region],
        constants: Sequence[Region],
        sizes: Sizes,
    ) -> None:
        self._kernels, self._constants, self._queue = kernels, constants, kernels.queue
        self._addresses = list(map(address, slots))
        self._constant_addresses = list(map(address, constants))
        self._stages = [[_Node(command, kernels, sizes) for command in x.commands] for x in stages]
        self._users: defaultdict[int, set[_Node]] = defaultdict(set)
        nodes = [node for stage in self._stages for node in stage]
        is_brief = sum(node.spreads for node in nodes) >= _BRIEF * len(nodes)
        for node in nodes:
            if is_brief and node.function:
                kernels.leave_room(node.function)
            for place in node.places:
                self._users[place.slot].add(node)
        self._executable = self._instantiate(self._addresses + self._constant_addresses)

    def launch(self, slots: Sequence[Region]) -> None:
        addresses = list(map(address, slots))
        if addresses != self._addresses:
            self._repoint(addresses)
            self._addresses = addresses
        self._queue.cuda.cuGraphLaunch(self._executable, STREAM)

    def _repoint(self, addresses: list[int]) -> None:
        """Launches that are already queued keep the addresses that they had."""
        pairs = enumerate(zip(addresses, self._addresses, strict=True))
        nodes = {node for slot, (new, old) in pairs if new != old for node in self._users[slot]}
        self._addresses = [0] * len(addresses)  # If this is interrupted, the next call redoes all.
        addresses = addresses + self._constant_addresses
        try:
            for node in nodes:
                update = getattr(self._queue.cuda, f"cuGraphExec{node.kind}NodeSetParams")
                update(self._executable, node.handle, *node.parameters(addresses))
        except DeviceError:
            # A copy cannot be pointed at memory of another kind, such as an expandable segment.
            self._executable = self._instantiate(addresses)

    def _instantiate(self, addresses: Sequence[int]) -> c_void_p:
        cuda = self._queue.cuda
        graph = cuda.handle("cuGraphCreate", 0)
        self._owner = owner = _Owner()
        self._queue.free_with(owner, partial(cuda.cuGraphDestroy, graph))
        can_overlap = cuda.has("cuGraphAddDependencies_v2")  # Since CUDA 12.3.
        previous: list[_Node] = []
        for stage in self._stages:
            before = [(node.handle, node.kind == "Kernel") for node in previous]
            if len(previous) > 1 and len(previous) * len(stage) > _MAX_EDGES:
                handles = _array([node.handle for node in previous])
                before = [(cuda.handle("cuGraphAddEmptyNode", graph, *handles), False)]
            follows_kernels = all(is_kernel for _, is_kernel in before)
            for node in stage:
                early = node.starts_early and follows_kernels and can_overlap
                after = _array([] if early else [handle for handle, _ in before])
                add = f"cuGraphAdd{node.kind}Node"
                node.handle = cuda.handle(add, graph, *after, *node.parameters(addresses))
                for handle, _ in before if early else ():
                    cuda.cuGraphAddDependencies_v2(
                        graph, byref(handle), byref(node.handle), _PROGRAMMATIC_EDGE, c_size_t(1)
                    )
            previous = stage
        executable = cuda.handle("cuGraphInstantiateWithFlags", graph, c_uint64(0))
        self._queue.free_with(owner, partial(cuda.cuGraphExecDestroy, executable))
        return executable


def _array(handles: Sequence[c_void_p]) -> tuple[Any, c_size_t]:
    return (c_void_p * len(handles))(*handles) if handles else None, c_size_t(len(handles))
