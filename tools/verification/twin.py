"""Running the reference beside a twin, in which each float is off by one rounding.

The distance between the two shows how far the precision may move each value, and so which ties
are near.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from dotfuse.dialects.dims import Sizes
from dotfuse.dialects.ir.arguments import bind_arguments
from dotfuse.dialects.ir.builtins import Literal, Parameter
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.evaluate import at_sizes, compute
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.ops import numerics
from dotfuse.dialects.ops.nested import GetTupleElem, If, Loop, MlirOp, Pointwise
from dotfuse.dialects.ops.reductions import ArgExtreme, TopK
from dotfuse.dialects.program import Program
from dotfuse.pipelines.quantization import Precision
from dotfuse.tools.cuts import body
from dotfuse.tools.verification.doubts import Doubt
from dotfuse.tools.verification.ties import Ties, Traced, jumps, only_copies
from dotfuse.tools.verification.tolerances import (
    FEW,
    ROUNDING,
    Tolerances,
    below_16_bits,
    rms,
)

# What operands of 8 or 4 bits add to a product, relative to its rms.
_QUANTIZED_PRODUCT = 0.04


def run_twin(
    program: Program,
    inputs: Mapping[str, Any],
    precision: Precision,
    tolerances: Tolerances,
    coarse_operands: Mapping[Instruction, Sequence[Array]],
) -> list[Traced]:
    """The program's results, not trimmed to their lengths.

    `coarse_operands` holds what some instructions take in the reference at the precision.
    """
    arguments = bind_arguments(program.get_parameter_shapes(), inputs)
    with np.errstate(all="ignore"), at_sizes(Sizes()):
        tracer = _Tracer(precision, tolerances, program.context, coarse_operands)
        given = [tracer.given(arguments[name]) for name in sorted(arguments)]
        return tracer.call(program.get_main_module(), given)


class _Tracer:
    """Evaluates the reference and its twin, and follows the doubt of each near tie."""

    def __init__(
        self,
        precision: Precision,
        tolerances: Tolerances,
        context: object,
        coarse_operands: Mapping[Instruction, Sequence[Array]],
    ) -> None:
        self._precision, self._context, self._tf32 = precision, context, tolerances.tf32
        self._ties, self._coarse_operands = Ties(tolerances, context), coarse_operands
        self._random = np.random.default_rng(0)

    def given(self, array: Array) -> Traced:
        """An input with its twin, which is rounded unless even bf16 holds the value exactly."""
        is_round = array == array.astype(ml_dtypes.bfloat16).astype(array.dtype)
        return Traced(array, np.where(is_round, array, self._rounded(array)))

    def call(self, module: Module, arguments: Sequence[Traced]) -> list[Traced]:
        values = {p: [x] for p, x in zip(module.bound_parameters, arguments, strict=True)}
        last_user = {used: user for user in module for used in user.inputs}
        for found in body(module):
            if not isinstance(found.op, Parameter):
                values[found] = self._step(found, [x for i in found.inputs for x in values[i]])
            for used in {used for used in found.inputs if last_user[used] is found}:
                del values[used]
        return [part for result in module.results for part in values[result]]

    def _step(self, found: Instruction, inputs: list[Traced]) -> list[Traced]:
        """The instruction's value, or the parts of its tuple."""
        if operands := self._coarse_operands.get(found):
            inputs = [replace(x, coarse=array) for x, array in zip(inputs, operands, strict=True)]
        match found.op:
            case Literal():
                return [Traced(found.op.value, found.op.value)]
            case GetTupleElem(index):
                return [inputs[index]]
            case MlirOp():
                return self.call(found.modules[0], inputs)
            case Pointwise():
                lens = inputs[0].exact.shape
                return [_broadcast(x, lens) for x in self.call(found.modules[0], inputs)]
            case If() as op:
                branch = 0 if inputs[0].exact else 1
                results = self.call(found.modules[branch], inputs[1:])
                op.note_branch(found.modules, branch)
                return results
            case Loop(count) as op:
                condition, carried, fixed = inputs[0], inputs[1 : count + 1], inputs[count + 1 :]
                op.note_state(found.modules, [x.exact for x in carried])
                while condition.exact:
                    condition, *carried = self.call(found.modules[0], [*carried, *fixed])
                    op.note_state(found.modules, [x.exact for x in carried])
                return carried
            case ArgExtreme() | TopK():
                return self._ties.choose(found, inputs[0])
        exact = self._compute(found, [x.exact for x in inputs])
        if found.shape.is_tuple:
            return [Traced(part, self._rounded(part), is_computed=True) for part in exact]
        twin = self._twin(found, inputs, exact)
        if jumps(found):
            doubt = self._ties.jump(found, inputs, exact)
            twin = _across_rare_ties(twin, exact, doubt) if doubt else twin
            return [Traced(exact, twin, doubt, is_computed=found.name in ("mod", "fmod"))]
        if only_copies(found):
            value = Traced(exact, twin, is_computed=any(x.is_computed for x in inputs))
        else:
            value = Traced(exact, self._rounded(twin, found), is_computed=True)
        if exact.size and any(x.doubt for x in inputs):
            value = replace(value, doubt=self._ties.carry(found, inputs, value))
        return [value]

    def _compute(self, found: Instruction, arrays: Sequence[Array]) -> Any:
        return compute(found, arrays, self._context)

    def _twin(self, found: Instruction, inputs: Sequence[Traced], exact: Array) -> Array:
        # The twin keeps to the reference's indices, since its own may be out of range.
        indices = 1 if found.name in ("gather", "scatter") else None
        arrays = [x.exact if i == indices else x.twin for i, x in enumerate(inputs)]
        is_same = all(array is x.exact for array, x in zip(arrays, inputs, strict=True))
        return exact if is_same else np.asarray(self._compute(found, arrays))

    def _rounded(self, array: Array, maker: Instruction | None = None) -> Array:
        """Each float moved up or down by one rounding."""
        dtype, precision = DType.of(array.dtype), self._precision
        if dtype not in ROUNDING or not array.size:
            return array
        narrowed = DType.BF16 if precision.bf16 else DType.F16 if precision.fp16 else dtype
        wide = numerics.for_arithmetic(array)
        steps = np.abs(wide) * max(ROUNDING[dtype], ROUNDING[narrowed])
        if maker and maker.op.has(Trait.ROOT) and below_16_bits(precision):
            steps = steps + _QUANTIZED_PRODUCT * rms(wide)
        elif maker and maker.op.has(Trait.ROOT) and self._tf32 and dtype is DType.F32:
            steps = steps + ROUNDING[DType.F16] * rms(wide)
        moved = np.where(self._random.integers(2, size=array.shape, dtype=bool), steps, -steps)
        rounded = np.asarray(wide + moved).astype(array.dtype)
        return np.where(np.isfinite(rounded), rounded, array)


def _across_rare_ties(twin: Array, exact: Array, doubt: Doubt) -> Array:
    """The twin on the other side of each tie, if ties are so few that it may miss them by chance.

    Where they are many, it crosses as many as a target does, and more would overstate the error.
    """
    if np.count_nonzero(doubt.low != doubt.high) > max(FEW, exact.size / 100):
        return twin
    other = np.where(doubt.low == exact, doubt.high, doubt.low)
    steps = np.abs(other.astype(np.float64) - exact.astype(np.float64))
    is_tie = ((doubt.low == exact) | (doubt.high == exact)) & (steps <= 1)
    return np.where(is_tie & (twin == exact), other, twin)


def _broadcast(x: Traced, lens: tuple[int, ...]) -> Traced:
    """Broadcasts a result of a `pointwise`, which is a scalar if it depends on no input."""
    if x.exact.shape == lens:
        return x
    return Traced(np.broadcast_to(x.exact, lens), np.broadcast_to(x.twin, lens))
