"""Checking what a caller passes against what a program or an executable takes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from dotfuse.dialects.dims import Sizes, dims_in
from dotfuse.dialects.dims.binding import Binder, SizeError
from dotfuse.dialects.errors import InputError
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.keys import KEY
from dotfuse.dialects.ir.shape import Shape


def bind_arguments(shapes: Mapping[str, Shape], given: Mapping[str, Any]) -> dict[str, Array]:
    """An array for each parameter, in the parameters' order. A missing key is all zeros."""
    if KEY in shapes and KEY not in given:
        given = {**given, KEY: [0, 0]}
    check_names(shapes, given)
    sizes = sizes_of(shapes, given).by_name
    return {name: as_argument(name, x.with_dims(sizes), given[name]) for name, x in shapes.items()}


def sizes_of(shapes: Mapping[str, Shape], given: Mapping[str, Any]) -> Sizes:
    """The size that the given inputs make each open dimension of the shapes."""
    dims = dims_in(dim for shape in shapes.values() for dim in shape.dims)
    if not dims:
        return Sizes()
    binder = Binder({name: shape.lens for name, shape in shapes.items()}, dims)
    return binder.bind({name: lens_of(name, given[name]) for name in shapes})


def lens_of(name: str, value: Any) -> tuple[int, ...]:
    """The lengths of an array of any library, or of nested lists."""
    try:
        shape = value.shape if hasattr(value, "shape") else np.shape(value)
    except ValueError as error:
        raise InputError(f"parameter {name} needs an array: {error}") from error
    return shape.lens if isinstance(shape, Shape) else tuple(shape)


def check_names(shapes: Mapping[str, object], given: Mapping[str, object]) -> None:
    if shapes.keys() == given.keys():
        return
    missing = [name for name in shapes if name not in given]
    unknown = [name for name in given if name not in shapes]
    problems = [f"Parameter not found: {missing[0]}"] if missing else []
    problems += [f"There is no parameter named {unknown[0]}"] if unknown else []
    expected = ", ".join(f"{name} {shape}" for name, shape in shapes.items()) or "nothing"
    raise InputError(f"{'. '.join(problems)}. The program takes {expected}")


def as_argument(name: str, shape: Shape, value: Any) -> Array:
    """The value with the parameter's type. Its strides and byte order do not matter.

    Another type of the same kind is converted if the values fit, and so are Python integers given
    for floats.
    """
    try:
        array = np.asarray(value)
        given = DType.of(array.dtype)
    except ValueError as error:
        raise InputError(f"parameter {name} needs an array of {shape}: {error}") from error
    convertible = (given.is_float, given.is_integer) == (
        shape.dtype.is_float,
        shape.dtype.is_integer,
    ) or (not hasattr(value, "dtype") and given.is_integer and shape.dtype.is_float)
    if array.shape != shape.lens or not convertible:
        raise mismatch("parameter", name, Shape.of(array), shape)
    with np.errstate(all="ignore"):
        converted = array.astype(shape.dtype.numpy, copy=False)
    if given is not shape.dtype and not _fits(array, converted, shape.dtype):
        raise InputError(f"parameter {name} is {shape.dtype}, which cannot hold the values given")
    return converted


def mismatch(role: str, name: str, given: Shape, wanted: Shape) -> InputError:
    """The error for a parameter or an output that has other lengths, or else another type."""
    if given.lens == wanted.lens:
        return InputError(
            f"Incorrect element type {given.dtype} for {role}: {name} should be: {wanted.dtype}"
        )
    return SizeError(
        f"Incorrect shape {{{given.long_form()}}} for {role}: {name} "
        f"should be: {wanted.long_form()}"
    )


def _fits(original: Array, converted: Array, dtype: DType) -> bool:
    if dtype.is_float:
        return bool(np.array_equal(np.isfinite(original), np.isfinite(converted)))
    lowest, highest = dtype.limits
    return not original.size or (lowest <= int(original.min()) and int(original.max()) <= highest)
