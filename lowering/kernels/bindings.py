"""A kernel's bindings: which buffers a dispatch passes to it, and which are repacked."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from iree.compiler import ir

from dotfuse.dialects.ir.builtins import Parameter
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.shape import Shape
from dotfuse.lowering.kernels.buffers import Buffer, pipeline_layout
from dotfuse.lowering.kernels.emitter import Kernel
from dotfuse.lowering.kernels.nibbles import NibbleBuffer
from dotfuse.lowering.kernels.views import constant_chain

Repack: TypeAlias = Callable[[Array], Array]


@dataclass(frozen=True)
class Argument:
    """One of the `mlir_op`'s inputs, to be repacked at compile time if `repack` is given."""

    position: int
    repack: Repack | None = None


class Bindings:
    """Binds a buffer when the kernel first asks for it. Results come after the arguments."""

    def __init__(self, kernel: Kernel, module: Module, constants: Collection[Instruction]) -> None:
        self.kernel = kernel
        self.results = [Buffer(kernel, value.shape, writable=True) for value in module.results]
        self.workspaces: list[tuple[Shape, Buffer]] = []
        self._arguments = {value: Argument(i) for i, value in enumerate(module.bound_parameters)}
        self._constants = constants
        self._inputs: dict[Instruction, Buffer] = {}
        self._repacked: dict[Hashable, Instruction] = {}

    def input(self, parameter: Instruction) -> Buffer:
        if parameter not in self._inputs:
            self._inputs[parameter] = self._bind(parameter)
        return self._inputs[parameter]

    def _bind(self, parameter: Instruction) -> Buffer:
        if parameter in self._constants and parameter.shape.dtype in (DType.I4, DType.U4):
            nibbles = NibbleBuffer(self.kernel, parameter.shape)
            self._arguments[parameter] = replace(self._arguments[parameter], repack=nibbles.pack)
            return nibbles
        buffer = Buffer(self.kernel, parameter.shape, writable=False)
        if self.kernel.starts_early and not self.is_constant(parameter):
            buffer.keep_coherent()
        return buffer

    def workspace(self, shape: Shape) -> Buffer:
        """Memory for the kernel's own use: one more result, which nothing reads."""
        self.workspaces.append((shape, Buffer(self.kernel, shape, writable=True)))
        return self.workspaces[-1][1]

    def is_constant(self, parameter: Instruction) -> bool:
        return parameter in self._constants or parameter in self._repacked.values()

    def can_repack(self, value: Instruction) -> bool:
        return constant_chain(value, self._constants) is not None

    def repack(
        self, value: Instruction, lens: Sequence[int], arrange: Repack
    ) -> Instruction | None:
        """For a constant seen through views, a new parameter that holds `arrange` of it."""
        chain = constant_chain(value, self._constants)
        if chain is None:
            return None
        key = (value, tuple(lens))
        if key not in self._repacked:
            parameter = Instruction(Parameter("repacked", value.shape.with_lens(lens)))
            self._arguments[parameter] = Argument(
                self._arguments[chain.parameter].position, lambda array: arrange(chain.apply(array))
            )
            self._repacked[key] = parameter
        return self._repacked[key]

    def finish(self) -> list[Argument]:
        """Completes the kernel, and gives the arguments that a dispatch must pass."""
        used = [
            (self._arguments[p], buffer) for p, buffer in self._inputs.items() if buffer.subspans
        ]
        buffers = [buffer for _, buffer in used] + self.results
        buffers += [buffer for _, buffer in self.workspaces]
        layout = pipeline_layout([buffer.writable for buffer in buffers])
        for binding, buffer in enumerate(buffers):
            for subspan in buffer.subspans.values():
                subspan.attributes["layout"] = layout
                subspan.attributes["binding"] = ir.IntegerAttr.get(ir.IndexType.get(), binding)
        self.kernel.finish(layout)
        return [argument for argument, _ in used]
