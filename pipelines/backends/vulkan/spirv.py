"""Corrections to the SPIR-V that IREE generates, made before it is serialized."""

from __future__ import annotations

from iree.compiler import ir

from dotfuse.dialects.device import Ability, Device
from dotfuse.lowering.kernels.gpu.direct import ROLLED_LOOPS
from dotfuse.lowering.kernels.gpu.units.cooperative import BF16_MATRICES
from dotfuse.lowering.number import Number
from dotfuse.lowering.tensors import nested_ops
from dotfuse.pipelines.backends.vulkan.ranges import correct_quotients, define_roots
from dotfuse.pipelines.backends.vulkan.roundings import keep_roundings
from dotfuse.pipelines.backends.vulkan.syntax import (
    Requirements,
    add_flags,
    as_bf16,
    emit,
    flags_of,
    storage_class,
)
from dotfuse.pipelines.iree.process import IreeError

_ACCESSES = {
    "spirv.Load": "memory_access",
    "spirv.Store": "memory_access",
    "spirv.KHR.CooperativeMatrixLoad": "memory_operand",
    "spirv.KHR.CooperativeMatrixStore": "memory_operand",
}


def correct(variant: ir.Operation, device: Device) -> set[str]:
    """At the end of IREE's phase `executable-targets`. Gives the capabilities that are declared."""
    declared: set[str] = set()
    for shader in (op for op in nested_ops(variant) if op.name == "spirv.module"):
        needs = Requirements.of(shader)
        needs.version = "v1.6"  # IREE declares the oldest that will do, yet follows newer rules.
        if device.can(Ability.EMULATED):  # A CPU divides exactly, and may not fuse an fma.
            _divide_negative_zeros(nested_ops(shader))
        else:
            correct_quotients(nested_ops(shader))
        define_roots(nested_ops(shader))
        ops = nested_ops(shader)
        _check_branches(ops)
        _correct_integers(ops)
        _keep_float_order(ops)
        keep_roundings(ops)
        _allow_reading_back(ops)
        if any(ROLLED_LOOPS in op.attributes for op in ops):
            _keep_loops_rolled(ops)
        if any(BF16_MATRICES in op.attributes for op in ops):
            needs.capabilities[:0] = ["BFloat16TypeKHR", "BFloat16CooperativeMatrixKHR"]
            needs.extensions.insert(0, "SPV_KHR_bfloat16")
            _retype_matrices(ops)
        if "CooperativeMatrixKHR" in needs.capabilities:
            needs.capabilities.insert(0, "VulkanMemoryModel")
            _adopt_memory_model(shader, ops)
        widths = [n for n in (16, 32, 64) if n == 32 or f"Float{n}" in needs.capabilities]
        if widths := [bits for bits in widths if f"preserves_nan_{bits}" in device.features]:
            needs.capabilities.insert(0, "SignedZeroInfNanPreserve")
            # Unless told, a driver may take it that there is no NaN, infinity or negative zero.
            _add_mode(ops, "SignedZeroInfNanPreserve", widths)
        if "Float16" in needs.capabilities and _asks_for_rounding(device):
            needs.capabilities.insert(0, "RoundingModeRTE")
            _add_mode(ops, "RoundingModeRTE", [16])
        needs.declare(shader)
        declared.update(needs.capabilities)
    return declared


def _asks_for_rounding(device: Device) -> bool:
    """A driver may truncate to f16. NVIDIA's and lavapipe round to even without being asked."""
    is_known = device.can(Ability.EMULATED) or "nvidia_matrices" in device.features
    return "rounds_to_even_16" in device.features and not is_known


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
        if "ASigned" in flags_of(op, "matrix_operands"):
            kind = "cooperative_matrix_operands_khr"
            add_flags(op, "matrix_operands", kind, "CSigned", "ResultSigned")


def _keep_float_order(ops: list[ir.Operation]) -> None:
    """Unless told, a driver may regroup arithmetic, such as `(a - b) * c` into an inexact fma."""
    for op in ops:
        if op.name in ("spirv.FAdd", "spirv.FSub", "spirv.FMul"):
            op.attributes["no_contraction"] = ir.UnitAttr.get()


def _keep_loops_rolled(ops: list[ir.Operation]) -> None:
    for op in ops:
        if op.name == "spirv.mlir.loop":
            add_flags(op, "loop_control", "loop_control", "DontUnroll")


def _allow_reading_back(ops: list[ir.Operation]) -> None:
    """Beside a read-only buffer, NVIDIA's driver misses a shader's own writes to another one."""
    read_only = {
        op.attributes["sym_name"].value: op for op in ops if "non_writable" in op.attributes
    }
    pointers = (op.operands[0] for op in ops if op.name == "spirv.Load")
    buffers = (pointer for pointer in pointers if storage_class(pointer) == "StorageBuffer")
    if any(_variable_of(pointer) not in read_only for pointer in buffers):
        for variable in read_only.values():
            del variable.attributes["non_writable"]


def _variable_of(pointer: ir.Value) -> str | None:
    """The global that a pointer is known to point into."""
    while isinstance(pointer, ir.OpResult) and pointer.owner.name.endswith("AccessChain"):
        pointer = pointer.owner.operands[0]
    is_global = isinstance(pointer, ir.OpResult) and pointer.owner.name == "spirv.mlir.addressof"
    return pointer.owner.attributes["variable"].value if is_global else None


def _divide_negative_zeros(ops: list[ir.Operation]) -> None:
    """With a constant 0, lavapipe takes 0 / x for 0 and x / 0 for anything. It leaves -0 alone."""
    for op in ops:
        if op.name == "spirv.FDiv" and any(map(_is_zero, op.operands)):
            with ir.InsertionPoint(op):
                for number, operand in enumerate(list(op.operands)):
                    op.operands[number] = emit("FNegate", operand.type, operand)


def _is_zero(value: ir.Value) -> bool:
    if not isinstance(value, ir.OpResult) or value.owner.name != "spirv.Constant":
        return False
    number = value.owner.attributes["value"]
    if isinstance(number, ir.DenseElementsAttr) and number.is_splat:
        number = number.get_splat_value()
    return bool(number == ir.FloatAttr.get(Number(value).element, 0.0))


def _retype_matrices(ops: list[ir.Operation]) -> None:
    """They are loaded from untyped words, so nothing else in the shader changes."""
    for op in ops:
        if op.name == "spirv.KHR.CooperativeMatrixLoad" and "MatrixAcc" not in str(op.result.type):
            op.result.set_type(as_bf16(op.result.type))


def _add_mode(ops: list[ir.Operation], name: str, widths: list[int]) -> None:
    mode = ir.Attribute.parse(f"#spirv.execution_mode<{name}>")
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
        if op.name in _ACCESSES and storage_class(op.operands[0]) == "Workgroup":
            add_flags(op, _ACCESSES[op.name], "memory_access", "NonPrivatePointer")
        elif op.name in ("spirv.ControlBarrier", "spirv.MemoryBarrier"):
            add_flags(op, "memory_semantics", "memory_semantics", "MakeAvailable", "MakeVisible")
