"""A plan's commands given to CUDA one by one, for sizes that are too rare to be worth a graph."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import addressof, byref, c_size_t, c_uint, c_uint8, c_uint64, c_void_p
from typing import Any

from dotfuse.dialects.dims import Sizes
from dotfuse.runtime.cuda.kernels import CudaKernels
from dotfuse.runtime.cuda.queue import STREAM
from dotfuse.runtime.memory import Region
from dotfuse.runtime.plan import Command, Copy, Fill, Launch
from dotfuse.runtime.streams import address

_PROGRAMMATIC_SERIALIZATION = 6


class _LaunchAttribute(ctypes.Structure):
    _fields_ = (("kind", c_uint), ("padding", c_uint8 * 4), ("value", c_uint64 * 8))


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_memory", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attributes_count", c_uint),
    )


class _Form:
    """What the launches of one kernel on one grid share."""

    def __init__(self, launch: Launch, kernels: CudaKernels) -> None:
        self.function, export = kernels.find(launch)
        self._starts_early = _LaunchAttribute(_PROGRAMMATIC_SERIALIZATION, value=(1,))
        self.config = _LaunchConfig(
            block=export.block,
            shared_memory=export.shared_memory,
            stream=STREAM,
            attributes=addressof(self._starts_early),
            attributes_count=export.waits_for_itself,
        )
        self.constants = (c_uint64 * len(launch.constants))()
        self.has_work = False
        self._launch = launch

    def resize(self, sizes: Sizes) -> None:
        grid = sizes.of(self._launch.grid)
        self.has_work = all(grid)
        if self.has_work:
            self.config.grid[:] = grid
            self.constants[:] = [sizes[dim] for dim in self._launch.constants]


class Stream:
    """Arguments point at cells that launches share, so that a call sets each number once."""

    def __init__(
        self,
        kernels: CudaKernels,
        commands: Sequence[Command],
        constants: Sequence[Region],
        slots: int,
    ) -> None:
        self._kernels, self._cuda = kernels, kernels.queue.cuda
        self._cells = {place: c_uint64() for command in commands for place in command.places}
        self._moving = [(cell, place) for place, cell in self._cells.items() if place.slot < slots]
        for place, cell in self._cells.items():
            if place.slot >= slots:
                cell.value = address(constants[place.slot - slots]) + place.offset
        self._forms: dict[object, _Form] = {}
        self._commands: list[tuple[_Form | None, Any]] = [
            self._prepare(x) if isinstance(x, Launch) else (None, x) for x in commands
        ]

    def issue(self, slots: Sequence[Region], sizes: Sizes) -> None:
        for cell, place in self._moving:
            cell.value = address(slots[place.slot]) + place.offset
        for each in self._forms.values():
            each.resize(sizes)
        launch = self._cuda.cuLaunchKernelEx
        for form, work in self._commands:
            if form is None:
                self._transfer(work, sizes)
            elif form.has_work:
                launch(*work)

    def _prepare(self, launch: Launch) -> tuple[_Form, Any]:
        key = launch.kernel, launch.grid, launch.constants
        if key not in self._forms:
            self._forms[key] = _Form(launch, self._kernels)
        form = self._forms[key]
        pointers = [addressof(self._cells[place]) for place in launch.buffers]
        pointers += (addressof(form.constants) + 8 * i for i in range(len(launch.constants)))
        return form, (
            byref(form.config),
            form.function,
            (c_void_p * len(pointers))(*pointers),
            None,
        )

    def _transfer(self, command: Copy | Fill, sizes: Sizes) -> None:
        target, size = self._cells[command.target], sizes[command.size]
        if size and isinstance(command, Copy):
            self._cuda.cuMemcpyAsync(target, self._cells[command.source], c_size_t(size), STREAM)
        elif size and isinstance(command, Fill):
            fill = getattr(self._cuda, f"cuMemsetD{8 * command.pattern_size}Async")
            fill(target, c_uint(command.pattern), c_size_t(size // command.pattern_size), STREAM)
