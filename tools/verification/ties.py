"""Which elements of a result a near tie in the reference leaves in doubt.

Some operators jump: a comparison, an argmax, a floor or a quantization gives another result if a
float before it is rounded another way. To learn how far rounding moves those floats, the reference
runs with a twin, in which each float is off by one rounding of the precision. The results that
this leaves open become a range, which is carried on to the program's results.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import ml_dtypes
import numpy as np

from dotfuse.dialects.ir.arguments import bind_arguments
from dotfuse.dialects.ir.builtins import Literal, Parameter
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.evaluate import compute
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.ops import numerics
from dotfuse.dialects.ops.elementwise import Elementwise
from dotfuse.dialects.ops.linear import Contraction
from dotfuse.dialects.ops.movement import Gather
from dotfuse.dialects.ops.nested import GetTupleElem, If, Loop, MlirOp, Pointwise
from dotfuse.dialects.ops.reductions import ArgExtreme, PrefixScanSum, Reduce, TopK
from dotfuse.dialects.ops.windows import Pooling
from dotfuse.dialects.program import Program
from dotfuse.pipelines.quantization import Precision
from dotfuse.tools.cuts import body, is_view
from dotfuse.tools.verification.tolerances import FEW, Tolerances, below_16_bits, typical_size

# One rounding, relative to a value. That of f32 allows for long sums and approximate functions.
_ROUNDING = {DType.F64: 1e-14, DType.F32: 4e-6, DType.F16: 2**-10, DType.BF16: 2**-7}
# What operands of 8 or 4 bits add to a product, relative to its rms.
_QUANTIZED_PRODUCT = 0.04
# A target's floats may be this many times as far from the reference as the twin's are.
_MARGIN = 4
_JUMPS_BETWEEN_FLOATS = ("floor", "ceil", "nearbyint", "sign", "mod", "fmod")


@dataclass(frozen=True)
class _Choice:
    """What the indices of an argmax or a top-k were chosen from."""

    scores: Array
    slack: Array
    """Like `scores`, a matrix with a row for each choice."""
    count: int
    """How many are chosen from a row."""
    places: Array
    """For each index, its row times `count`, plus its rank in that row."""

    def allows(self, got: Array, want: Array) -> Array:
        """Whether each index has a score that ties with the expected one, and is chosen once."""
        rows, length = self.places // self.count, self.scores.shape[1]
        mine, theirs = (np.clip(side.astype(np.int64), 0, length - 1) for side in (got, want))
        gap = np.abs(self.scores[rows, mine] - self.scores[rows, theirs])
        tied = gap < self.slack[rows, mine] + self.slack[rows, theirs]
        chosen = rows * length + mine
        once = np.unique(self.places, return_index=True)[1]  # A broadcast repeats places.
        seen, times = np.unique(chosen.flat[once], return_counts=True)
        return np.asarray(tied & ~np.isin(chosen, seen[times > 1]))


@dataclass(frozen=True)
class Doubt:
    """The lowest and the highest value that near ties allow for each element."""

    low: Array
    high: Array
    choice: _Choice | None = None

    def explains(self, got: Array, want: Array) -> Array:
        """The sides may be shorter than the range, if their length depends on the data."""
        real = tuple(map(slice, want.shape))
        low, high = (numerics.for_arithmetic(end[real]) for end in (self.low, self.high))
        if low.shape != want.shape:
            return np.zeros(want.shape, bool)
        sides = numerics.for_arithmetic(got), numerics.for_arithmetic(want)
        if low.dtype.kind == "f":  # The arithmetic after the tie is rounded too.
            room = (high - low) / 16
            low, high = low - room, high + room
        inside = (low <= np.minimum(*sides)) & (np.maximum(*sides) <= high)
        if self.choice is None:
            return np.asarray(inside)
        return np.asarray(
            inside & replace(self.choice, places=self.choice.places[real]).allows(got, want)
        )


@dataclass(frozen=True)
class Traced:
    """One value in the reference and in its twin."""

    exact: Array
    twin: Array
    doubt: Doubt | None = None
    is_computed: bool = False
    """Whether arithmetic rounded it. If not, equal elements stay equal on any target."""

    @property
    def ends(self) -> tuple[Array, Array]:
        return (self.doubt.low, self.doubt.high) if self.doubt else (self.exact, self.exact)


def has_jumps(program: Program) -> bool:
    instructions = (found for module in program.modules for found in body(module))
    return any(_jumps(found) or isinstance(found.op, ArgExtreme | TopK) for found in instructions)


def run_twin(
    program: Program, inputs: Mapping[str, Any], precision: Precision, tolerances: Tolerances
) -> list[Traced]:
    """The program's results, not trimmed to their lengths."""
    arguments = bind_arguments(program.get_parameter_shapes(), inputs)
    with np.errstate(all="ignore"):
        tracer = _Tracer(precision, tolerances, program.context)
        given = [tracer.given(arguments[name]) for name in sorted(arguments)]
        return tracer.call(program.get_main_module(), given)


def _jumps(instruction: Instruction) -> bool:
    """Whether it is elementwise, and the least change to a float input may change it by a step."""
    if not isinstance(instruction.op, Elementwise) or instruction.name == "bit_cast":
        return False
    is_coarse = instruction.shape.dtype not in _ROUNDING
    return any(x.shape.dtype.is_float for x in instruction.inputs) and (
        is_coarse or instruction.name in _JUMPS_BETWEEN_FLOATS
    )


class _Tracer:
    """Evaluates the reference and its twin. A range that it cannot follow is dropped, which
    makes the comparison stricter."""

    def __init__(self, precision: Precision, tolerances: Tolerances, context: object) -> None:
        self._precision, self._tolerances, self._context = precision, tolerances, context
        self._random = np.random.default_rng(0)

    def given(self, array: Array) -> Traced:
        """An input, which no precision changes where it is a round number."""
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
            case If():
                return self.call(found.modules[0 if inputs[0].exact else 1], inputs[1:])
            case Loop(count):
                condition, carried, fixed = inputs[0], inputs[1 : count + 1], inputs[count + 1 :]
                while condition.exact:
                    condition, *carried = self.call(found.modules[0], [*carried, *fixed])
                return carried
            case ArgExtreme() | TopK():
                return self._choose(found, inputs[0])
        exact = self._compute(found, [x.exact for x in inputs])
        if found.shape.is_tuple:
            return [Traced(part, self._rounded(part), is_computed=True) for part in exact]
        if _jumps(found):
            return [self._jump(found, inputs, exact)]
        twin = self._twin(found, inputs, exact)
        if _only_copies(found):
            value = Traced(exact, twin, is_computed=any(x.is_computed for x in inputs))
        else:
            value = Traced(exact, self._rounded(twin, found), is_computed=True)
        in_doubt = any(x.doubt for x in inputs) and exact.size
        return [replace(value, doubt=self._carry(found, inputs, value)) if in_doubt else value]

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
        if dtype not in _ROUNDING or not array.size:
            return array
        narrowed = DType.BF16 if precision.bf16 else DType.F16 if precision.fp16 else dtype
        wide = numerics.for_arithmetic(array)
        steps = np.abs(wide) * max(_ROUNDING[dtype], _ROUNDING[narrowed])
        if maker and maker.op.has(Trait.ROOT) and below_16_bits(precision):
            steps = steps + _QUANTIZED_PRODUCT * _rms(wide)
        moved = np.where(self._random.integers(2, size=array.shape, dtype=bool), steps, -steps)
        rounded = np.asarray(wide + moved).astype(array.dtype)
        return np.where(np.isfinite(rounded), rounded, array)

    def _slack(self, x: Traced) -> Array:
        """How far from the reference a target may have each element, in f64."""
        exact = x.exact.astype(np.float64)
        finite = np.isfinite(exact)
        moved = np.nan_to_num(np.abs(x.twin.astype(np.float64) - exact), posinf=0)
        if self._tolerances.elementwise:
            slack = self._tolerances.atol + self._tolerances.rtol * np.abs(exact)
            slack = slack * (x.is_computed | (moved > 0))
        elif x.is_computed and (typical := typical_size(exact)):
            sizes = np.maximum(np.abs(exact), typical)
            slack = _MARGIN * np.maximum(moved, _rms(moved / sizes) * sizes)
        else:
            slack = _MARGIN * moved
        return np.where(finite, slack, 0)

    def _loose_ends(self, x: Traced) -> tuple[Array, Array]:
        """The range of a value with its slack."""
        dtype, slack = DType.of(x.exact.dtype), self._slack(x)
        shifted = (x.exact.astype(np.float64) + step for step in (-slack, slack))
        return _hull(*x.ends, *(numerics.convert(end, dtype) for end in shifted))

    def _jump(self, found: Instruction, inputs: Sequence[Traced], exact: Array) -> Traced:
        ends = [
            self._loose_ends(x) if x.twin is not x.exact and _is_float(x) else x.ends
            for x in inputs
        ]
        doubt, twin = self._elementwise(found, ends, exact), self._twin(found, inputs, exact)
        if doubt:  # The twin takes the other side of each tie, to show what may come of it.
            twin = np.where(doubt.low == exact, doubt.high, twin)
            twin = np.where(doubt.high == exact, doubt.low, twin)
        return Traced(exact, twin, doubt, is_computed=found.name in ("mod", "fmod"))

    def _elementwise(
        self, found: Instruction, ends: Sequence[tuple[Array, Array]], exact: Array
    ) -> Doubt | None:
        """Most operators are monotonic in each input, so the corners of the ranges bound them."""
        choices = [(low,) if low is high else (low, high) for low, high in ends]
        corners = [self._compute(found, corner) for corner in itertools.product(*choices)]
        if found.name == "equal":
            (a_low, a_high), (b_low, b_high) = ends
            corners.append((a_low <= b_high) & (b_low <= a_high))
        elif found.name in ("mod", "fmod") and found.shape.dtype.is_integer:
            (low, high), (divisor, _) = ends
            wraps = (low // divisor != high // divisor) & (divisor > 0)
            corners += [np.where(wraps, end, exact) for end in (0 * divisor, divisor - 1)]
        return _doubt(exact, *corners)

    def _carry(self, found: Instruction, inputs: Sequence[Traced], value: Traced) -> Doubt | None:
        """The range of an operator that does not jump itself, from those of its inputs."""
        op, exact, first = found.op, value.exact, inputs[0]
        if isinstance(op, Contraction):
            return None if _is_float(value) else _doubt(exact, *self._loose_ends(value))
        if _is_float(value) and not (_only_copies(found) or op.has(Trait.DECODES)):
            # Doubt in most elements is noise, which the twin measures. As a range, it would grow.
            inputs = [replace(x, doubt=None) if _is_mostly_in_doubt(x) else x for x in inputs]
        if isinstance(op, Elementwise):
            doubt = self._elementwise(found, [x.ends for x in inputs], exact)
            keeps_indices = found.name == "convert" and found.shape.dtype.is_integer
            choice = first.doubt.choice if keeps_indices and first.doubt else None
            return doubt and replace(doubt, choice=choice)
        if isinstance(op, Gather):
            return self._gather(found, *inputs, exact=exact)
        if not (_only_copies(found) or isinstance(op, Reduce | PrefixScanSum | Pooling)):
            return None
        sides = zip(*(x.ends for x in inputs), strict=True)
        doubt = _doubt(exact, *(self._compute(found, side) for side in sides))
        if doubt and is_view(found) and first.doubt and (choice := first.doubt.choice):
            return replace(doubt, choice=replace(choice, places=op.compute(choice.places)))
        return doubt

    def _gather(self, found: Instruction, *inputs: Traced, exact: Array) -> Doubt | None:
        """An index in doubt may fetch anything along its axis."""
        data, indices = inputs
        axis = found.inputs[0].shape.axis(found.op.attributes()["axis"])
        after = (1,) * (data.exact.ndim - axis - 1)
        is_open = np.not_equal(*indices.ends).reshape(indices.exact.shape + after)
        lens = data.exact.shape[:axis] + (1,) * indices.exact.ndim + data.exact.shape[axis + 1 :]
        ends = (
            np.where(is_open, fold(end, axis).reshape(lens), np.take(end, indices.exact, axis))
            for end, fold in zip(data.ends, (np.min, np.max), strict=True)
        )
        return _doubt(exact, *ends)

    def _choose(self, found: Instruction, x: Traced) -> list[Traced]:
        """An argmax, an argmin or a top-k. An index is in doubt if the next score ties with it."""
        exact, axis = self._compute(found, [x.exact]), found.op.attributes()["axis"]
        *kept, indices = exact if found.shape.is_tuple else (exact,)
        values = [
            replace(x, exact=part, twin=np.take_along_axis(x.twin, indices, axis), doubt=None)
            for part in kept
        ]
        if not indices.size or not (x.doubt or _is_float(x)):
            return [*values, Traced(indices, indices)]

        def rows(array: Array) -> Array:
            return np.moveaxis(array, axis, -1).reshape(-1, array.shape[axis])

        scores = rows(x.exact).astype(np.float64)
        low, high = (rows(end).astype(np.float64) for end in x.ends)
        slack = np.nan_to_num(np.maximum(scores - low, high - scores))
        slack = np.maximum(slack, rows(self._slack(x))) if _is_float(x) else slack * 1.5
        order = np.argsort(scores, axis=1)
        ranked, reach = (np.take_along_axis(array, order, 1) for array in (scores, slack))
        close = np.pad(np.diff(ranked) < reach[:, 1:] + reach[:, :-1], [(0, 0), (1, 1)])
        tied = np.empty(scores.shape, bool)
        np.put_along_axis(tied, order, close[:, 1:] | close[:, :-1], 1)

        places = np.arange(indices.size).reshape(np.moveaxis(indices, axis, -1).shape)
        places = np.moveaxis(places, -1, axis)
        choice = _Choice(scores, slack, indices.shape[axis], places)
        is_open = tied[places // choice.count, indices]
        doubt = _doubt(indices, *(np.where(is_open, end, indices) for end in (0, len(tied.T) - 1)))
        return [*values, Traced(indices, indices, doubt and replace(doubt, choice=choice))]


def _only_copies(found: Instruction) -> bool:
    if found.name == "convert":
        source, target = found.inputs[0].shape.dtype, found.shape.dtype
        return target.size >= min(source.size, DType.F32.size if source.is_integer else 8)
    return is_view(found) or found.op.has(Trait.MOVES) or found.name == "where"


def _is_float(x: Traced) -> bool:
    return DType.of(x.exact.dtype).is_float


def _is_mostly_in_doubt(x: Traced) -> bool:
    return int(np.count_nonzero(np.not_equal(*x.ends))) > max(FEW, x.exact.size / 2)


def _broadcast(x: Traced, lens: tuple[int, ...]) -> Traced:
    """A result of a `pointwise` that no input reaches is a scalar."""
    if x.exact.shape == lens:
        return x
    return Traced(np.broadcast_to(x.exact, lens), np.broadcast_to(x.twin, lens))


def _hull(*arrays: Array) -> tuple[Array, Array]:
    dtype, wide = arrays[0].dtype, [numerics.for_arithmetic(array) for array in arrays]
    low, high = (np.asarray(reduce(pick, wide)).astype(dtype) for pick in (np.fmin, np.fmax))
    return low, high


def _doubt(exact: Array, *others: Array) -> Doubt | None:
    low, high = _hull(exact, *others)
    return Doubt(low, high) if np.any(low < high) else None


def _rms(array: Array) -> float:
    finite = array[np.isfinite(array)].astype(np.float64)
    return math.sqrt(np.mean(finite**2)) if finite.size else 0.0
