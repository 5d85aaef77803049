"""`torch.compile(model, backend="dotfuse")`, for inference. torch finds it by an entry point."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import starmap
from typing import Any

import numpy as np
import torch

from dotfuse.dialects.dims import Dim
from dotfuse.dialects.errors import UnsupportedError
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.onnx.interface import declared_dims
from dotfuse.onnxruntime.session import InferenceSession
from dotfuse.recent import Recent

_KEPT = 16
_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv)


def compile_graph(
    graph: Any, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., list[Any]]:
    """Compiles on first use, with the sizes open that torch has made symbolic.

    `options` are those of InferenceSession. Parameters are compiled in as weights, and compiled
    again once torch sees them change.
    """
    return _Graph(graph, _Symbols.of(graph, example_inputs), options or {}).run


class _Graph:
    def __init__(self, graph: Any, symbols: _Symbols, options: Mapping[str, Any]) -> None:
        self._graph, self._symbols, self._options = graph, symbols, options
        self._compiled = Recent[_Compiled](_KEPT)
        self._last_key: Hashable = None
        self._has_warned = False

    def run(self, *arguments: Any) -> list[Any]:
        found = self._compiled.get(lambda x: x.fits(arguments), lambda: self._make(arguments))
        return found(arguments)

    def _make(self, arguments: Sequence[Any]) -> _Compiled:
        symbols = self._symbols
        try:
            made = _Compiled(self._graph, symbols, arguments, self._options)
        except Exception as error:  # The exporters' errors have no base class of their own.
            if not symbols.axes:
                raise
            made = _Compiled(self._graph, symbols.closed(), arguments, self._options)
            self._symbols = symbols.closed()
            reason = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
            self._warn(f"for each shape, since torch cannot export it with open sizes ({reason})")
        if symbols.axes and made.key == self._last_key:
            self._warn("again, since torch's export of it holds only at some sizes")
        self._last_key = made.key
        return made

    def _warn(self, when: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"dotfuse compiles this graph {when}", stacklevel=2)


@dataclass(frozen=True)
class _Symbols:
    """What torch has made symbolic among a graph's arguments, which go by their positions."""

    axes: frozenset[tuple[int, int]]
    """Each is a tensor of data, and one of its axes."""
    lengths: Mapping[int, tuple[int, int]]
    """The integers that are the length of such an axis."""
    unused: frozenset[int]
    attributes: frozenset[int]
    """Floats that come as tensors but that ONNX needs as numbers, such as a norm's epsilon."""

    @staticmethod
    def of(graph: Any, arguments: Sequence[Any]) -> _Symbols:
        nodes = graph.graph.find_nodes(op="placeholder")
        traced = [node.meta.get("example_value") for node in nodes]
        axes = {
            (i, axis): length.node.expr
            for i, argument in enumerate(arguments)
            if _is_data(argument)
            for axis, length in enumerate(getattr(traced[i], "shape", ()))
            if _is_symbolic(length)
        }
        places = {symbol: place for place, symbol in axes.items()}
        numbers = {i: x.node.expr for i, x in enumerate(traced) if _is_symbolic(x)}
        return _Symbols(
            frozenset(axes),
            {i: places[symbol] for i, symbol in numbers.items() if symbol in places},
            frozenset(i for i in numbers if not nodes[i].users),
            frozenset(i for i, node in enumerate(nodes) if _is_attribute(node)),
        )

    def closed(self) -> _Symbols:
        return replace(self, axes=frozenset(), lengths={})

    def as_passed(self, arguments: Sequence[Any]) -> list[Any]:
        """With a numpy scalar for each attribute, whose `item` is a plain float in an export."""
        return [
            np.float64(x.item()) if i in self.attributes else x for i, x in enumerate(arguments)
        ]

    def identity(self, position: int, argument: Any) -> Hashable:
        """What a compile takes for granted of an argument."""
        if position in self.attributes:
            return repr(argument.item())
        if not isinstance(argument, torch.Tensor):
            return None if position in self.lengths or position in self.unused else repr(argument)
        if _is_data(argument):
            lens = enumerate(argument.shape)
            return tuple(None if (position, axis) in self.axes else n for axis, n in lens)
        return argument.data_ptr(), None if argument.is_inference() else argument._version


def _is_symbolic(length: Any) -> bool:
    return isinstance(length, torch.SymInt) and bool(length.node.expr.free_symbols)


def _is_attribute(node: Any) -> bool:
    is_float = getattr(node.meta.get("example_value"), "dtype", None) is torch.float64
    is_number = is_float and all(user.target == "item" for user in node.users)
    return is_number and not all(map(_is_only_an_operand, node.users))


def _is_only_an_operand(number: Any) -> bool:
    return all(
        user.target in _ARITHMETIC
        and (isinstance(user.meta.get("example_value"), torch.Tensor) or _is_only_an_operand(user))
        for user in number.users
    )


def _is_data(argument: Any) -> bool:
    """Whether this is a tensor other than a parameter or a buffer of the model."""
    if not isinstance(argument, torch.Tensor) or isinstance(argument, torch.nn.Parameter):
        return False
    return not getattr(argument, "_dynamo_static_input_type", None)


class _Compiled:
    """A graph compiled for one set of weights, and for the shapes that its export holds at."""

    def __init__(
        self, graph: Any, symbols: _Symbols, arguments: Sequence[Any], options: Mapping[str, Any]
    ) -> None:
        self._symbols = symbols
        self.key, arguments = self._key_of(arguments), symbols.as_passed(arguments)
        self._positions = [i for i, argument in enumerate(arguments) if _is_data(argument)]
        tensors = {i: x.detach() for i, x in enumerate(arguments) if isinstance(x, torch.Tensor)}
        self._device = next((x.device for x in tensors.values()), "cpu")
        examples = tuple(
            tensors.pop(i).clone(memory_format=torch.contiguous_format) for i in self._positions
        )
        self._weights = tensors  # Held, so that no other weight comes to have their addresses.
        module = torch.nn.Module().eval()
        for i, weight in tensors.items():
            module.register_buffer(f"w{i}", weight)

        def forward(*data: Any) -> Any:
            given = dict(zip(self._positions, data, strict=True))
            given |= {i: given[j].shape[axis] for i, (j, axis) in symbols.lengths.items()}
            given |= {i: getattr(module, f"w{i}") for i in tensors}
            return graph(*(given.get(i, argument) for i, argument in enumerate(arguments)))

        module.forward = forward
        open_axes = tuple(
            {axis: torch.export.Dim.AUTO for j, axis in symbols.axes if j == i}
            for i in self._positions
        )
        program = _exported(module, examples, (open_axes,) if symbols.axes else None)
        model = torch.onnx.export(program, verbose=False).model_proto
        self._holds_at = _guard_of(program)
        self._is_tensor = [isinstance(x, torch.Tensor) for x in _traced_results(program)]
        typical = {
            dim: Dim(typical=length)
            for info, example in zip(model.graph.input, examples, strict=True)
            for dim, length in zip(declared_dims(info), example.shape, strict=True)
            if isinstance(dim, str)
        }
        self._session = InferenceSession(model, **{"dims": typical, **options})
        self._names = [described.name for described in self._session.get_inputs()]

    def fits(self, arguments: Sequence[Any]) -> bool:
        lens = [length for i in self._positions for length in arguments[i].shape]
        return self.key == self._key_of(arguments) and self._holds_at(lens)

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        arrays = (_to_numpy(arguments[i]) for i in self._positions)
        results = self._session.run(None, dict(zip(self._names, arrays, strict=True)))
        return [
            _to_torch(result).to(self._device) if is_tensor else result.item()
            for result, is_tensor in zip(results, self._is_tensor, strict=True)
        ]

    def _key_of(self, arguments: Sequence[Any]) -> Hashable:
        return tuple(starmap(self._symbols.identity, enumerate(arguments)))


def _exported(module: Any, examples: tuple[Any, ...], open_axes: Any) -> Any:
    with torch.no_grad():
        program = torch.export.export(module, examples, dynamic_shapes=open_axes)
        program = program.run_decompositions({})
    signature = program.graph_signature
    if signature.user_inputs_to_mutate or signature.buffers_to_mutate:
        raise UnsupportedError(
            "the model changes an input or a buffer in place; call model.eval(), or clone the input"
        )
    return program


def _traced_results(program: Any) -> list[Any]:
    """A graph that stops short of the model's end may hand on a length."""
    results = program.graph.output_node().args[0]
    return [x.meta["val"] if isinstance(x, torch.fx.Node) else x for x in results if x is not None]


def _guard_of(program: Any) -> Callable[[Sequence[int]], bool]:
    """Tests the lengths of the inputs for what the export assumed, which ONNX does not record."""
    nodes = program.graph.find_nodes(op="placeholder")
    inputs = (x.meta["val"] for x in nodes if x.name in program.graph_signature.user_inputs)
    lens = [length for traced in inputs for length in traced.shape]
    symbolic = [length for length in lens if isinstance(length, torch.SymInt)]
    if not symbolic:
        return lambda given: list(given) == lens
    shapes = symbolic[0].node.shape_env
    guards = shapes.get_pruned_guards(symbolic)
    text = shapes.produce_guards_expression(lens, guards=guards, ignore_static=False) or "True"
    code = compile(text, "<guards>", "eval")
    return lambda given: bool(shapes.evaluate_guards_expression(code, given))


def _to_numpy(tensor: Any) -> Array:
    """By way of bytes, since torch hands numpy no bf16 or fp8."""
    dtype = DType.of(str(tensor.dtype).removeprefix("torch."))
    flat: Array = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    return flat.view(dtype.numpy).reshape(tensor.shape)


def _to_torch(array: Array) -> Any:
    flat = torch.from_numpy(array.reshape(-1).view("uint8"))
    return flat.view(getattr(torch, array.dtype.name)).reshape(array.shape)
