"""Importing ONNX by MIGraphX's rules: a dimension has a default, and any may be overridden."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dotfuse.dialects.files import PathLike
from dotfuse.dialects.program import Program
from dotfuse.tools.migraphx.values import dynamic_dimension


def import_onnx(
    source: PathLike | bytes,
    default: int | dynamic_dimension,
    dim_params: Mapping[str, dynamic_dimension] | None,
    input_dims: Mapping[str, Sequence[int]] | None,
    dyn_input_dims: Mapping[str, Sequence[dynamic_dimension]] | None,
    data_folder: str | None = None,
) -> Program:
    from dotfuse.dialects.onnx import parse_onnx
    from dotfuse.dialects.onnx.interface import Declared, required_inputs
    from dotfuse.dialects.onnx.model import Model

    model = Model.open(source, data_folder)
    overrides = {**(input_dims or {}), **(dyn_input_dims or {})}
    shapes = {}
    for info in required_inputs(model.proto.graph):
        if info.name in overrides:
            info.type.tensor_type.ClearField("shape")
        dims = overrides.get(info.name, Declared.of(info).dims or ())
        named: Iterable[Any] = (
            (dim_params or {}).get(d, default) if isinstance(d, str) else d for d in dims
        )
        shapes[info.name] = [d.size() if isinstance(d, dynamic_dimension) else d for d in named]
    return parse_onnx(model, input_shapes=shapes)
