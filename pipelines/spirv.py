"""Corrections to the SPIR-V that IREE generates, made before it is serialized."""

from __future__ import annotations

import re

from iree.compiler import ir

from dotfuse.dialects.device import Device
from dotfuse.lowering.tensors import nested_ops

_ACCESSES = {
    "spirv.Load": "memory_access",
    "spirv.Store": "memory_access",
    "spirv.KHR.CooperativeMatrixLoad": "memory_operand",
    "spirv.KHR.CooperativeMatrixStore": "memory_operand",
}


def correct(module: ir.Module, device: Device) -> None:
    """Edits a module at the end of IREE's phase `executable-targets`."""
    for shader in (op for op in nested_ops(module) if op.name == "spirv.module"):
        # IREE declares the oldest version that has its instructions, yet follows newer rules.
        needs = re.sub(r"v1\.\d", "v1.6", str(shader.attributes["vce_triple"]))
        ops = nested_ops(shader)
        _correct_integers(ops)
        if "CooperativeMatrixKHR" in needs:
            needs = needs.replace("[", "[VulkanMemoryModel, ", 1)
            _adopt_memory_model(shader, ops)
        widths = [bits for bits in (16, 32, 64) if bits == 32 or f"Float{bits}" in needs]
        if widths := [bits for bits in widths if f"preserves_nan_{bits}" in device.features]:
            needs = needs.replace("[", "[SignedZeroInfNanPreserve, ", 1)
            _preserve_special_values(ops, widths)
        shader.attributes["vce_triple"] = ir.Attribute.parse(needs)


def _correct_integers(ops: list[ir.Operation]) -> None:
    for op in ops:
        # MLIR promises this of any subscript, even `x + -1`, and drivers then remove guards.
        for promise in ("no_signed_wrap", "no_unsigned_wrap"):
            if promise in op.attributes:
                del op.attributes[promise]
        # The gpu dialect cannot say that the sums of signed matrices are signed.
        if "matrix_operands" in op.attributes and "ASigned" in str(
            op.attributes["matrix_operands"]
        ):
            _add_flags(
                op, "matrix_operands", "cooperative_matrix_operands_khr", "CSigned|ResultSigned"
            )


def _preserve_special_values(ops: list[ir.Operation], widths: list[int]) -> None:
    """Unless told, a driver may take it that there is no NaN, infinity or negative zero."""
    mode = ir.Attribute.parse("#spirv.execution_mode<SignedZeroInfNanPreserve>")
    for entry in (op for op in ops if op.name == "spirv.EntryPoint"):
        for bits in widths:
            values = ir.Attribute.parse(f"[{bits} : i32]")
            attributes = {"fn": entry.attributes["fn"], "execution_mode": mode, "values": values}
            after = ir.InsertionPoint(entry.block)
            ir.Operation.create("spirv.ExecutionMode", attributes=attributes, ip=after)


def _adopt_memory_model(shader: ir.Operation, ops: list[ir.Operation]) -> None:
    """Cooperative matrices require it. Its barriers order only accesses that are marked shared."""
    shader.attributes["memory_model"] = ir.Attribute.parse("#spirv.memory_model<Vulkan>")
    for op in ops:
        if op.name in _ACCESSES and "Workgroup>" in str(op.operands[0].type):
            _add_flags(op, _ACCESSES[op.name], "memory_access", "NonPrivatePointer")
        elif op.name in ("spirv.ControlBarrier", "spirv.MemoryBarrier"):
            _add_flags(op, "memory_semantics", "memory_semantics", "MakeAvailable|MakeVisible")


def _add_flags(op: ir.Operation, name: str, kind: str, flags: str) -> None:
    present = re.findall("<(.*)>", str(op.attributes[name])) if name in op.attributes else []
    listed = "|".join([*(text for text in present if text != "None"), flags])
    op.attributes[name] = ir.Attribute.parse(f"#spirv.{kind}<{listed}>")
