"""A graph's declared inputs and outputs, and pinning their symbolic dimensions."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral

import onnx

from dotfuse.dialects.errors import InputError, UnsupportedError
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.onnx.tensors import element_type


@dataclass(frozen=True)
class Declared:
    """An input as the model declares it. A dimension with no name is called `INPUT.AXIS`."""

    name: str
    dtype: DType
    dims: tuple[int | str, ...] | None

    @staticmethod
    def of(info: onnx.ValueInfoProto) -> Declared:
        kind = info.type.WhichOneof("value") or "untyped"
        if kind != "tensor_type":
            what = kind.removesuffix("_type").replace("_", " ")
            raise UnsupportedError(f"input '{info.name}' is of kind {what}; only tensors can be")
        try:
            dtype = element_type(info.type.tensor_type.elem_type)
        except UnsupportedError as error:
            raise UnsupportedError(f"input '{info.name}': {error}") from None
        if not info.type.tensor_type.HasField("shape"):
            return Declared(info.name, dtype, None)
        dims = (
            f"{info.name}.{axis}" if dim in (None, "?") else dim
            for axis, dim in enumerate(declared_dims(info))
        )
        return Declared(info.name, dtype, tuple(dim for dim in dims if dim is not None))

    def __str__(self) -> str:
        return f"{self.dtype}[{'...' if self.dims is None else ','.join(map(str, self.dims))}]"

    def check(self, lens: Sequence[int]) -> None:
        if self.dims is not None and (
            len(lens) != len(self.dims)
            or any(isinstance(d, int) and d != n for d, n in zip(self.dims, lens, strict=True))
        ):
            expected = ", ".join(map(str, self.dims))
            raise InputError(f"input '{self.name}' has shape [{expected}], not {list(lens)}")


def declared_dims(info: onnx.ValueInfoProto) -> list[int | str | None]:
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in info.type.tensor_type.shape.dim
    ]


def required_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """The inputs that have no initializer to fall back on."""
    defaults = {tensor.name for tensor in graph.initializer}
    defaults |= {sparse.values.name for sparse in graph.sparse_initializer}
    return [info for info in graph.input if info.name not in defaults]


def pin_inputs(
    graph: onnx.GraphProto, dims: Mapping[str, int], input_shapes: Mapping[str, Sequence[int]]
) -> dict[str, Shape]:
    """The shape of each required input, and of each other one that `input_shapes` names."""
    required = [info.name for info in required_inputs(graph)]
    wanted = {*required, *input_shapes}
    inputs = {info.name: Declared.of(info) for info in graph.input if info.name in wanted}
    for name in input_shapes:
        if name not in inputs:
            raise InputError(f"there is no input '{name}'; the inputs are {', '.join(required)}")
    sizes = _sizes(list(inputs.values()), dims, input_shapes)
    shapes: dict[str, Shape] = {}
    unpinned: dict[str, None] = {}
    for name, declared in inputs.items():
        if name in input_shapes:
            shapes[name] = Shape(declared.dtype, input_shapes[name])
        elif declared.dims is None:
            raise InputError(
                f"input '{name}' declares no shape; give an example with --input {name}=FILE "
                "(in Python, input_shapes)"
            )
        else:
            lens = [_size_of(dim, sizes) for dim in declared.dims]
            unpinned |= {
                str(d): None for d, n in zip(declared.dims, lens, strict=True) if n is None
            }
            shapes[name] = Shape(declared.dtype, [n or 0 for n in lens])
    if unpinned:
        flags = " ".join(f"--dim '{n}=N'" if " " in n else f"--dim {n}=N" for n in unpinned)
        raise InputError(
            f"these dimensions have no size: {', '.join(unpinned)}. "
            f"Pin them with {flags} (in Python, dims={{...}})"
        )
    return shapes


def _sizes(
    inputs: Sequence[Declared], dims: Mapping[str, int], input_shapes: Mapping[str, Sequence[int]]
) -> dict[str, int]:
    """The size of each named dimension: as given, or as one of `input_shapes` implies."""
    symbols = {dim: None for x in inputs for dim in x.dims or () if isinstance(dim, str)}
    known = {*symbols, *(factor for dim in symbols for term in _terms(dim) for factor in term)}
    for name, size in dims.items():
        if name not in known:
            listed = f"its dimensions are {', '.join(symbols)}" if symbols else "all are fixed"
            raise InputError(f"no input has a dimension named '{name}'; {listed}")
        if not isinstance(size, Integral) or size < 0:
            raise InputError(f"dimension '{name}' needs a whole number, not {size!r}")
    sizes = dict(dims)
    for declared in inputs:
        if declared.name in input_shapes:
            lens = input_shapes[declared.name]
            declared.check(lens)
            for dim, length in zip(declared.dims or (), lens, strict=False):
                if isinstance(dim, str) and sizes.setdefault(dim, length) != length and dim in dims:
                    raise InputError(
                        f"input '{declared.name}' has {length} for '{dim}', "
                        f"which is pinned to {dims[dim]}"
                    )
    return sizes


def _terms(dim: str) -> list[list[str]]:
    return [[factor.strip() for factor in term.split("*")] for term in dim.split("+")]


def _size_of(dim: int | str, sizes: Mapping[str, int]) -> int | None:
    """Exporters name some dimensions by sums and products, such as `past + 1`."""
    if isinstance(dim, int):
        return dim
    if dim in sizes:
        return sizes[dim]
    try:
        return sum(
            math.prod(int(factor) if factor.isdecimal() else sizes[factor] for factor in term)
            for term in _terms(dim)
        )
    except KeyError:
        return None
