"""Moving the crop of a convolution's result after the arithmetic that follows it.

That arithmetic then joins the convolution, and later kernels read the crop in place.
"""

from __future__ import annotations

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.dims import typical
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.ops.elementwise import Elementwise
from dotfuse.dialects.ops.linear import Convolution
from dotfuse.dialects.ops.views import Slice
from dotfuse.pipelines.passes.matching import (
    is_broadcast,
    is_constant,
    unbroadcast,
    varying_lens,
)
from dotfuse.pipelines.passes.rewrite import Replacement, Rewrite, rule

_LEAST_KEPT = 0.75
_REACH = 24


def _follows_convolution(value: Instruction) -> bool:
    for _ in range(_REACH):
        if not (isinstance(value.op, Elementwise) or value.op.has(Trait.REARRANGES)):
            break
        value = next((x for x in value.inputs if not is_constant(x)), value.inputs[0])
    return isinstance(value.op, Convolution)


def _is_crop(value: Instruction) -> bool:
    if not isinstance(value.op, Slice) or not _follows_convolution(whole := value.inputs[0]):
        return False
    return typical(value.shape.elements) >= _LEAST_KEPT * typical(whole.shape.elements)


@rule(Elementwise)
def sink_crop(root: Instruction, build: Builder) -> Replacement:
    """f(slice(x), constant) -> slice(f(x, constant)), if that is uniform along the cut"""
    crops = [x for x in root.inputs if not is_constant(x)]
    if not crops or not all(map(_is_crop, crops)):
        return None
    op, lens = crops[0].op, crops[0].inputs[0].shape.lens
    assert isinstance(op, Slice)
    if any((x.op, x.inputs[0].shape.lens) != (op, lens) for x in crops):
        return None
    cut = root.shape.axes(op.axes)
    for constant in set(root.inputs).difference(crops):
        if not is_broadcast(constant) or any(varying_lens(constant)[axis] != 1 for axis in cut):
            return None
    inputs = (
        x.inputs[0] if x in crops else build.broadcast(unbroadcast(x), lens) for x in root.inputs
    )
    return build(op, build(root.op, *inputs))


def sink_crops() -> Rewrite:
    return Rewrite("sink_crops", (sink_crop,))
