"""Keeping IREE from vectorizing a portable dispatch whose vectors it could not translate."""

from __future__ import annotations

from iree.compiler import ir

from dotfuse.lowering.tensors import nested_ops, parallel_loops, reduces
from dotfuse.pipelines.iree.edits import set_schedule, top_level

_THREADS = 64
# IREE may vectorize to one lane, on which its SPIR-V has no unsigned division or shift. It turns
# the signed ones into those where it can.
_FAIL_ON_ONE_LANE = {"arith.divui", "arith.divsi", "arith.shrui", "arith.shrsi"}


def keep_divisions_scalar(module: ir.Module) -> None:
    for executable in top_level(module, "flow.executable"):
        _keep_scalar(nested_ops(executable))


def _keep_scalar(dispatch: list[ir.Operation]) -> None:
    """Gives each thread one element of the dispatch's root, and no vectors."""
    names = {op.name for op in dispatch}
    if not names & _FAIL_ON_ONE_LANE or "iree_linalg_ext.yield" in names:
        return
    generics = [op for op in dispatch if op.name == "linalg.generic"]
    root = (list(filter(reduces, generics)) or generics)[-1]
    workgroup_tile = [int(parallel) for parallel in parallel_loops(root)]
    if not any(workgroup_tile):
        return
    thread_tile = [0] * len(workgroup_tile)
    innermost = max(loop for loop, size in enumerate(workgroup_tile) if size)
    workgroup_tile[innermost], thread_tile[innermost] = _THREADS, 1
    set_schedule(
        root,
        tiles=f"#iree_codegen.lowering_config<tile_sizes = {[workgroup_tile, thread_tile]}>",
        pipeline="#iree_gpu.spirv_pipeline<BaseDistribute>",
        threads=_THREADS,
    )
