"""The MLIR types of an element: in memory, in a register, and as a matrix instruction reads it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from iree.compiler import ir

from dotfuse.dialects.device import Device
from dotfuse.dialects.dims import is_open
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.shape import Shape

_FLOATS = {
    DType.F16: ir.F16Type,
    DType.BF16: ir.BF16Type,
    DType.F32: ir.F32Type,
    DType.F64: ir.F64Type,
    DType.F8E4M3FN: ir.Float8E4M3FNType,
    DType.F8E4M3FNUZ: ir.Float8E4M3FNUZType,
    DType.F8E5M2: ir.Float8E5M2Type,
    DType.F8E5M2FNUZ: ir.Float8E5M2FNUZType,
}
_lacks_f16 = ContextVar("lacks_f16", default=False)


def storage_dtype(dtype: DType) -> DType:
    """The type that a device must be able to store in order to hold this one.

    Only f16, f32 and f64 are stored as floats. Back ends differ on bf16 and fp8, so those are
    stored as their bits, and bool and types of fewer bits take a byte each, as they do in numpy.
    """
    return dtype if dtype in (DType.F16, DType.F32, DType.F64) else DType.of(f"i{8 * dtype.size}")


def storage_type(dtype: DType) -> ir.Type:
    """The element type of tensors and buffers. Integers are signless."""
    is_bits = dtype is DType.F16 and _lacks_f16.get()
    return native_type(DType.I16 if is_bits else storage_dtype(dtype))


@contextmanager
def types_for(device: Device) -> Iterator[None]:
    """Code that is emitted meanwhile holds f16 as its bits, if the device has no such type."""
    token = _lacks_f16.set(DType.F16 not in device.types)
    try:
        yield
    finally:
        _lacks_f16.reset(token)


def register_type(dtype: DType) -> ir.Type:
    """The type that arithmetic is done in: f32 for narrow floats, i1 for bool."""
    if dtype is DType.BOOL:
        return ir.IntegerType.get_signless(1)
    return ir.F32Type.get() if dtype.is_narrow_float else storage_type(dtype)


def native_type(dtype: DType) -> ir.Type:
    """Like `storage_type`, but with MLIR's own bf16 and fp8, which matrix instructions take."""
    return _FLOATS[dtype].get() if dtype.is_float else ir.IntegerType.get_signless(8 * dtype.size)


def tensor_of(lens: Sequence[int], element: ir.Type) -> ir.Type:
    dynamic = ir.ShapedType.get_dynamic_size()
    return ir.RankedTensorType.get([dynamic if is_open(n) else n for n in lens], element)


def tensor_type(shape: Shape) -> ir.Type:
    """The tensor that holds a value of this shape."""
    return tensor_of(shape.lens, storage_type(shape.dtype))
