"""The kernels of one MLIR module. `mlir_op`s that are alike share one."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import flow

from dotfuse.dialects.device import Device
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.ir.structure import structure_key
from dotfuse.lowering.kernels.bindings import Argument, Bindings
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.emitter import Kernel, Unschedulable
from dotfuse.lowering.kernels.gpu.tiling import Tuning
from dotfuse.lowering.kernels.schedule import constant_parameters, emit_kernel
from dotfuse.lowering.types import tensor_type

_MAX_ELEMENTS = 1 << 30
"""In one value on a GPU, where indices have 32 bits."""


@dataclass(frozen=True)
class _Entry:
    symbol: str
    arguments: list[Argument]
    workspaces: list[Shape]


class KernelLibrary:
    def __init__(self, module: ir.Module, device: Device, tuning: Tuning) -> None:
        self.symbols: dict[str, list[str]] = {}
        """The dispatch that runs each scheduled `mlir_op`, by the name of its submodule."""
        self.refusals: dict[str, str] = {}
        """Why each of the others takes the portable route."""
        self._module, self._device, self._tuning = module, device, tuning
        self._entries: dict[Hashable, _Entry | str] = {}

    def dispatch(
        self,
        mlir_op: Instruction,
        value_of: Callable[[Instruction], ir.Value],
        constant: Callable[[Array], ir.Value],
    ) -> list[ir.Value] | None:
        """Emits a call of the kernel at the insertion point, or nothing if there is no kernel."""
        (module,) = mlir_op.modules
        variables = tuple(value.literal is None for value in mlir_op.inputs)
        key = structure_key(module), variables, module.name if module.name in self._tuning else None
        if key not in self._entries:
            self._entries[key] = self._generate(mlir_op)
        entry = self._entries[key]
        if isinstance(entry, str):
            self.refusals[module.name] = entry
            return None
        operands = []
        for argument in entry.arguments:
            source = mlir_op.inputs[argument.position]
            if argument.repack is None or source.literal is None:
                operands.append(value_of(source))
            else:
                operands.append(constant(argument.repack(source.literal)))
        self.symbols[module.name] = [entry.symbol]
        shapes = module.get_output_shapes()
        results = [tensor_type(shape) for shape in (*shapes, *entry.workspaces)]
        export = ir.ArrayAttr.get([ir.SymbolRefAttr.get([entry.symbol, entry.symbol])])
        return list(flow.DispatchOp(results, [], export, operands, [], []).results)[: len(shapes)]

    def _generate(self, mlir_op: Instruction) -> _Entry | str:
        (module,), device = mlir_op.modules, self._device
        if device.api == "rocm":
            return "IREE schedules AMD's matrix instructions itself"
        sizes = [found.shape.elements for found in module]
        if not all(sizes) or (device.api != "cpu" and max(sizes) > _MAX_ELEMENTS):
            return "a value is empty, or too large for 32-bit indices"
        root = re.sub(r"\W", "_", mlir_op.op.attributes()["op"].name, flags=re.ASCII)
        symbol = f"kernel{len(self._entries)}_{root}"
        constants = constant_parameters(mlir_op)
        with ir.InsertionPoint.at_block_begin(self._module.body):
            kernel = Kernel(symbol, device)
        bindings = Bindings(kernel, module, constants)
        try:
            with ir.InsertionPoint(kernel.entry):
                emit_kernel(Elements(module, bindings), constants, self._tuning)
        except Unschedulable as reason:
            kernel.source.erase()
            return str(reason)
        return _Entry(symbol, bindings.finish(), [shape for shape, _ in bindings.workspaces])
