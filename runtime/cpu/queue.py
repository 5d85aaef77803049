"""The CPU as a queue. Work is done by the time that it is queued, and all memory is the host's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from ctypes import c_void_p
from typing import Any

import numpy as np
from iree.runtime import BufferUsage
from iree.runtime._binding import create_hal_driver, parse_flags

from dotfuse.dialects.ir.dtypes import Array
from dotfuse.runtime.cpu.library import Library
from dotfuse.runtime.cpu.team import Team
from dotfuse.runtime.cpu.threads import with_enough_stack
from dotfuse.runtime.found import Found
from dotfuse.runtime.hal.queue import HOST_MEMORY, HalQueue
from dotfuse.runtime.memory import Block, Lease, Region, bytes_at

_HUGE_PAGE = 2 << 20


class HostQueue(HalQueue):
    def __init__(self, found: Found, threads: int) -> None:
        parse_flags(f"--task_topology_group_count={threads}")
        name = "local-task" if threads > 1 else "local-sync"
        device = with_enough_stack(lambda: create_hal_driver(name).create_default_device())
        super().__init__(found, device)
        self._threads = threads
        self._team: Team | None = None

    def team(self, library: Library) -> Team:
        """Its threads. They start with the first file that is loaded, and run that file's loop."""
        self._team = self._team or Team(self._threads, library)
        return self._team

    def copy(self, sources: Sequence[Region], targets: Sequence[Region]) -> None:
        if any(source.lease.block.host is None for source in sources):  # IREE allocated it.
            super().copy(sources, targets)
        else:
            for source, target in zip(sources, targets, strict=True):
                target.host_bytes()[: source.size] = source.host_bytes()

    def upload(self, arrays: Sequence[Array], targets: Sequence[Region]) -> None:
        for array, target in zip(arrays, targets, strict=True):
            target.host_bytes()[:] = array

    def download(self, sources: Sequence[Region], arrays: Sequence[Array]) -> None:
        for source, array in zip(sources, arrays, strict=True):
            array[:] = source.host_bytes()

    def at(self, address: int, size: int, owner: object) -> Region:
        """The address must be aligned, and the size above 0."""
        return Region(Lease(self._block_of(bytes_at(c_void_p(address), size, owner))), 0, size)

    def fetch(self, source: Region) -> Callable[[], Array]:
        return source.host_bytes().copy().view

    def _submit(self, function: Any, *arguments: Any) -> None:
        try:
            super()._submit(function, *arguments)
        finally:
            self._timeline.wait(self._last)

    def _allocate(self, size: int) -> Block:
        """A large block starts on a huge page, which numpy asks Linux for from 4 MiB up."""
        if size < _HUGE_PAGE:
            return self._allocate_mapped(HOST_MEMORY, BufferUsage.DEFAULT, size)
        memory = np.empty(size + _HUGE_PAGE, np.uint8)
        return self._block_of(memory[-memory.ctypes.data % _HUGE_PAGE :][:size])

    def _block_of(self, host: Array) -> Block:
        return Block(self.hal.from_dlpack_capsule(host.__dlpack__()).get_buffer(), host)
