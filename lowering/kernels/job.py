"""The work of one `mlir_op`, as a list of launches over its inputs, results and scratch."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from iree.compiler import ir

from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.dims import indicator, lowest
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ops.networks import Attention
from dotfuse.dialects.ops.views import MultiBroadcast
from dotfuse.lowering.kernels import ptx
from dotfuse.lowering.kernels.bindings import Argument, Bindings, Launch, Source, Tensor
from dotfuse.lowering.kernels.buffers import MAX_SHORT_ELEMENTS
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.emitter import Kernel
from dotfuse.lowering.tensors import parts_of


def is_never_addressed(value: Instruction) -> bool:
    """Whether it is a broadcast that only attention reads, by coordinates, so any size will do."""
    is_spread = isinstance(value.op, MultiBroadcast)
    return is_spread and all(isinstance(user.op, Attention) for user in value.users)


def needs_long_indices(value: Instruction) -> bool:
    """Whether it has too many elements for a GPU's usual indices of 32 bits."""
    is_long = any(lowest(shape.elements) > MAX_SHORT_ELEMENTS for shape in parts_of(value.shape))
    return is_long and not is_never_addressed(value)


@dataclass(frozen=True)
class Job:
    """The launches run in order. Any tensor that they write and that is no result is scratch."""

    module: Module
    sources: Mapping[Instruction, Source]
    """Where each of the module's parameters is found."""
    results: Sequence[Tensor]
    constants: Collection[Instruction]
    """The parameters whose values are known at compile time."""
    name: str
    device: Device
    destination: ir.Module
    launches: list[Launch] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)
    packings: dict[Hashable, Argument] = field(default_factory=dict)
    """The repacked constants, which all its kernels share."""
    only_if: Sequence[bool] = ()
    """Comparisons of open lengths. It adds launches only for the sizes where they all hold."""
    live: Sequence[str] = ()
    """The dimensions whose sizes its kernels load from a buffer."""

    @staticmethod
    def of(
        module: Module,
        constants: Collection[Instruction],
        name: str,
        device: Device,
        destination: ir.Module,
    ) -> Job:
        sources = {value: Argument(i) for i, value in enumerate(module.bound_parameters)}
        results = list(map(Tensor, module.get_output_shapes()))
        return Job(module, sources, results, constants, name, device, destination)

    @property
    def on_cpu(self) -> bool:
        return self.device.can(Ability.HOST_CODE)

    @property
    def stage_prefix(self) -> str:
        """What the names of its kernels begin with, if it is cut into stages."""
        return f"{self.name}_stage"

    @property
    def is_staged(self) -> bool:
        return any(launch.symbol.startswith(self.stage_prefix) for launch in self.launches)

    @contextmanager
    def kernel(self, role: str = "", only_if: Sequence[bool] = ()) -> Iterator[Elements]:
        """Adds a launch of the kernel that is emitted inside. Its role tells it from the others.

        It runs only at the sizes where the comparisons `only_if` all hold.
        """
        symbol = f"{self.name}_{len(self.launches)}_{role}" if role else self.name
        long = any(map(needs_long_indices, self.module))
        with ir.InsertionPoint.at_block_begin(self.destination.body):
            self.kernels.append(
                kernel := Kernel(symbol, self.device, long_indices=long, live=self.live)
            )
        kernel.only_if = only_if = [*self.only_if, *only_if]
        bindings = Bindings(kernel, self.sources, self.results, self.constants, self.packings)
        with ir.InsertionPoint(kernel.entry):
            yield Elements(self.module, bindings)
        for buffer in bindings.constant_buffers() if kernel.starts_early else ():
            if buffer.subspans:
                ptx.prefetch_constant(buffer, kernel.prefetched_bytes)
        self.launches.append(replace(bindings.finish(), is_on=math.prod(map(indicator, only_if))))

    def in_turns(self) -> list[list[Launch]]:
        """The launches in order. Size classes take one turn together, since only one will run."""
        turns: list[list[Launch]] = []
        for launch in self.launches:
            if (
                launch.is_class
                and turns
                and turns[-1][0].is_class
                and turns[-1][0].writes == launch.writes
            ):
                turns[-1].append(launch)
            else:
                turns.append([launch])
        return turns

    def discard(self) -> None:
        """Forgets the launches, and removes their kernels from the MLIR module."""
        self.launches.clear()
        while self.kernels:
            self.kernels.pop().source.erase()
