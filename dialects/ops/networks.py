"""Layers of neural networks, defined by the primitives. Narrow floats compute in f32."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.composite import Composite
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.operator import require
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.ops.numerics import for_arithmetic

_T = TypeVar("_T")


def _as_float(build: Builder, x: Instruction) -> Instruction:
    require(x.shape.dtype.is_float, f"is not defined on {x.shape.dtype}")
    return build.widen(x)


def _minus_max(build: Builder, x: Instruction, axis: int) -> Instruction:
    return build.elementwise("sub", x, build("reduce_max", x, axes=[axis]))


@dataclass(frozen=True)
class Softmax(Composite, name="softmax"):
    axis: int = 1

    def expand(self, build: Builder, x: Instruction) -> Instruction:
        axis = x.shape.axis(self.axis)
        powers = build("exp", _minus_max(build, _as_float(build, x), axis))
        total = build("reduce_sum", powers, axes=[axis])
        return build.convert(build.elementwise("div", powers, total), x.shape.dtype)


@dataclass(frozen=True)
class LogSoftmax(Composite, name="logsoftmax"):
    axis: int = 1

    def expand(self, build: Builder, x: Instruction) -> Instruction:
        axis = x.shape.axis(self.axis)
        shifted = _minus_max(build, _as_float(build, x), axis)
        total = build("reduce_sum", build("exp", shifted), axes=[axis])
        return build.convert(build.elementwise("sub", shifted, build("log", total)), x.shape.dtype)


@dataclass(frozen=True)
class LayerNorm(Composite, name="layernorm"):
    """(x - mean) / sqrt(variance + epsilon) over the axes, with no scale or bias."""

    axes: tuple[int, ...] = (-1,)
    epsilon: float = 1e-5

    def expand(self, build: Builder, x: Instruction) -> Instruction:
        axes, wide = x.shape.axes(self.axes), _as_float(build, x)
        centred = build.elementwise("sub", wide, build("reduce_mean", wide, axes=axes))
        variance = build("reduce_mean", build("mul", centred, centred), axes=axes)
        factor = build("rsqrt", build.elementwise("add", variance, self.epsilon))
        return build.convert(build.elementwise("mul", centred, factor), x.shape.dtype)


@dataclass(frozen=True)
class BatchNormInference(Composite, name="batch_norm_inference"):
    """(x - mean) / sqrt(variance + epsilon) * scale + bias, each statistic a vector for axis 1."""

    epsilon: float = 1e-5

    def positive_input(self) -> int:
        return 2

    def expand(
        self,
        build: Builder,
        x: Instruction,
        mean: Instruction,
        variance: Instruction,
        scale: Instruction,
        bias: Instruction,
    ) -> Instruction:
        wide = _as_float(build, x)
        mean, variance, scale, bias = (
            build.convert(statistic, wide.shape.dtype)
            for statistic in (mean, variance, scale, bias)
        )
        factor = build(
            "div", scale, build("sqrt", build.elementwise("add", variance, self.epsilon))
        )
        mean, factor, bias = (
            build.broadcast_at(vector, x.shape.axis(1), x.shape.lens)
            for vector in (mean, factor, bias)
        )
        scaled = build("mul", build("sub", wide, mean), factor)
        return build.convert(build("add", scaled, bias), x.shape.dtype)


@dataclass(frozen=True)
class Elu(Composite, name="elu"):
    alpha: float = 1.0

    def expand(self, build: Builder, x: Instruction) -> Instruction:
        wide = _as_float(build, x)
        below = build.elementwise("mul", build("expm1", wide), self.alpha)
        chosen = build("where", build.elementwise("less", wide, 0), below, wide)
        return build.convert(chosen, x.shape.dtype)


@dataclass(frozen=True)
class Gelu(Composite, name="gelu"):
    """x times the normal distribution function, exactly or by the tanh formula."""

    approximate: bool = False

    def expand(self, build: Builder, x: Instruction) -> Instruction:
        wide, apply = _as_float(build, x), build.elementwise
        if self.approximate:
            cubic = apply(
                "mul", apply("add", apply("mul", apply("mul", wide, wide), 0.044715), 1), wide
            )
            # sigmoid(2 u) is (1 + tanh(u)) / 2, without the cancellation below 0.
            result = apply(
                "mul", wide, apply("sigmoid", apply("mul", cubic, math.sqrt(8 / math.pi)))
            )
        else:
            curve = apply("erf", apply("mul", wide, math.sqrt(0.5)))
            result = apply("mul", apply("mul", wide, 0.5), apply("add", curve, 1))
        return build.convert(result, x.shape.dtype)


@dataclass(frozen=True)
class Attention(Composite, name="attention"):
    """softmax(scores) v, of q [..., M, D], k [..., N, D] and v [..., N, E], where

        scores = max(where(mask, scale * q k^T, fill) + bias, floor)

    After v may come the bias, of any float type, and then, if there is a `fill`, the bool mask.
    Both are [..., M, N]. Unlike a bias, the mask hides a product that is NaN or infinite.
    Last come the `spans`, if it has them.
    """

    traits = Trait.ROOT | Trait.MASKS
    scale: float = 1.0
    zero_masked_rows: bool = False
    """A row whose scores are all -inf gets weights of 0, and not of NaN."""
    fill: float | None = None
    floor: float | None = None
    zero_nan_rows: bool = False
    """Any row whose weights would be NaN gets weights of 0."""
    bias_first: bool = False
    """The bias is added inside the `where`, so that the mask hides it too."""
    scale_first: bool = False
    """q k^T may be beyond the range of f32, as long as scale * q k^T is not."""
    spans: bool = False
    """Three inputs of i32 [..., M, 1] promise this of each query, so that kernels can do less:
    keys before the first number, and from the second on, have weights of 0, and nothing is hidden
    or added from the first up to the third. The reference does not read them."""

    def without_spans(self, inputs: Sequence[_T]) -> Sequence[_T]:
        return inputs[:-3] if self.spans else inputs

    def bias_and_mask(self, inputs: Sequence[_T]) -> tuple[_T | None, _T | None]:
        rest = list(self.without_spans(inputs)[3:])
        mask = rest.pop() if rest and self.fill is not None else None
        return (rest[0] if rest else None), mask

    def split_scale(self, dtype: DType) -> tuple[float, float]:
        """A power of two for the queries, which rounds nothing, and the rest for the products."""
        if not self.scale_first or abs(self.scale) >= 1 or dtype is DType.F16:
            return 1.0, self.scale  # No sum of products of f16 is beyond f32.
        power = 2.0 ** (math.frexp(self.scale)[1] - 1)
        return power, self.scale / power

    def compute(self, *inputs: Array) -> Array:
        """In f32, as kernels do: scores may be beyond f16 until they are scaled."""
        return super().compute(*map(for_arithmetic, inputs))

    def expand(
        self, build: Builder, q: Instruction, k: Instruction, v: Instruction, *rest: Instruction
    ) -> Instruction:
        rank, dtype = q.shape.rank, q.shape.dtype
        require(rank >= 2 and k.shape.dtype is v.shape.dtype is dtype, "needs matrices of one type")
        fewest = (self.fill is not None) + 3 * self.spans
        require(fewest <= len(rest) <= fewest + 1, f"takes {3 + fewest} or {4 + fewest} inputs")
        if self.spans:
            edge = q.shape.with_lens((*q.shape.lens[:-1], 1)).with_dtype(DType.I32)
            require(all(x.shape.standard() == edge for x in rest[-3:]), f"spans must be {edge}")
        scores = self._scores(build, q, k, *self.bias_and_mask((q, k, v, *rest)))
        weights = Softmax(-1).expand(build, scores)
        if self.zero_nan_rows:
            weights = build.elementwise("where", build("isnan", weights), 0, weights)
        elif self.zero_masked_rows:
            masked = build.elementwise(
                "equal", build("reduce_max", scores, axes=[rank - 1]), -math.inf
            )
            weights = build.elementwise("where", masked, 0, weights)
        return build("dot", build.convert(weights, dtype), v)

    def _scores(
        self,
        build: Builder,
        q: Instruction,
        k: Instruction,
        bias: Instruction | None,
        mask: Instruction | None,
    ) -> Instruction:
        rank, (first, scale) = q.shape.rank, self.split_scale(q.shape.dtype)
        q = q if first == 1 else build.elementwise("mul", q, first)
        keys = build.transpose(k, [*range(rank - 2), rank - 1, rank - 2])
        scores = build.elementwise("mul", _as_float(build, build("dot", q, keys)), scale)
        hidden = None if self.fill is None else build.splat(self.fill, scores)
        if bias is not None:
            bias = build.convert(bias, scores.shape.dtype)
            scores = build("add", scores, bias)
            hidden = hidden if hidden is None or self.bias_first else build("add", hidden, bias)
        if mask is not None and hidden is not None:
            scores = build("where", mask, scores, hidden)
        return scores if self.floor is None else build.elementwise("max", scores, self.floor)
