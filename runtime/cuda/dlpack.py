"""Reading and making DLPack capsules of CUDA memory."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint64, py_object
from types import SimpleNamespace
from typing import Any

import numpy as np

from dotfuse.dialects.errors import InputError
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.shape import Shape

CUDA = 2
"""DLPack's number for the device type."""

_CODES = {
    **dict.fromkeys((DType.I8, DType.I16, DType.I32, DType.I64), 0),
    **dict.fromkeys((DType.U8, DType.U16, DType.U32, DType.U64), 1),
    **dict.fromkeys((DType.F16, DType.F32, DType.F64), 2),
    DType.BF16: 4,
    DType.BOOL: 6,
    DType.F8E4M3FN: 10,
    DType.F8E4M3FNUZ: 11,
    DType.F8E5M2: 12,
    DType.F8E5M2FNUZ: 13,
}
_TYPES = {(code, dtype.size * 8, 1): dtype for dtype, code in _CODES.items()}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_uint64),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("rank", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("lens", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


_contents = ctypes.PYFUNCTYPE(POINTER(_Tensor), py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def read(capsule: Any) -> tuple[int, Shape]:
    """The address and shape of a contiguous tensor. Its memory lasts as long as the capsule."""
    tensor = _contents(capsule, b"dltensor").contents
    dtype = _TYPES.get((tensor.code, tensor.bits, tensor.lanes))
    if dtype is None:
        raise InputError(f"DLPack type {tensor.code} of {tensor.bits} bits is not supported")
    shape = Shape(dtype, tensor.lens[: tensor.rank])
    if tensor.strides and shape.elements:
        axes = zip(shape.lens, shape.strides, tensor.strides[: tensor.rank], strict=True)
        if any(length > 1 and stride != given for length, stride, given in axes):
            raise InputError("a tensor on the device must be contiguous; call .contiguous() on it")
    return tensor.data + tensor.byte_offset, shape


def make(address: int, shape: Shape, ordinal: int, owner: object) -> Any:
    """A capsule that keeps `owner` alive.

    numpy makes it, from an array that is never read, so that its deleter is native code.
    """
    if shape.dtype not in _CODES:
        raise BufferError(f"DLPack has no type for {shape.dtype} held one to a byte")
    layout = {"data": (address, False), "shape": shape.lens, "typestr": f"<u{shape.dtype.size}"}
    holder = SimpleNamespace(__array_interface__={**layout, "version": 3}, owner=owner)
    capsule = np.asarray(holder).__dlpack__()
    tensor = _contents(capsule, b"dltensor").contents
    tensor.device_type, tensor.device_id, tensor.code = CUDA, ordinal, _CODES[shape.dtype]
    return capsule
