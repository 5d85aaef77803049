"""Corrections to the SPIR-V that IREE generates, made before it is serialized."""

from __future__ import annotations

import re

from iree.compiler import ir

from dotfuse.dialects.device import Device
from dotfuse.lowering.kernels.emitter import is_emulated
from dotfuse.lowering.kernels.gpu.units.cooperative import BF16_MATRICES
from dotfuse.lowering.tensors import nested_ops
from dotfuse.pipelines.iree.process import IreeError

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
        if not is_emulated(device):  # A CPU divides exactly, and may not fuse an fma.
            _round_quotients(nested_ops(shader))
        ops = nested_ops(shader)
        _check_branches(ops)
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


def _check_branches(ops: list[ir.Operation]) -> None:
    """MLIR can merge the arms of a branch, and then serializes only the first one's operands."""
    for op in ops:
        if op.name == "spirv.BranchConditional" and op.successors[0] == op.successors[1]:
            raise IreeError("IREE merged the two arms of a branch, which it would then confuse")


def _correct_integers(ops: list[ir.Operation]) -> None:
    for op in ops:
        # MLIR promises this of any subscript, even `x + -1`, and drivers then remove guards.
        for promise in ("no_signed_wrap", "no_unsigned_wrap"):
            if promise in op.attributes:
                del op.attributes[promise]
        # The gpu dialect cannot say that the sums of signed matrices are signed.
        name = "matrix_operands"
        if name in op.attributes and "ASigned" in str(op.attributes[name]):
            _add_flags(op, name, "cooperative_matrix_operands_khr", "CSigned|ResultSigned")


def _keep_float_order(ops: list[ir.Operation]) -> None:
    """Unless told, a driver may regroup arithmetic, such as `(a - b) * c` into an inexact fma."""
    for op in ops:
        if op.name in ("spirv.FAdd", "spirv.FSub", "spirv.FMul"):
            op.attributes["no_contraction"] = ir.UnitAttr.get()


def _allow_reading_back(ops: list[ir.Operation]) -> None:
    """Beside a read-only buffer, NVIDIA's driver misses a shader's own writes to another one."""
    read_only = {
        op.attributes["sym_name"].value: op for op in ops if "non_writable" in op.attributes
    }
    pointers = (op.operands[0] for op in ops if op.name == "spirv.Load")
    if any("StorageBuffer>" in str(p.type) and _variable_of(p) not in read_only for p in pointers):
        for variable in read_only.values():
            del variable.attributes["non_writable"]


def _variable_of(pointer: ir.Value) -> str | None:
    """The global that a pointer is known to point into."""
    while isinstance(pointer, ir.OpResult) and pointer.owner.name.endswith("AccessChain"):
        pointer = pointer.owner.operands[0]
    is_global = isinstance(pointer, ir.OpResult) and pointer.owner.name == "spirv.mlir.addressof"
    return pointer.owner.attributes["variable"].value if is_global else None


def _round_quotients(ops: list[ir.Operation]) -> None:
    """A GPU's f32 division may be 2.5 ulps off, which moves ties. One Newton step corrects it."""
    for op in ops:
        if op.name == "spirv.FDiv" and "f32" in str(kind := op.result.type):
            dividend, divisor = op.operands
            flags = ir.Type.parse(str(kind).replace("f32", "i1"))
            with ir.InsertionPoint(op):
                rough = _emit("FDiv", kind, dividend, divisor)
                rest = _emit("GL.Fma", kind, _emit("FNegate", kind, rough), divisor, dividend)
                exact = _emit("FAdd", kind, rough, _emit("FDiv", kind, rest, divisor))
                # At an infinity the step gives NaN, and at a zero it may lose the sign.
                moved = _emit("FOrdNotEqual", flags, exact, rough)
                op.result.replace_all_uses_with(_emit("Select", kind, moved, exact, rough))
            op.erase()


def _emit(name: str, kind: ir.Type, *operands: ir.Value) -> ir.Value:
    return ir.Operation.create(f"spirv.{name}", [kind], list(operands)).result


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
