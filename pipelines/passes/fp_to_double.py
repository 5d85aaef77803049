"""Computing in f64, which makes the reference a stricter one."""

from __future__ import annotations

from dataclasses import dataclass

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.composite import Composite
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.ops.elementwise import BitCast, Convert
from dotfuse.dialects.ops.linear import QuantizedContraction
from dotfuse.pipelines.passes.expand_composites import undo_fusion
from dotfuse.pipelines.passes.rewrite import Replacement, Rewrite, rule

_WIDENED = (DType.F16, DType.BF16, DType.F32)


@dataclass(frozen=True)
class FpToDouble:
    """Values are rounded only where they leave a module, or enter a user's operator."""

    name = "fp_to_double"

    def apply(self, module: Module) -> None:
        unrounded: dict[Instruction, Instruction] = {}

        def widened(build: Builder, x: Instruction) -> Instruction:
            if x.shape.dtype not in _WIDENED:
                return x
            return unrounded.get(x) or build.convert(x, DType.F64)

        @rule(Trait.COMPUTES | Trait.VIEW, Composite)
        def compute_in_double(root: Instruction, build: Builder) -> Replacement:
            if isinstance(root.op, BitCast | QuantizedContraction):
                return None
            inputs = [widened(build, x) for x in root.inputs]
            if isinstance(root.op, Convert) and root.shape.dtype in _WIDENED:
                value = build.convert(inputs[0], DType.F64)
            else:
                value = build(root.op, *inputs)
            results = []
            for part, shape in zip(
                build.unpack(value) or [value], root.shape.parts or [root.shape], strict=True
            ):
                results.append(build.convert(part, shape.dtype))
                if results[-1] is not part:
                    unrounded[results[-1]] = part
            return results

        Rewrite(self.name, (undo_fusion,)).apply(module)
        Rewrite(self.name, (compute_in_double,), revisit=False).apply(module)
