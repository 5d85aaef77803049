"""Edits at the end of IREE's flow phase, where the later phases would fail or miscompile."""

from __future__ import annotations

import re

from iree.compiler import ir
from iree.compiler.dialects import arith, tensor
from iree.compiler.passmanager import PassManager

from dotfuse.dialects.device import Device
from dotfuse.lowering.number import Number
from dotfuse.lowering.portable.group import nearest_inside
from dotfuse.lowering.portable.loops import Loops
from dotfuse.lowering.tensors import lens_of, nested_ops

_LOAD = "iree_tensor_ext.dispatch.tensor.load"
_BLOCK_ATTRIBUTES = ("offsets", "sizes", "strides")
_THREADS = 64
# IREE may vectorize to one lane, on which its SPIR-V has no unsigned division or shift. It turns
# the signed ones into those where it can.
_FAIL_ON_ONE_LANE = {"arith.divui", "arith.divsi", "arith.shrui", "arith.shrsi"}


def avoid_faults(module: ir.Module, device: Device) -> None:
    _put_globals_first(module)
    # The stream phase crashes on an scf.while that carries tensors, but not on branches.
    PassManager.parse("builtin.module(util.func(convert-scf-to-cf))").run(module.operation)
    for op in module.body.operations:
        if op.operation.name == "flow.executable":
            for inner in nested_ops(op):
                if inner.name == "tensor.pad":
                    _spell_out_lone_pad(inner)
            for inner in nested_ops(op):
                if inner.name == "tensor.extract":
                    _gather_from_whole(inner)
            if device.api == "vulkan":
                _keep_scalar(nested_ops(op))


def _put_globals_first(module: ir.Module) -> None:
    """The flow phase can leave one after its users, which the stream phase does not accept."""
    ops = list(module.body.operations)
    first = next(op for op in ops if op.operation.name != "util.global")
    for op in ops[ops.index(first) :]:
        if op.operation.name == "util.global":
            op.move_before(first)


def _spell_out_lone_pad(pad: ir.Operation) -> None:
    """Turns a pad that no product reads into a loop nest.

    On CUDA and ROCm, IREE would put the source in the first corner, whatever comes before it.
    """
    before, (source,) = list(pad.attributes["static_low"]), pad.operands
    if not any(before) or all(_reduces(use.owner.operation) for use in pad.result.uses):
        return
    with ir.InsertionPoint(pad), pad.location, Loops(lens_of(pad.result)) as loops:
        shifted = tuple(at + -count for at, count in zip(loops.index, before, strict=True))
        nearest, inside = nearest_inside(loops, shifted, lens_of(source))
        assert inside is not None
        element = Number(loops.load(source, nearest))
        (padded,) = loops.collect([element.like(0).where(inside, element).value])
    pad.result.replace_all_uses_with(padded)
    pad.erase()


def _gather_from_whole(extract: ir.Operation) -> None:
    """Reads an element of a block through the tensor that it was cut from.

    On CUDA and ROCm, IREE's vector gathers take a block to be contiguous, and read other elements.
    """
    block, *indices = extract.operands
    load = block.owner
    if getattr(load, "name", None) != _LOAD:
        return
    whole = ir.Type.parse(re.findall("tensor<[^<>]*>", str(load.operands[0].type))[0])
    offsets, sizes, steps = (load.attributes[f"static_{name}"] for name in _BLOCK_ATTRIBUTES)
    if list(sizes) == whole.shape:
        return
    index, rank = ir.IndexType.get(), whole.rank
    with ir.InsertionPoint(load):
        loaded = load.clone().operation
        everything = [0] * rank, whole.shape, [1] * rank
        for name, values in zip(_BLOCK_ATTRIBUTES, everything, strict=True):
            loaded.attributes[f"static_{name}"] = ir.DenseI64ArrayAttr.get(values)
        loaded.result.set_type(whole)
    kept = list(zip(indices, block.type.shape, strict=True))
    with ir.InsertionPoint(extract), extract.location:
        at = []
        for offset, size, step in zip(offsets, sizes, steps, strict=True):
            position = Number(arith.constant(index, offset))
            if kept and kept[0][1] == size:  # Otherwise the load has dropped this axis.
                stride = Number(arith.constant(index, step))
                position += Number(kept.pop(0)[0]) * stride
            at.append(position.value)
        extract.result.replace_all_uses_with(tensor.extract(loaded.result, at))
    extract.erase()


def _keep_scalar(dispatch: list[ir.Operation]) -> None:
    """Gives each thread one element of the dispatch's root, and no vectors."""
    names = {op.name for op in dispatch}
    if not names & _FAIL_ON_ONE_LANE or "iree_linalg_ext.yield" in names:
        return
    generics = [op for op in dispatch if op.name == "linalg.generic"]
    root = (list(filter(_reduces, generics)) or generics)[-1]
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


def _reduces(op: ir.Operation) -> bool:
    return op.name == "linalg.generic" and not all(_parallel_loops(op))


def _parallel_loops(generic: ir.Operation) -> list[bool]:
    return ["parallel" in str(kind) for kind in generic.attributes["iterator_types"]]
