"""Element types."""

from __future__ import annotations

import builtins
from enum import Enum
from functools import cached_property
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from dotfuse.dialects.errors import UnsupportedError

Array: TypeAlias = NDArray[Any]


class DType(Enum):
    """An enumeration of the element types, such as `DType.F32` and `DType.I64`.

    The value of each is its name in the text form, such as `f32`.
    """

    BOOL = "bool"
    F16 = "f16"
    BF16 = "bf16"
    F32 = "f32"
    F64 = "f64"
    F8E4M3FN = "f8e4m3fn"
    F8E4M3FNUZ = "f8e4m3fnuz"
    F8E5M2 = "f8e5m2"
    F8E5M2FNUZ = "f8e5m2fnuz"
    F8E8M0 = "f8e8m0"
    F6E2M3 = "f6e2m3"
    F6E3M2 = "f6e3m2"
    F4E2M1 = "f4e2m1"
    I2 = "i2"
    I4 = "i4"
    I8 = "i8"
    I16 = "i16"
    I32 = "i32"
    I64 = "i64"
    U2 = "u2"
    U4 = "u4"
    U8 = "u8"
    U16 = "u16"
    U32 = "u32"
    U64 = "u64"
    TUPLE = "tuple"

    @staticmethod
    def of(spelling: object) -> DType:
        """Accepts `f32`, `float`, `float_type`, `float32`, a numpy type or a DType."""
        if isinstance(spelling, DType):
            return spelling
        if isinstance(spelling, str):
            key = spelling.removesuffix("_type").removesuffix("_t")
        else:
            key = np.dtype(spelling).name  # type: ignore[call-overload]
        if key not in _BY_NAME:
            known = ", ".join(dtype.value for dtype in _NUMPY)
            raise UnsupportedError(f"unknown element type '{key}'; use one of {known}")
        return _BY_NAME[key]

    @property
    def numpy(self) -> np.dtype[Any]:
        """The numpy type of arrays with these elements. Those that numpy lacks are ml_dtypes'."""
        return _NUMPY[self]

    @property
    def long_name(self) -> str:
        """The name that MIGraphX uses, without its `_type` suffix."""
        return _ROWS[self][1]

    @cached_property
    def size(self) -> int:
        """Bytes that one element takes in an array: a whole one for a type of fewer bits."""
        return self.numpy.itemsize

    @property
    def bits(self) -> int:
        """Bits that a number takes when it is packed. A bool is not, and takes 8."""
        return _FEW_BITS.get(self, 8 * self.size)

    @property
    def is_float(self) -> builtins.bool:
        """Whether it is a floating-point type, of any width."""
        return self.value.startswith(("f", "bf"))

    @property
    def is_integer(self) -> builtins.bool:
        return self.value[0] in "iu"

    @property
    def is_unsigned(self) -> builtins.bool:
        return self.value[0] == "u"

    @property
    def is_narrow_float(self) -> builtins.bool:
        """Whether this is a float below 32 bits, whose arithmetic is done in f32."""
        return self.is_float and self.size < 4

    @property
    def is_fp8(self) -> builtins.bool:
        """Whether this is an 8-bit float with a sign and a mantissa, unlike `f8e8m0`."""
        return self.is_float and self.bits == 8 and self is not DType.F8E8M0

    @property
    def limits(self) -> tuple[Any, Any]:
        """The lowest and highest finite values, as Python numbers."""
        if self is DType.BOOL:
            return False, True
        if self.is_float:
            floats = ml_dtypes.finfo(self.numpy)
            return float(floats.min), float(floats.max)
        info = ml_dtypes.iinfo(self.numpy)
        return int(info.min), int(info.max)

    def __str__(self) -> str:
        return self.value

    def __repr__(self) -> str:
        return f"DType.{self.name}"


_ROWS: dict[DType, tuple[Any, str]] = {
    DType.BOOL: (np.bool_, "bool"),
    DType.F16: (np.float16, "half"),
    DType.BF16: (ml_dtypes.bfloat16, "bf16"),
    DType.F32: (np.float32, "float"),
    DType.F64: (np.float64, "double"),
    DType.F8E4M3FN: (ml_dtypes.float8_e4m3fn, "fp8e4m3fn"),
    DType.F8E4M3FNUZ: (ml_dtypes.float8_e4m3fnuz, "fp8e4m3fnuz"),
    DType.F8E5M2: (ml_dtypes.float8_e5m2, "fp8e5m2"),
    DType.F8E5M2FNUZ: (ml_dtypes.float8_e5m2fnuz, "fp8e5m2fnuz"),
    DType.F8E8M0: (ml_dtypes.float8_e8m0fnu, "fp8e8m0"),
    DType.F6E2M3: (ml_dtypes.float6_e2m3fn, "fp6e2m3"),
    DType.F6E3M2: (ml_dtypes.float6_e3m2fn, "fp6e3m2"),
    DType.F4E2M1: (ml_dtypes.float4_e2m1fn, "fp4e2m1"),
    DType.I2: (ml_dtypes.int2, "int2"),
    DType.I4: (ml_dtypes.int4, "int4"),
    DType.I8: (np.int8, "int8"),
    DType.I16: (np.int16, "int16"),
    DType.I32: (np.int32, "int32"),
    DType.I64: (np.int64, "int64"),
    DType.U2: (ml_dtypes.uint2, "uint2"),
    DType.U4: (ml_dtypes.uint4, "uint4"),
    DType.U8: (np.uint8, "uint8"),
    DType.U16: (np.uint16, "uint16"),
    DType.U32: (np.uint32, "uint32"),
    DType.U64: (np.uint64, "uint64"),
}
_FEW_BITS = {
    **dict.fromkeys((DType.I2, DType.U2), 2),
    **dict.fromkeys((DType.I4, DType.U4, DType.F4E2M1), 4),
    **dict.fromkeys((DType.F6E2M3, DType.F6E3M2), 6),
}
_NUMPY: dict[DType, np.dtype[Any]] = {
    dtype: np.dtype(scalar) for dtype, (scalar, _) in _ROWS.items()
}
_BY_NAME = {
    name: dtype for dtype in _ROWS for name in (dtype.value, dtype.long_name, dtype.numpy.name)
}
