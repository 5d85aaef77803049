"""Moving reshapes after the arithmetic that follows them, which then sits beside its producer."""

from __future__ import annotations

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ops.elementwise import Elementwise
from dotfuse.dialects.ops.reductions import Reduce
from dotfuse.dialects.ops.views import MultiBroadcast, Reshape
from dotfuse.pipelines.passes.matching import is_constant, unbroadcast
from dotfuse.pipelines.passes.rewrite import Replacement, Rewrite, rule
from dotfuse.pipelines.passes.simplify import SIMPLIFYING_RULES
from dotfuse.pipelines.passes.simplify_views import reshaped_varying_lens

_NORM_REACH = 5


def _ends_a_norm(value: Instruction) -> bool:
    """Whether a few elementwise steps lead back from a value to a reduction."""
    level = {value}
    for _ in range(_NORM_REACH):
        level = {unbroadcast(x) for v in level if isinstance(v.op, Elementwise) for x in v.inputs}
        if any(isinstance(found.op, Reduce) for found in level):
            return True
    return False


@rule(Elementwise)
def sink_reshape(root: Instruction, build: Builder) -> Replacement:
    """f(reshape(x), constant) -> reshape(f(x, reshape(constant)))

    If the constant is a broadcast that cannot be reshaped simply, as after a group norm, this only
    pays where it lets f join a reduction.
    """
    varying = [x for x in root.inputs if not is_constant(x)]
    if not varying or not all(isinstance(x.op, Reshape) for x in varying):
        return None
    source = varying[0].inputs[0]
    lens = source.shape.lens
    if not source.inputs or any(x.inputs[0].shape.lens != lens for x in varying):
        return None
    spread = (x for x in root.inputs if isinstance(x.op, MultiBroadcast))
    if any(reshaped_varying_lens(x, lens) is None for x in spread) and not _ends_a_norm(source):
        return None
    inputs = (x.inputs[0] if x in varying else build.reshape(x, lens) for x in root.inputs)
    return build.reshape(build(root.op, *inputs), root.shape.lens)


def sink_reshapes() -> Rewrite:
    return Rewrite("sink_reshapes", (*SIMPLIFYING_RULES, sink_reshape))
