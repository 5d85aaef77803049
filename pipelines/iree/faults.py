"""Edits between IREE's phases, where the later ones would fail or miscompile."""

from __future__ import annotations

import re

from iree.compiler import ir
from iree.compiler.dialects import arith, tensor
from iree.compiler.passmanager import PassManager

from dotfuse.lowering.number import Number
from dotfuse.lowering.portable.loops import Loops
from dotfuse.lowering.sizes import lens_of
from dotfuse.lowering.tensors import nested_ops, reduces
from dotfuse.pipelines.iree.edits import top_level

_LOAD = "iree_tensor_ext.dispatch.tensor.load"
_BLOCK_ATTRIBUTES = ("offsets", "sizes", "strides")


def avoid_faults(module: ir.Module) -> None:
    """At the end of the phase `flow`."""
    _put_globals_first(module)
    # The stream phase crashes on an scf.while that carries tensors, but not on branches.
    PassManager.parse("builtin.module(util.func(convert-scf-to-cf))").run(module.operation)
    for executable in top_level(module, "flow.executable"):
        for op in nested_ops(executable):
            if op.name == "tensor.pad":
                _spell_out_lone_pad(op)
            elif op.name == "tensor.extract":
                _gather_from_whole(op)


def keep_sound_divisors(module: ir.Module) -> None:
    """At the end of the phase `executable-sources`, each kernel assumes only powers of 2.

    IREE finds the divisors of a dispatch's lengths as if they were unsigned, and then drops the
    elements that remain. Adding 2^64 to a negative number keeps no divisor but a power of 2.
    """

    def power_of_two(divisor: re.Match[str]) -> str:
        return str(int(divisor[0]) & -int(divisor[0]))

    for op in nested_ops(module):
        if op.name == "util.assume.int":
            sound = re.sub(r"(?<=udiv = )\d+", power_of_two, str(op.attributes["assumptions"]))
            op.attributes["assumptions"] = ir.Attribute.parse(sound)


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
    if not any(before) or all(reduces(use.owner.operation) for use in pad.result.uses):
        return
    with ir.InsertionPoint(pad), pad.location, Loops(lens_of(pad.result)) as loops:
        nearest = loops.nearest(loops.index, lens_of(source), before)
        element = Number(loops.load(source, nearest.index))
        (padded,) = loops.collect([nearest.or_else(element).value])
    pad.result.replace_all_uses_with(padded)
    pad.erase()
    for op in nested_ops(padded.owner):
        if op.name == "tensor.extract":
            _gather_from_whole(op)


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
