"""Following a plan on ROCm: its commands go to HIP one by one, with arguments made beforehand."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from ctypes import addressof, c_size_t, c_uint, c_uint32, c_void_p
from functools import partial
from typing import Any

from iree.runtime.flags import parse_flags

from dotfuse.dialects.dims import Sizes
from dotfuse.runtime.archive import Archive
from dotfuse.runtime.direct import DirectRunner
from dotfuse.runtime.hal.queue import device_at
from dotfuse.runtime.memory import Launcher, Region
from dotfuse.runtime.plan import Command, Copy, Launch, Place, working_stages
from dotfuse.runtime.rocm.api import ANY_DIRECTION, STREAM, library
from dotfuse.runtime.rocm.kernels import HipKernels
from dotfuse.runtime.rocm.queue import HipQueue
from dotfuse.runtime.runner import Excerpt


class HipRunner(DirectRunner):
    def __init__(self, archive: Archive, queue: HipQueue) -> None:
        super().__init__(archive, queue)
        self._kernels = HipKernels(queue, archive.read_member)

    def open_in_iree(self) -> Any:
        # By itself, IREE tries only the library's name that has no version.
        parse_flags(f"--hip_dylib_path=file:{library().name}")
        return device_at(f"hip://{self._queue.found.ordinal}")

    def record(self, excerpt: Excerpt, slots: Sequence[Region], sizes: Sizes) -> Launcher:
        commands = [x for stage in working_stages(excerpt.stages, sizes) for x in stage.commands]
        constants = self._constants_of(excerpt.plan)
        return Calls(self._kernels, commands * excerpt.times, constants, sizes).launch

    def _load(self, launches: Iterable[Launch]) -> None:
        for launch in launches:
            self._kernels.find(launch)


class Calls:
    """Commands at fixed sizes. Their addresses are cells, which HIP reads during each call."""

    def __init__(
        self,
        kernels: HipKernels,
        commands: Sequence[Command],
        constants: Sequence[Region],
        sizes: Sizes,
    ) -> None:
        self._kernels, self._constants = kernels, constants
        self._addresses: dict[Place, c_void_p] = {
            place: c_void_p() for command in commands for place in command.places
        }
        self._words: dict[int, c_uint32] = {}
        self._calls = [self._call_of(command, sizes) for command in commands]

    def launch(self, slots: Sequence[Region]) -> None:
        starts = [region.buffer + region.offset for region in (*slots, *self._constants)]
        for place, cell in self._addresses.items():
            cell.value = starts[place.slot] + place.offset
        for call in self._calls:
            call()

    def _call_of(self, command: Command, sizes: Sizes) -> Callable[[], None]:
        hip, cells = library(), [self._addresses[place] for place in command.places]
        if isinstance(command, Launch):
            words = [self._words.setdefault(n, c_uint32(n)) for n in sizes.of(command.constants)]
            pointers = [*map(addressof, cells), *map(addressof, words)]
            function, block, shared_memory = self._kernels.find(command)
            shape = map(c_uint, (*sizes.of(command.grid), *block, shared_memory))
            arguments = (c_void_p * len(pointers))(*pointers)
            return partial(hip.hipModuleLaunchKernel, function, *shape, STREAM, arguments, None)
        if isinstance(command, Copy):
            (source, target), size = cells, c_size_t(command.size)
            return partial(hip.hipMemcpyAsync, target, source, size, ANY_DIRECTION, STREAM)
        fill = getattr(hip, f"hipMemsetD{8 * command.pattern_size}Async")
        count = c_size_t(command.size // command.pattern_size)
        return partial(fill, *cells, c_uint(command.pattern), count, STREAM)
