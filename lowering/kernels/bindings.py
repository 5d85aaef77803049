"""A kernel's bindings: which buffers a dispatch passes to it, and which are repacked."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from iree.compiler import ir

from dotfuse.dialects.ir.builtins import Parameter
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.shape import Shape
from dotfuse.lowering.kernels.buffers import Buffer
from dotfuse.lowering.kernels.emitter import Kernel, Unschedulable, pipeline_layout
from dotfuse.lowering.kernels.nibbles import NibbleBuffer
from dotfuse.lowering.kernels.views import constant_chain

Repack: TypeAlias = Callable[[Array], Array]


@dataclass(frozen=True)
class Argument:
    """One of the `mlir_op`'s inputs, to be repacked at compile time if `repack` is given."""

    position: int
    repack: Repack | None = None


@dataclass(frozen=True, eq=False)
class Tensor:
    """A result of the `mlir_op`, or its scratch. It holds garbage until a launch writes it."""

    shape: Shape
    start: int = 0
    """How many elements come before it in its buffer, as a state's do before its new rows."""


@dataclass(frozen=True)
class LiveSizes:
    """The words that hold the sizes of the live dimensions."""


Source: TypeAlias = Argument | Tensor


@dataclass(frozen=True)
class Launch:
    """One run of a kernel, whose bindings are `reads` and then `writes`.

    It may read what it writes. A tensor that an earlier launch wrote is updated in place, and then
    is the only one that the launch writes.
    """

    symbol: str
    reads: tuple[Source | LiveSizes, ...]
    writes: tuple[Tensor, ...]
    grid: tuple[int, ...]
    overwritable: frozenset[int]
    """Positions in `reads` whose memory its only write may share."""
    constants: tuple[int, ...] = ()
    """The lengths that it takes, most of which are dimensions."""
    is_on: int = 1
    """An open length that is 1 at the sizes for which it runs, and 0 at the others."""
    is_class: bool = False
    """It is one of the size classes that compute its writes, of which one runs at any size."""
    is_copy: bool = False
    """It only copies its read to its write, so a plan may instead give both the same memory."""


class Bindings:
    """Binds a buffer when the kernel first asks for it."""

    def __init__(
        self,
        kernel: Kernel,
        sources: Mapping[Instruction, Source],
        results: Sequence[Tensor],
        constants: Collection[Instruction],
        packings: dict[Hashable, Argument],
    ) -> None:
        self.kernel = kernel
        self._packings = packings
        self._sources = dict(sources)
        self.constants = constants
        self._inputs: dict[Instruction, Buffer] = {}
        self._reads: dict[Hashable, tuple[Source | LiveSizes, Buffer]] = {}
        self._writes: dict[Tensor, Buffer] = {}
        self._repacked: dict[Hashable, Instruction] = {}
        self.overwritable: Collection[Instruction] = ()
        """Parameters of which each element is read only to make the same element of the only
        result, by the one thread that stores that."""
        self.results = list(map(self.writing, results))
        if kernel.live:
            sizes = Buffer(kernel, Shape(DType.I32, [len(kernel.live)]), writable=False)
            self._reads[LiveSizes()] = LiveSizes(), sizes
            kernel.live_sizes = sizes.scalars

    def input(self, parameter: Instruction) -> Buffer:
        if parameter not in self._inputs:
            self._inputs[parameter] = self._bind(parameter)
        return self._inputs[parameter]

    def _bind(self, parameter: Instruction) -> Buffer:
        source = self._sources[parameter]
        if isinstance(source, Tensor):
            return self.reading(source)
        buffer = Buffer(self.kernel, parameter.shape, writable=False)
        if parameter in self.constants and parameter.shape.dtype.bits == 4:
            buffer = NibbleBuffer(self.kernel, parameter.shape)
            source = self._packings.setdefault(parameter, replace(source, repack=buffer.pack))
        elif self.kernel.starts_early and not self.is_constant(parameter):
            buffer.keep_coherent()
        self._reads[parameter] = source, buffer
        return buffer

    def reading(self, tensor: Tensor) -> Buffer:
        """What an earlier launch of the same `mlir_op` wrote."""
        if tensor.start != 0:
            raise Unschedulable("it reads a result that does not begin its buffer")
        if tensor not in self._reads:
            buffer = Buffer(self.kernel, tensor.shape, writable=False)
            if self.kernel.starts_early:
                buffer.keep_coherent()
            self._reads[tensor] = tensor, buffer
        return self._reads[tensor][1]

    def writing(self, tensor: Tensor) -> Buffer:
        if tensor not in self._writes:
            self._writes[tensor] = Buffer(
                self.kernel, tensor.shape, writable=True, start=tensor.start
            )
        return self._writes[tensor]

    def is_constant(self, parameter: Instruction) -> bool:
        return parameter in self.constants or parameter in self._repacked.values()

    def constant_buffers(self) -> list[Buffer]:
        return [buffer for x, buffer in self._inputs.items() if self.is_constant(x)]

    def can_repack(self, value: Instruction) -> bool:
        return constant_chain(value, self.constants) is not None

    def repack(
        self, value: Instruction, lens: Sequence[int], arrange: Repack, order: Hashable = None
    ) -> Instruction | None:
        """For a constant seen through views, a new parameter that holds `arrange` of it.

        Kernels of one job that ask for the same lengths and `order` share one packing.
        """
        chain = constant_chain(value, self.constants)
        if chain is None:
            return None
        key, shape = (value, tuple(lens), order), value.shape.with_lens(lens)
        return self.derive(chain.parameter, key, shape, lambda array: arrange(chain.apply(array)))

    def derive(
        self, constant: Instruction, key: Hashable, shape: Shape, make: Repack
    ) -> Instruction:
        """A new parameter that holds `make` of a constant one. A job has one for each key."""
        if (key := (constant, key)) not in self._repacked:
            parameter, source = Instruction(Parameter("repacked", shape)), self._sources[constant]
            assert isinstance(source, Argument)
            packing = Argument(source.position, make)
            self._sources[parameter] = self._packings.setdefault(key, packing)
            self._repacked[key] = parameter
        return self._repacked[key]

    def finish(self) -> Launch:
        """Completes the kernel. Only the buffers that it touches are bound."""
        reads = [(source, buffer) for source, buffer in self._reads.values() if buffer.subspans]
        writes = {tensor: buffer for tensor, buffer in self._writes.items() if buffer.subspans}
        buffers = [buffer for _, buffer in reads] + list(writes.values())
        layout = pipeline_layout([buffer.writable for buffer in buffers], len(self.kernel.dims))
        for binding, buffer in enumerate(buffers):
            for subspan in buffer.subspans.values():
                subspan.attributes["layout"] = layout
                subspan.attributes["binding"] = ir.IntegerAttr.get(ir.IndexType.get(), binding)
        self.kernel.finish(layout)
        is_whole = all(tensor.start == 0 for tensor in writes)
        spent = [self._inputs.get(parameter) for parameter in self.overwritable if is_whole]
        return Launch(
            self.kernel.name,
            tuple(source for source, _ in reads),
            tuple(writes),
            self.kernel.grid,
            frozenset(position for position, (_, buffer) in enumerate(reads) if buffer in spent),
            tuple(self.kernel.dims),
        )
