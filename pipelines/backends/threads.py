"""The plainest schedule of a portable dispatch on a GPU: one element a thread, and no vectors.

It is for dispatches on which IREE's own fail, and for all that have open lengths. On CUDA,
IREE still chooses for an elementwise dispatch whose open length it knows to be even, or the like.
"""

from __future__ import annotations

from collections.abc import Callable

from iree.compiler import ir

from dotfuse.dialects.device import Ability, Device
from dotfuse.lowering.tensors import nested_ops, parallel_loops, reduces
from dotfuse.pipelines.iree.edits import set_schedule, top_level

_THREADS = 64


def give_each_thread_one_element(
    module: ir.Module,
    *,
    device: Device,
    is_unvectorizable: Callable[[ir.Operation], bool] = lambda _: False,
) -> None:
    """Schedules in this way the dispatches that need it, at the end of the phase `flow`.

    Among them is any dispatch with an op that `is_unvectorizable`.
    """
    for executable in top_level(module, "flow.executable"):
        ops = nested_ops(executable)
        generics = [op for op in ops if op.name == "linalg.generic"]
        is_open = any(_is_dynamic(result.type) for op in ops for result in op.results)
        if not generics or any(op.name == "iree_linalg_ext.yield" for op in ops):
            continue
        root = (list(filter(reduces, generics)) or generics)[-1]
        if not (parallel_loops(root) or device.can(Ability.SPIRV)):
            continue  # With no loop, the pipeline below would mix scalars and vectors of no axes.
        if is_open or (any(map(is_unvectorizable, ops)) and any(parallel_loops(root))):
            _schedule(root, device)


def _is_dynamic(kind: ir.Type) -> bool:
    return isinstance(kind, ir.RankedTensorType) and not kind.has_static_shape


def _schedule(root: ir.Operation, device: Device) -> None:
    kept = [int(parallel) for parallel in parallel_loops(root)]
    workgroup, thread, threads = list(kept), [0] * len(kept), _THREADS if any(kept) else 1
    if any(kept):
        innermost = max(loop for loop, size in enumerate(kept) if size)
        workgroup[innermost], thread[innermost] = threads, 1
    if device.can(Ability.SPIRV):
        tiles = f"#iree_codegen.lowering_config<tile_sizes = {[workgroup, thread]}>"
        pipeline = "#iree_gpu.spirv_pipeline<BaseDistribute>"
        set_schedule(root, tiles=tiles, pipeline=pipeline, threads=threads)
        return
    steps = [1 - size for size in kept]
    sizes = f"workgroup = {workgroup}, thread = {kept}, reduction = {steps}"
    set_schedule(
        root,
        tiles=f"#iree_gpu.lowering_config<{{{sizes}}}>",
        pipeline="#iree_gpu.pipeline<TileAndFuse>",
        threads=threads,
        subgroup_size=device.subgroup_size,
    )
