"""Corrections to the SPIR-V that IREE generates, made before it is serialized."""

from __future__ import annotations

import re

from iree.compiler import ir

from dotfuse.dialects.device import Device
from dotfuse.lowering.kernels.gpu.units.cooperative import BF16_MATRICES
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
        _keep_float_order(ops)
        _allow_reading_back(ops)
        if any(BF16_MATRICES in op.attributes for op in ops):
            needs = needs.replace("[", "[BFloat16TypeKHR, BFloat16CooperativeMatrixKHR, ", 1)
            needs = needs.replace("], [", "], [SPV_KHR_bfloat16, ", 1)
            _retype_matrices(ops)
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


def _keep_float_order(ops: list[ir.Operation]) -> None:
    """Unless told, a driver may regroup arithmetic, such as `(a - b) * c` into an inexact fma."""
    for op in ops:
        if op.name in ("spirv.FAdd", "spirv.FSub", "spirv.FMul"):
            op.attributes["no_contraction"] = ir.UnitAttr.get()


def _allow_reading_back(ops: list[ir.Operation]) -> None:
    """Beside a read-only buffer, NVIDIA's driver misses a shader's own writes to another one."""
    buffers = {op.attributes["sym_name"].value: op for op in ops if "binding" in op.attributes}
    read = (_buffer_of(op.operands[0]) for op in ops if op.name == "spirv.Load")
    if any(name in buffers and "non_writable" not in buffers[name].attributes for name in read):
        for buffer in buffers.values():
            if "non_writable" in buffer.attributes:
                del buffer.attributes["non_writable"]


def _buffer_of(pointer: ir.Value) -> str | None:
    source = pointer.owner
    while source.name.endswith("AccessChain"):
        source = source.operands[0].owner
    return source.attributes["variable"].value if source.name == "spirv.mlir.addressof" else None


def _retype_matrices(ops: list[ir.Operation]) -> None:
    """They are loaded from untyped words, so nothing else in the shader changes."""
    for op in ops:
        if op.name == "spirv.KHR.CooperativeMatrixLoad":
            op.result.set_type(ir.Type.parse(str(op.result.type).replace("xf16", "xbf16")))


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
