"""Shapes and arguments. There, a scalar has the lengths {1} and the strides {0}."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING, Any

import numpy as np

from dotfuse.dialects.dims import MAX_LENGTH, Dim, highest, is_open, lowest, typical
from dotfuse.dialects.errors import InputError
from dotfuse.dialects.files import PathLike
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.shape import Shape, standard_strides
from dotfuse.dialects.program import Program
from dotfuse.dialects.seeded import span, with_strides

_TYPES = (
    "bool half float double uint8 int8 uint16 int16 int32 int64 uint32 uint64 "
    "fp8e4m3fnuz fp8e4m3fn fp8e5m2 bf16 fp8e5m2fnuz"
)
if TYPE_CHECKING:
    type_t = IntEnum
else:
    type_t = IntEnum("type_t", [f"{name}_type" for name in _TYPES.split()], start=0)


def dtype_of(spelling: object) -> DType:
    return DType.of(type_t(spelling).name if isinstance(spelling, int) else spelling)


@dataclass(frozen=True, repr=False)
class dynamic_dimension:
    min: int = 0
    max: int = 0
    optimals: Iterable[int] = field(default_factory=set)

    def __post_init__(self) -> None:
        object.__setattr__(self, "optimals", frozenset(self.optimals))

    def is_fixed(self) -> bool:
        return self.min == self.max

    @staticmethod
    def of(length: int) -> dynamic_dimension:
        """Its one optimal is the size that kernels are tuned for."""
        low, high = (min(max(end(length), 0), MAX_LENGTH) for end in (lowest, highest))
        return dynamic_dimension(low, high, [typical(length)] if is_open(length) else [])

    def as_dim(self) -> Dim:
        """A kernel is tuned for one size, which is the median of the optimals in range."""
        if not 0 <= self.min <= min(self.max, MAX_LENGTH):
            raise InputError(f"the dynamic_dimension {self} is empty; it needs 0 <= min <= max")
        high = min(self.max, MAX_LENGTH)
        optimals = [size for size in self.optimals if self.min <= size <= high]
        return Dim(self.min, high, statistics.median_high(optimals) if optimals else None)

    def __repr__(self) -> str:
        return str(self.min) if self.is_fixed() else f"[{self.min}..{self.max}]"


class shape:
    type_t = type_t
    dynamic_dimension = dynamic_dimension

    def __init__(
        self,
        *,
        type: object = "float",
        lens: Sequence[int] = (1,),
        strides: Sequence[int] | None = None,
        permutation: Sequence[int] | None = None,
        dyn_dims: Sequence[Any] = (),
    ) -> None:
        if permutation is not None:
            packed = standard_strides([lens[axis] for axis in permutation])
            strides = [packed[list(permutation).index(axis)] for axis in range(len(lens))]
        self._dyn_dims = list(dyn_dims)
        self._shape = Shape(dtype_of(type), lens, strides)

    @staticmethod
    def of(ours: Shape) -> shape:
        made = shape(lens=[1], strides=[0])
        if not ours.is_tuple and ours.is_open:
            return shape(type=ours.dtype, dyn_dims=list(map(dynamic_dimension.of, ours.lens)))
        keeps_form = ours.rank or ours.is_tuple
        made._shape = ours if keeps_form else Shape(ours.dtype, (1,), (0,))
        return made

    def native(self, parameter: str | None = None) -> Shape:
        """As dotfuse has it, a scalar with rank 0. A range is named after its parameter's axis."""
        if parameter is None and not all(dim.is_fixed() for dim in self._dyn_dims):
            raise InputError(
                f"an argument cannot have the shape '{self}'; give shape(lens=...) with one size "
                "from each range"
            )
        if self._dyn_dims:
            dims = enumerate(self._dyn_dims)
            return self._shape.with_lens(x.as_dim().named(f"{parameter}.{i}") for i, x in dims)
        is_scalar = (self._shape.lens, self._shape.strides) == ((1,), (0,))
        return self._shape.with_lens(()) if is_scalar else self._shape

    def type(self) -> IntEnum:
        return type_t.__members__[self.type_string()]

    def type_string(self) -> str:
        return "tuple_type" if self._shape.is_tuple else f"{self._shape.dtype.long_name}_type"

    def type_size(self) -> int:
        return self._shape.dtype.size

    def lens(self) -> list[int]:
        return list(self._static().lens)

    def strides(self) -> list[int]:
        return list(self._static().strides)

    def dyn_dims(self) -> list[Any]:
        return list(self._dyn_dims)

    def ndim(self) -> int:
        return len(self._dyn_dims) or self._shape.rank

    def elements(self) -> int:
        return self._static().elements

    def bytes(self) -> int:
        largest = math.prod(dim.max for dim in self._dyn_dims)
        return (largest if self._dyn_dims else span(self._shape)) * self.type_size()

    def dynamic(self) -> bool:
        return bool(self._dyn_dims)

    def packed(self) -> bool:
        dense = not self.dynamic() and span(self._shape) == self.elements()
        return dense and (1 in self.strides() or self.elements() == 1)

    def standard(self) -> bool:
        pairs = zip(self._shape.lens, self._shape.strides, strict=True)
        return self.packed() and _never_increase([stride for n, stride in pairs if n != 1])

    def transposed(self) -> bool:
        return not self.dynamic() and not _never_increase([n for n in self.strides() if n])

    def broadcasted(self) -> bool:
        return not self.dynamic() and 0 in self.strides()

    def scalar(self) -> bool:
        return not self.dynamic() and not any(self.strides())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, shape) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        if self._shape.is_tuple:
            return f"[{', '.join(part.long_form() for part in self._shape.parts)}]"
        if self._dyn_dims:
            return f"dynamic, {self.type_string()}, {{{', '.join(map(repr, self._dyn_dims))}}}"
        return self._shape.long_form()

    def _static(self) -> Shape:
        if self._dyn_dims:
            raise InputError(f"the shape '{self}' is dynamic; it has only dyn_dims()")
        return self._shape


def _never_increase(numbers: list[int]) -> bool:
    return numbers == sorted(numbers, reverse=True)


_shape = shape  # An array has an attribute of that name.


class argument(np.ndarray[Any, Any]):
    """Borrows a buffer. It is an array because only that exports a buffer before Python 3.12."""

    def __new__(cls, buffer: Any) -> argument:
        array = np.asarray(buffer)
        return (array if array.ndim else np.ndarray((1,), array.dtype, array, 0, (0,))).view(cls)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()]

    def get_shape(self) -> _shape:
        strides = [stride // self.itemsize for stride in self.strides]
        return shape(type=self.dtype, lens=self.shape, strides=strides)

    def native(self) -> Array:
        return np.asarray(self).reshape(self.get_shape().native().lens)

    def data_ptr(self) -> int:
        return int(self.ctypes.data)

    def tolist(self) -> Any:
        return np.asarray(self).ravel().tolist()

    @staticmethod
    def save(arg: Any, filename: PathLike) -> None:
        holder = Program()
        holder.get_main_module().add_literal(argument(arg).native())
        holder.save(filename)

    @staticmethod
    def load(filename: PathLike) -> argument:
        return argument(Program.load(filename).eval()[0])

    def __eq__(self, other: object) -> Any:
        if not isinstance(other, argument):
            return np.asarray(self) == other
        return self.dtype == other.dtype and np.array_equal(np.asarray(self), np.asarray(other))

    def __ne__(self, other: object) -> Any:
        return not self == other if isinstance(other, argument) else np.asarray(self) != other

    def __repr__(self) -> str:
        return ", ".join(map(str, self.tolist()))

    __str__ = __repr__


def generate_argument(s: shape, seed: int = 0) -> argument:
    """The numbers that MIGraphX draws, so that a script's expected values still hold."""
    ours = s.native()
    draws = np.fromiter(itertools.islice(_xorshift(seed), span(ours)), np.uint64, span(ours))
    modulus = 1 << 5 * ours.dtype.size
    values: Array
    if ours.dtype.is_float:
        values = draws % 32 / 16 - 1
    elif ours.dtype is DType.BOOL or ours.dtype.is_unsigned:
        values = draws % (2 if ours.dtype is DType.BOOL else modulus)
    else:
        values = modulus // 2 - (draws % modulus).astype(np.int64)
    return argument(with_strides(values.astype(ours.dtype.numpy), ours))


def fill_argument(s: shape, value: float) -> argument:
    ours = s.native()
    return argument(with_strides(np.full(span(ours), value).astype(ours.dtype.numpy), ours))


def create_argument(s: shape, values: Sequence[float]) -> argument:
    if len(values) != s.elements():
        raise InputError(f"{len(values)} values were given for the {s.elements()} of '{s}'")
    created = fill_argument(s, 0)
    created[...] = np.reshape(values, created.shape)
    return created


def _xorshift(seed: int) -> Iterator[int]:
    x, y, z, mask = 123456789, 362436069, 521288629 ^ seed, (1 << 64) - 1
    while True:
        x ^= x << 16 & mask
        x ^= x >> 5
        x ^= x << 1 & mask
        x, y, z = y, z, x ^ y ^ z
        yield z
