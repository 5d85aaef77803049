"""Seeded inputs that are valid for a program."""

from __future__ import annotations

import zlib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from dotfuse.dialects.domains import positive_parameters, safe_index_limits
from dotfuse.dialects.ir.arguments import lens_of
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.interface import binder_of
from dotfuse.dialects.ir.keys import KEY
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.program import Program
from dotfuse.dialects.seeded import generate_argument, random_bits, random_values


def generate_inputs(
    program: Program, given: Mapping[str, Any] | None = None, seed: int = 0
) -> dict[str, Any]:
    """Returns a dict with a valid array for every input of a program.

    The arrays in the dict `given` are kept, and the others are made from `seed`. Indices are within
    range, and masks look like those of a padded sequence. An open dimension has the size that the
    given inputs imply, or else its typical size.
    """
    main = program.get_main_module()
    lens = {name: lens_of(name, value) for name, value in (given or {}).items()}
    sizes = binder_of(main).sample(lens)
    shapes = {name: x.with_dims(sizes.by_name) for name, x in main.get_parameter_shapes().items()}
    limits = {name: sizes[limit] for name, limit in safe_index_limits(main).items()}
    return generate_arguments(
        shapes, given, seed, limits=limits, positive=positive_parameters(main)
    )


def generate_arguments(
    shapes: Mapping[str, Shape],
    given: Mapping[str, Any] | None = None,
    seed: int = 0,
    *,
    limits: Mapping[str, int] | None = None,
    positive: Collection[str] = (),
) -> dict[str, Any]:
    """As `generate_inputs`, from what is known of the parameters without their program.

    One with a limit gets values in [0, limit). One named as a mask is all ones but for the last
    quarter of its last axis, like a padded sequence.
    """
    inputs = dict(given or {})
    for name, shape in shapes.items():
        if name in inputs:
            continue
        own_seed = seed << 32 | zlib.crc32(name.encode(errors="backslashreplace"))
        limit = (limits or {}).get(name)
        if name == KEY:
            values = np.array([seed % 2**32, 0])
        elif "mask" in name.lower() and limit != 1:
            values = _padding_mask(shape.lens)
        elif limit is not None:
            values = random_bits(shape.elements, own_seed) % min(
                limit, shape.dtype.limits[1] + 1, 1 << 31
            )
        elif name in positive and shape.dtype.is_float:
            values = np.abs(random_values(DType.F32, shape.elements, own_seed)) + 0.25
        else:
            inputs[name] = generate_argument(shape, own_seed)
            continue
        inputs[name] = values.astype(shape.dtype.numpy).reshape(shape.lens)
    return inputs


def _padding_mask(lens: tuple[int, ...]) -> Array:
    length = lens[-1] if lens else 1
    return np.broadcast_to(np.arange(length) < length - length // 4, lens or (1,))
