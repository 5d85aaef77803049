"""The type and the lengths of a value."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import index

from dotfuse.dialects.dims import Dim, Open, dims_in, highest, is_open, lowest, substitute
from dotfuse.dialects.errors import ShapeError
from dotfuse.dialects.ir.dtypes import Array, DType

MAX_RANK = 32
MAX_ELEMENTS = 1 << 48


def standard_strides(lens: Sequence[int]) -> tuple[int, ...]:
    """Row-major strides, in elements."""
    return tuple(math.prod(lens[axis + 1 :]) for axis in range(len(lens)))


def _as_length(length: int) -> int:
    if not isinstance(length, Open):
        return index(length)
    if not all(dim.name for dim in length.dims):
        raise ShapeError("a Dim in a shape needs a name, as in Dim(1, 512, name='length')")
    return length.within(length.min, length.max) if isinstance(length, Dim) else length


@dataclass(frozen=True, init=False, repr=False, slots=True)
class Shape:
    """The element type and the lengths of a tensor, as in `Shape("f32", [2, 3])`.

    `dtype` is a `DType`, its name, or a numpy type. `lens` has the length of each axis, which is a
    number, a named `Dim`, or arithmetic on those. A scalar has none. `strides` say how an input is
    expected to lie in memory, and are row-major by default. No result depends on them. All three
    can be read as attributes. An instruction with several results has a tuple of shapes.
    """

    dtype: DType
    lens: tuple[int, ...]
    strides: tuple[int, ...]
    parts: tuple[Shape, ...]

    def __init__(
        self, dtype: object, lens: Iterable[int] = (), strides: Iterable[int] | None = None
    ) -> None:
        lens = tuple(map(_as_length, lens))
        if len(lens) > MAX_RANK:
            raise ShapeError(f"rank {len(lens)} is above the limit of {MAX_RANK}")
        if any(highest(length) < 0 for length in lens):
            raise ShapeError(f"lengths cannot be negative: {list(lens)}")
        if math.prod(max(lowest(length), 1) for length in lens) > MAX_ELEMENTS:
            raise ShapeError(f"lengths {list(lens)} are above the limit of 2^48 elements")
        strides = standard_strides(lens) if strides is None else tuple(map(_as_length, strides))
        if len(strides) != len(lens) or any(highest(stride) < 0 for stride in strides):
            raise ShapeError(f"strides {list(strides)} do not fit lengths {list(lens)}")
        object.__setattr__(self, "dtype", DType.of(dtype))
        object.__setattr__(self, "lens", lens)
        object.__setattr__(self, "strides", strides)
        object.__setattr__(self, "parts", ())

    @staticmethod
    def of(array: Array) -> Shape:
        return Shape(array.dtype, array.shape)

    @staticmethod
    def unchecked(dtype: DType, lens: tuple[int, ...]) -> Shape:
        """For plain numbers that are known to be valid, where a call cannot spare the time."""
        shape, strides = object.__new__(Shape), [1] * len(lens)
        for axis in range(len(lens) - 1, 0, -1):
            strides[axis - 1] = strides[axis] * lens[axis]
        object.__setattr__(shape, "dtype", dtype)
        object.__setattr__(shape, "lens", lens)
        object.__setattr__(shape, "strides", tuple(strides))
        object.__setattr__(shape, "parts", ())
        return shape

    @staticmethod
    def tuple_of(parts: Iterable[Shape]) -> Shape:
        shape = Shape(DType.TUPLE)
        object.__setattr__(shape, "parts", tuple(parts))
        return shape

    @property
    def is_tuple(self) -> bool:
        return self.dtype is DType.TUPLE

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.lens)

    @property
    def elements(self) -> int:
        return math.prod(self.lens)

    @property
    def bytes(self) -> int:
        if self.is_tuple:
            return sum(part.bytes for part in self.parts)
        return self.elements * self.dtype.size

    @property
    def is_open(self) -> bool:
        return is_open(*self.lens) or any(part.is_open for part in self.parts)

    @property
    def dims(self) -> tuple[Dim, ...]:
        """The open dimensions that its lengths depend on."""
        return dims_in([*self.lens, *(dim for part in self.parts for dim in part.dims)])

    def with_dims(self, values: Mapping[str, int]) -> Shape:
        """With these numbers or lengths in place of the dimensions that they name."""
        if not self.is_open:
            return self
        if self.is_tuple:
            return Shape.tuple_of(part.with_dims(values) for part in self.parts)
        return self.with_lens(substitute(length, values) for length in self.lens)

    def standard(self) -> Shape:
        """This shape with row-major strides."""
        return self if self.strides == standard_strides(self.lens) else self.with_lens(self.lens)

    def with_lens(self, lens: Iterable[int]) -> Shape:
        return Shape(self.dtype, lens)

    def with_dtype(self, dtype: DType) -> Shape:
        return Shape(dtype, self.lens)

    def axis(self, axis: int) -> int:
        """Resolves an axis that may count from the end."""
        if not -self.rank <= axis < self.rank:
            raise ShapeError(f"{self} has no axis {axis}")
        return axis % self.rank

    def axes(self, axes: Iterable[int]) -> tuple[int, ...]:
        resolved = tuple(map(self.axis, axes))
        if len(set(resolved)) != len(resolved):
            raise ShapeError(f"axes {list(resolved)} name one axis of {self} twice")
        return resolved

    def long_form(self) -> str:
        """As MIGraphX prints it: `float_type, {2, 3}, {3, 1}`, a scalar having `{1}, {0}`."""
        lens, strides = (self.lens, self.strides) if self.rank else ((1,), (0,))
        lists = ("{" + ", ".join(map(str, numbers)) + "}" for numbers in (lens, strides))
        return ", ".join((f"{self.dtype.long_name}_type", *lists))

    def __repr__(self) -> str:
        if self.is_tuple:
            return f"({', '.join(map(str, self.parts))})"
        text = f"{self.dtype}[{','.join(map(str, self.lens))}]"
        if self.strides != standard_strides(self.lens):
            text += "{" + ",".join(map(str, self.strides)) + "}"
        return text
