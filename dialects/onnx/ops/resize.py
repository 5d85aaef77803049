"""Resize and Upsample, one axis at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dotfuse.dialects.errors import InputError
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.operator import require
from dotfuse.dialects.onnx.constants import check_folded_size
from dotfuse.dialects.onnx.node import Ints, Node, Tensor, one_of
from dotfuse.dialects.onnx.ops.sampling import cubic_weight, linear_weight
from dotfuse.dialects.onnx.registry import converter

_MOST_SEPARATE_TAPS = 4


@dataclass(frozen=True)
class _Axis:
    axis: int
    old: int
    new: int
    scale: float

    def sources(self, transformation: str) -> Array:
        """Where each output lies in the input. For a crop, from 0 to 1 across the region."""
        check_folded_size(self.new * 8)
        x, centred = np.arange(self.new, dtype=np.float64), 0.0
        match transformation:
            case "asymmetric":
                return x / self.scale
            case "align_corners":
                return x * (self.old - 1) / max(self.new - 1, 1)
            case "tf_crop_and_resize":
                return x / (self.new - 1) if self.new > 1 else x + 0.5
            case "tf_half_pixel_for_nn":
                return (x + 0.5) / self.scale
            case "pytorch_half_pixel" if self.new == 1:
                return x
            case "half_pixel_symmetric":
                centred = (self.old - self.new / self.scale) / 2
            case _:
                one_of("the transformation", transformation, "half_pixel", "pytorch_half_pixel")
        return centred + (x + 0.5) / self.scale - 0.5


def _by_scales(x: Tensor, axes: Ints, scales: Sequence[float]) -> list[_Axis]:
    require(len(scales) == len(axes) and min(scales) > 0, f"it needs {len(axes)} positive scales")
    lens = x.shape.lens
    # In f32, as exporters assume: 10 times f32's 0.7 is 7, where exactly it is just below.
    return [
        _Axis(axis, lens[axis], int(np.float32(scale) * np.float32(lens[axis])), float(scale))
        for axis, scale in zip(axes, scales, strict=True)
    ]


def _by_sizes(x: Tensor, axes: Ints, sizes: Ints, policy: str) -> list[_Axis]:
    one_of("keep_aspect_ratio_policy", policy, "stretch", "not_larger", "not_smaller")
    require(len(sizes) == len(axes), f"it needs scales, or {len(axes)} sizes")
    lens = [x.shape.lens[axis] for axis in axes]
    scales = [new / old if old else 1.0 for new, old in zip(sizes, lens, strict=True)]
    if policy != "stretch":
        scales = [(min if policy == "not_larger" else max)(scales)] * len(axes)
        sizes = [int(scales[0] * old + 0.5) for old in lens]
    return list(map(_Axis, axes, lens, sizes, scales))


@converter("Upsample", since=7)
@converter("Resize")
def upsample(
    node: Node,
    x: Tensor,
    given: Tensor | None = None,
    *,
    mode: str = "nearest",
    scales: Sequence[float] = (),
) -> Tensor:
    """Before opset 11, coordinates are asymmetric and `nearest` has its own rounding."""
    return resize(
        node,
        x,
        scales=given or node.constant(scales, DType.F32),
        mode=mode.replace("bilinear", "linear"),
        coordinate_transformation_mode="asymmetric",
        nearest_mode="simple",
    )


@converter("Resize", since=11)
def resize(
    node: Node,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Ints = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    one_of("mode", mode, "nearest", "linear", "cubic")
    chosen, dtype = x.shape.axes(axes or range(x.shape.rank)), x.shape.dtype
    if scales and scales.shape.elements:
        plans = _by_scales(x, chosen, node.known(scales, "scales").tolist())
    else:
        plans = _by_sizes(x, chosen, node.ints(sizes, "sizes"), keep_aspect_ratio_policy)
    if mode != "nearest":
        x = node.convert(x, DType.F64 if dtype is DType.F64 else DType.F32)
    outside = []
    for position, plan in enumerate(plans):
        sources = node.constant(plan.sources(coordinate_transformation_mode), DType.F64)
        if coordinate_transformation_mode == "tf_crop_and_resize":
            if roi is None:
                raise InputError("tf_crop_and_resize needs a roi")
            exact = roi in node.constants
            region, sources = (
                node.convert(v, DType.F64 if exact else DType.F32) for v in (roi, sources)
            )
            start, end = (node.at(region, 0, i) for i in (position, position + len(plans)))
            sources = node.add(node.mul(sources, end), node.mul(node.sub(1, sources), start))
            slack = 1e-6  # A region that ends at the edge is inside, however its sum rounds.
            beyond = node("logical_or", node.less(sources, -slack), node.less(1 + slack, sources))
            outside.append(node.along(beyond, plan.axis, x.shape.rank))
            sources = node.mul(sources, plan.old - 1)
        elif plan.old == plan.new and plan.scale == 1:
            continue
        if mode == "nearest":
            x = _pick(node, x, plan, _rounded(node, sources, nearest_mode, plan.scale))
        else:
            stretch = min(plan.scale, 1.0) if antialias else 1.0
            cubic = cubic_coeff_a if mode == "cubic" else None
            x = _interpolate(node, x, plan, sources, stretch, cubic, bool(exclude_outside))
    if outside:
        x = node.where(node.fold("logical_or", outside), extrapolation_value, x)
    return node.convert(
        node("nearbyint", x) if dtype is not x.shape.dtype and dtype.is_integer else x, dtype
    )


def _rounded(node: Node, sources: Tensor, rule: str, scale: float) -> Tensor:
    rule = ("floor" if scale >= 1 else "ceil") if rule == "simple" else rule
    one_of("nearest_mode", rule, "round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    # A position that is a tie in exact arithmetic must not fall to one side by rounding error.
    slack = 1e-9
    op, shift = {
        "round_prefer_floor": ("ceil", -0.5 - slack),
        "round_prefer_ceil": ("floor", 0.5 + slack),
        "floor": ("floor", slack),
        "ceil": ("ceil", -slack),
    }[rule]
    return node(op, node.add(sources, shift))


def _pick(node: Node, x: Tensor, plan: _Axis, positions: Tensor) -> Tensor:
    """The elements at whole positions, clamped to the edges. Plain repetition is a view."""
    indices = node.convert(node.clip(positions, 0, plan.old - 1), DType.I32)
    if indices not in node.constants:
        return node.take(x, plan.axis, indices)
    known, times = node.known(indices, "indices"), plan.new // max(plan.old, 1)
    if times > 1 and np.array_equal(known, np.arange(plan.old).repeat(times)):
        lens = [*x.shape.lens[: plan.axis + 1], times, *x.shape.lens[plan.axis + 1 :]]
        return node.regroup(node.broadcast(node.unsqueeze(x, plan.axis + 1), lens), plan.axis, 2)
    return node.take(x, plan.axis, known)


def _interpolate(
    node: Node,
    x: Tensor,
    plan: _Axis,
    sources: Tensor,
    stretch: float,
    cubic: float | None,
    exclude_outside: bool,
) -> Tensor:
    """A weighted sum of neighbours. Antialiasing widens the filter by `1 / stretch`."""
    reach = math.ceil((1 if cubic is None else 2) / stretch)
    sources = node.unsqueeze(sources, 1)
    offsets = node.constant(range(1 - reach, reach + 1), sources.shape.dtype)
    taps = node.add(node("floor", sources), offsets)
    distances = node.mul(node.sub(taps, sources), stretch)
    if cubic is None:
        weights = linear_weight(node, distances)
    else:
        weights = cubic_weight(node, distances, cubic)
    if exclude_outside:
        weights = node.where(node.equal(node.clip(taps, 0, plan.old - 1), taps), weights, 0)
    weights = node.convert(node.div(weights, node.reduce("sum", weights, [1])), x.shape.dtype)
    if weights in node.constants:
        weights = node.literal(node.known(weights, "weights"))
    trailing = [1] * (x.shape.rank - 1 - plan.axis)
    if 2 * reach > _MOST_SEPARATE_TAPS:
        weights = node.reshape(weights, [plan.new, 2 * reach, *trailing])
        terms = node.mul(_pick(node, x, plan, taps), weights)
        return node.reduce("sum", terms, [plan.axis + 1], keep=False)
    columns = [
        node.reshape(node.at(weights, 1, i), [plan.new, *trailing]) for i in range(2 * reach)
    ]
    return node.add(
        *(node.mul(_pick(node, x, plan, node.at(taps, 1, i)), w) for i, w in enumerate(columns))
    )
