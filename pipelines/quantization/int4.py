"""Storing the weights of dots in 4 bits."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.pipelines.passes.magnitudes import largest
from dotfuse.pipelines.passes.rewrite import Replacement, Rewrite, rule
from dotfuse.pipelines.quantization.layers import Exemptions, made_from_sizes

DEFAULT_BLOCK_SIZE = 32
_SMALLEST_BLOCK = 8
_STEPS = 15
_TYPES = (DType.F16, DType.BF16, DType.F32)


def has_float_weights(instruction: Instruction) -> bool:
    """Whether this is a dot by a constant matrix, in which the range of a block cannot overflow."""
    if instruction.name != "dot" or instruction.shape.rank != 2:
        return False
    weights, dtype = instruction.inputs[1], instruction.shape.dtype
    is_matrix = dtype in _TYPES and weights.literal is not None
    return is_matrix and 2 * largest(weights) < dtype.limits[1]


@dataclass(frozen=True)
class Int4Weights:
    """Each column is cut into blocks, and each block gets a scale and a zero point."""

    name = "int4_weights"
    block_size: int = DEFAULT_BLOCK_SIZE
    exemptions: Exemptions = field(default_factory=Exemptions)

    def apply(self, module: Module) -> None:
        exempt = self.exemptions.within(module) | made_from_sizes(module)

        @rule("dot")
        def shrink_weights(root: Instruction, build: Builder) -> Replacement:
            if root in exempt or not has_float_weights(root):
                return None
            x, weights = root.inputs
            return build(root.op, x, self._decoded(build, weights))

        Rewrite(self.name, (shrink_weights,), revisit=False).apply(module)

    def _decoded(self, build: Builder, weights: Instruction) -> Instruction:
        depth, columns = weights.shape.lens
        block = math.gcd(depth, self.block_size)
        block = block if block >= min(_SMALLEST_BLOCK, self.block_size) else depth
        blocks = weights.op.compute().astype(np.float32).reshape(-1, block, columns)
        low, high = (find(blocks, 1, keepdims=True, initial=0) for find in (np.min, np.max))
        scale = ((high - low) / _STEPS).astype(weights.shape.dtype.numpy)
        divisor = np.where(scale == 0, 1, scale.astype(np.float32))
        zero = np.clip(np.rint(-low / divisor), 0, _STEPS)
        stored = np.clip(np.rint(blocks / divisor) + zero, 0, _STEPS)
        parts = (stored.astype(DType.U4.numpy), scale, zero.astype(DType.U4.numpy))
        decoded = build.elementwise("dequantizelinear", *map(build.literal, parts))
        return build.reshape(decoded, weights.shape.lens)
