"""Importing ONNX by MIGraphX's rules: a dimension has a default, and any may be overridden."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from dotfuse.dialects.dims import MAX_LENGTH, Dim
from dotfuse.dialects.errors import InputError
from dotfuse.dialects.files import PathLike
from dotfuse.dialects.program import Program
from dotfuse.tools.migraphx.values import dynamic_dimension

_Size: TypeAlias = int | dynamic_dimension


def import_onnx(
    source: PathLike | bytes,
    default: _Size,
    dim_params: Mapping[str, dynamic_dimension] | None,
    input_dims: Mapping[str, Sequence[int]] | None,
    dyn_input_dims: Mapping[str, Sequence[dynamic_dimension]] | None,
    data_folder: str | None = None,
) -> Program:
    """Declares each input anew, with a number or a named range for each of its axes.

    Axes share an open dimension if the model gives them one name and the script one range.
    """
    from dotfuse.dialects.onnx import parse_onnx
    from dotfuse.dialects.onnx.interface import Declared, required_inputs
    from dotfuse.dialects.onnx.model import Model

    model = Model.open(source, data_folder)
    inputs = required_inputs(model.proto.graph)
    names = [info.name for info in inputs]
    if unknown := [name for name in dyn_input_dims or () if name not in names]:
        raise InputError(
            f"map_dyn_input_dims names '{unknown[0]}', but the inputs are {', '.join(names)}"
        )
    overrides: dict[str, Sequence[_Size]] = {**(input_dims or {}), **(dyn_input_dims or {})}
    ranges: dict[str, Dim] = {}
    for info in inputs:
        declared = Declared.of(info).dims or ()
        own = [(dim_params or {}).get(x, default) if isinstance(x, str) else x for x in declared]
        sizes = overrides.get(info.name, own)
        symbols = declared if len(declared) == len(sizes) else [0] * len(sizes)
        shape = info.type.tensor_type.shape
        shape.Clear()
        shape.SetInParent()
        for axis, (symbol, size) in enumerate(zip(symbols, sizes, strict=True)):
            if isinstance(size, dynamic_dimension) and not size.is_fixed():
                dim = size.as_dim()
                is_shared = isinstance(symbol, str) and ranges.get(symbol, dim) == dim
                name = str(symbol) if is_shared else f"{info.name}.{axis}"
                ranges[name] = dim
                shape.dim.add(dim_param=name)
            else:
                shape.dim.add(dim_value=_number(size, info.name))
    return parse_onnx(model, dims=ranges)


def _number(size: _Size, input_name: str) -> int:
    number = size.min if isinstance(size, dynamic_dimension) else size
    if not 0 <= number <= MAX_LENGTH:
        raise InputError(f"input '{input_name}' is given the length {number}; give 0 to 2^31-1")
    return number
