"""Edits to a module at the end of IREE's flow phase, where the later phases would fail on it."""

from __future__ import annotations

from iree.compiler import ir
from iree.compiler.passmanager import PassManager

from dotfuse.dialects.device import Device
from dotfuse.lowering.tensors import nested_ops

_THREADS = 64
# IREE may vectorize to one lane, on which its SPIR-V has no unsigned division or shift. It turns
# the signed ones into those where it can.
_FAIL_ON_ONE_LANE = {"arith.divui", "arith.divsi", "arith.shrui", "arith.shrsi"}


def avoid_faults(module: ir.Module, device: Device) -> None:
    _put_globals_first(module)
    # The stream phase crashes on an scf.while that carries tensors, but not on branches.
    PassManager.parse("builtin.module(util.func(convert-scf-to-cf))").run(module.operation)
    if device.api == "vulkan":
        for op in module.body.operations:
            if op.operation.name == "flow.executable":
                _keep_scalar(nested_ops(op))


def _put_globals_first(module: ir.Module) -> None:
    """The flow phase can leave one after its users, which the stream phase does not accept."""
    ops = list(module.body.operations)
    first = next(op for op in ops if op.operation.name != "util.global")
    for op in ops[ops.index(first) :]:
        if op.operation.name == "util.global":
            op.move_before(first)


def _keep_scalar(dispatch: list[ir.Operation]) -> None:
    """Gives each thread one element of the dispatch's root, and no vectors."""
    names = {op.name for op in dispatch}
    if not names & _FAIL_ON_ONE_LANE or "iree_linalg_ext.yield" in names:
        return
    generics = [op for op in dispatch if op.name == "linalg.generic"]
    root = ([op for op in generics if not all(_parallel_loops(op))] or generics)[-1]
    workgroup_tile = [int(parallel) for parallel in _parallel_loops(root)]
    if not any(workgroup_tile):
        return
    thread_tile = [0] * len(workgroup_tile)
    innermost = max(loop for loop, size in enumerate(workgroup_tile) if size)
    workgroup_tile[innermost], thread_tile[innermost] = _THREADS, 1
    tiles = [workgroup_tile, thread_tile]
    root.attributes["compilation_info"] = ir.Attribute.parse(
        "#iree_codegen.compilation_info<"
        f"lowering_config = #iree_codegen.lowering_config<tile_sizes = {tiles}>, "
        "translation_info = #iree_codegen.translation_info<"
        f"pipeline = #iree_gpu.spirv_pipeline<BaseDistribute> workgroup_size = [{_THREADS}, 1, 1]>>"
    )


def _parallel_loops(generic: ir.Operation) -> list[bool]:
    return ["parallel" in str(kind) for kind in generic.attributes["iterator_types"]]
