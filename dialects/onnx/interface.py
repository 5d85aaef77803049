"""A graph's declared inputs and outputs, and the lengths that their dimensions get."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

import onnx

from dotfuse.dialects.dims import MAX_LENGTH, Dim, highest, is_open, lowest, typical
from dotfuse.dialects.dims.binding import range_text
from dotfuse.dialects.dims.choices import chosen_dims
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


def interface_faults(graph: onnx.GraphProto) -> tuple[dict[str, str], list[str]]:
    """Why required inputs cannot be taken, by name, and why declared outputs cannot be given."""
    inputs = {}
    for info in required_inputs(graph):
        try:
            Declared.of(info)
        except UnsupportedError as error:
            inputs[info.name] = str(error)
    sequences = (x.name for x in graph.output if x.type.HasField("sequence_type"))
    return inputs, list(map(not_a_tensor, sequences))


def not_a_tensor(output: str) -> str:
    return f"output '{output}' is a sequence or is absent; only tensors can be"


def shapes_of_inputs(
    graph: onnx.GraphProto,
    dims: Mapping[str, int],
    input_shapes: Mapping[str, Sequence[int]],
    without: Set[str] = frozenset(),
) -> dict[str, Shape]:
    """The shape of each required input, and of each other one that `input_shapes` names."""
    required = [info.name for info in required_inputs(graph)]
    wanted = {*required, *input_shapes} - without
    inputs = {info.name: Declared.of(info) for info in graph.input if info.name in wanted}
    for name in input_shapes:
        if name not in inputs and name not in without:
            raise InputError(f"there is no input '{name}'; the inputs are {', '.join(required)}")
    sizes = _sizes(list(inputs.values()), dims, input_shapes)
    shapes: dict[str, Shape] = {}
    for name, declared in inputs.items():
        if name in input_shapes:
            shapes[name] = Shape(declared.dtype, input_shapes[name])
        elif declared.dims is None:
            raise InputError(
                f"input '{name}' declares no shape; give an example with --input {name}=FILE "
                "(in Python, input_shapes)"
            )
        else:
            lens = (sizes[dim] if isinstance(dim, str) else dim for dim in declared.dims)
            shapes[name] = Shape(declared.dtype, lens)
    return shapes


def _sizes(
    inputs: Sequence[Declared], dims: Mapping[str, int], input_shapes: Mapping[str, Sequence[int]]
) -> dict[str, int]:
    """The length of each named dimension: as given, as one of `input_shapes` implies, or open."""
    symbols = {dim: None for x in inputs for dim in x.dims or () if isinstance(dim, str)}
    factors = {factor for dim in symbols for term in _terms(dim) for factor in term}
    batches = {x.dims[0] for x in inputs if x.dims and len(x.dims) > 1}
    defaults = {
        name: Dim(typical=1 if name in batches else None, name=name)
        for name in [*symbols, *(factors - symbols.keys()) & dims.keys()]
    }
    chosen = chosen_dims(dims, defaults)
    sizes = {name: size for name, size in chosen.items() if not is_open(size)}
    for declared in (x for x in inputs if x.name in input_shapes):
        declared.check(lens := input_shapes[declared.name])
        for dim, length in zip(declared.dims or (), lens, strict=False):
            if isinstance(dim, str):
                _check_choice(declared.name, dim, length, chosen.get(dim, length))
                sizes.setdefault(dim, length)
    sizes = chosen | sizes
    for name in sorted(symbols.keys() - sizes.keys(), key=len):
        sizes[name] = _length_of(defaults[name], sizes, chosen.keys() - symbols.keys())
    return sizes


def _check_choice(input_name: str, dim: str, length: int, chosen: int) -> None:
    if not lowest(chosen) <= length <= highest(chosen):
        rule = (
            f"must be {range_text(chosen)}" if isinstance(chosen, Dim) else f"is pinned to {chosen}"
        )
        raise InputError(f"input '{input_name}' has {length} for '{dim}', which {rule}")


def _terms(dim: str) -> list[list[str]]:
    return [[factor.strip() for factor in term.split("*")] for term in dim.split("+")]


def _length_of(dim: Dim, sizes: Mapping[str, int], only_factors: Set[str]) -> int:
    """Exporters name some dimensions by sums and products, such as `past + 1`.

    Such a name is often untrue of other sizes than those traced, so it stays a dimension of its
    own unless all its factors are pinned. A factor that is no input's length gives it its range.
    """
    terms = _terms(dim.name)
    if terms == [[dim.name]] and not dim.name.isdecimal():
        return dim
    length = sum(
        math.prod(int(x) if x.isdecimal() else sizes.get(x, Dim(name=x)) for x in term)
        for term in terms
    )
    if not is_open(length):
        return length
    if only_factors.isdisjoint(factor for term in terms for factor in term):
        return dim
    limits = (min(measure(length), MAX_LENGTH) for measure in (lowest, highest, typical))
    return Dim(*limits).named(dim.name)
