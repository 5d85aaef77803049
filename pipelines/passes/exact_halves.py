"""Storing f32 weights in bf16 where that changes none of them.

Most language models are trained in bf16 and exported in f32, so half of each weight is zeros.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.ir.builtins import Literal, Return
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module, Remark
from dotfuse.dialects.ops.movement import Gather
from dotfuse.pipelines.passes.rewrite import Replacement, Rewrite, rule

_FEWEST_WEIGHTS = 1 << 16


def _upper_halves(value: Instruction) -> Array | None:
    """A large matrix as bf16 in the same memory, if that is exact."""
    array = value.literal
    if array is None or array.dtype != "<f4" or array.ndim != 2 or array.size < _FEWEST_WEIGHTS:
        return None
    lower, upper = np.moveaxis(array[..., None].view("<u2"), -1, 0)
    return None if lower[0].any() or lower.any() else np.asarray(upper).view(DType.BF16.numpy)


@dataclass(frozen=True)
class ExactHalves:
    """dot(x, weights) -> dot(x, convert(the same in bf16)), and likewise a gather from them.

    Only a program with a state is changed. Its steps wait for their weights, whereas products of
    many rows do not, and would only have the widening to do.
    """

    name = "exact_halves"

    def apply(self, module: Module) -> None:
        if not (isinstance(module.last.op, Return) and any(module.last.op.state)):
            return
        halves = {x: Literal(found) for x in module if (found := _upper_halves(x)) is not None}

        @rule("dot", Gather)
        def read_halves(root: Instruction, build: Builder) -> Replacement:
            first, second = root.inputs
            if isinstance(root.op, Gather) and first in halves:
                return build.widen(build(root.op, build(halves[first]), second))
            if isinstance(root.op, Gather) or second not in halves:
                return None
            module.remarks.append(Remark(self.name, True, "bf16 holds the weights", root.origin))
            return build(root.op, first, build.widen(build(halves[second])))

        Rewrite(self.name, (read_halves,), revisit=False).apply(module)
