"""The two layouts of a cache whose sequences differ in length: by position, and by arrival."""

from __future__ import annotations

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ops.caches import CachePositions, ExtendCache
from dotfuse.pipelines.passes.rewrite import Replacement, Rewrite, rule


@rule(ExtendCache, CachePositions)
def lay_out_by_position(root: Instruction, build: Builder) -> Replacement:
    """A cache that the caller sees -> its definition, which writes all of it"""
    assert isinstance(root.op, ExtendCache | CachePositions)
    return root.op.expand(build, *root.inputs)


def expand_caches() -> Rewrite:
    return Rewrite("expand_caches", (lay_out_by_position,))
