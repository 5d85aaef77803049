"""What a compile makes of each argument of a graph. Arguments go by their positions."""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from dotfuse.dialects.dims import MAX_LENGTH

_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv)


@dataclass(frozen=True)
class Roles:
    """An integer that has none of these roles is one that the graph does not use."""

    names: Sequence[str]
    data: tuple[int, ...]
    """Tensors that are passed to each call."""
    weights: tuple[int, ...]
    """Tensors that are compiled in."""
    axes: frozenset[tuple[int, int]]
    """The open axes, each as the position of a tensor of data and the number of its axis."""
    lengths: Mapping[int, tuple[int, int]]
    """Integers that are the length of such an axis."""
    counts: tuple[int, ...]
    """Other integers that vary. Each is passed as the open length of an empty tensor."""
    numbers: tuple[int, ...]
    """Numbers that are compiled in, such as a float that ONNX needs as an attribute."""

    @staticmethod
    def of(graph: Any, arguments: Sequence[Any]) -> Roles:
        nodes = graph.graph.find_nodes(op="placeholder")
        traced = [node.meta.get("example_value") for node in nodes]
        attributes = [i for i, node in enumerate(nodes) if _is_attribute(node)]
        is_tensor = [isinstance(argument, torch.Tensor) for argument in arguments]
        tensors = [i for i in range(len(nodes)) if is_tensor[i] and i not in attributes]
        axes = {
            (i, axis): length.node.expr
            for i in tensors
            for axis, length in enumerate(getattr(traced[i], "shape", ()))
            if is_symbolic(length)
        }
        varying = {i for i, _ in axes}
        weights = [i for i in tensors if i not in varying and _is_weight(arguments[i])]
        places = {symbol: place for place, symbol in axes.items()}
        scalars = [i for i, node in enumerate(nodes) if node.users and not is_tensor[i]]
        symbols = {i: traced[i].node.expr for i in scalars if is_symbolic(traced[i])}
        return Roles(
            names=[_name_of(node) for node in nodes],
            data=tuple(sorted({*tensors} - {*weights})),
            weights=tuple(weights),
            axes=frozenset(axes),
            lengths={i: places[symbol] for i, symbol in symbols.items() if symbol in places},
            counts=tuple(i for i, symbol in symbols.items() if symbol not in places),
            numbers=(*attributes, *(i for i in scalars if i not in symbols)),
        )

    @property
    def is_open(self) -> bool:
        return bool(self.axes or self.counts)

    def closed(self) -> Roles:
        numbers = (*self.numbers, *self.counts, *self.lengths)
        return replace(self, axes=frozenset(), lengths={}, counts=(), numbers=numbers)

    def at(self, arguments: Sequence[Any]) -> Roles:
        """These roles, but a count is compiled in if its value is one that no length can have."""
        wide = [i for i in self.counts if not 0 <= arguments[i] <= MAX_LENGTH]
        counts = tuple(i for i in self.counts if i not in wide)
        return replace(self, counts=counts, numbers=(*self.numbers, *wide))

    def passing(self, tensors: Collection[int]) -> Roles:
        """These roles, with the given tensors passed to each call and no longer compiled in."""
        weights = tuple(i for i in self.weights if i not in tensors)
        return replace(self, data=tuple(sorted({*self.data, *tensors})), weights=weights)

    def describe(self, positions: Sequence[int]) -> str:
        more = f", with {len(positions) - 1} more," if positions[1:] else ""
        return self.names[positions[0]] + more


def is_symbolic(length: Any) -> bool:
    return isinstance(length, torch.SymInt) and bool(length.node.expr.free_symbols)


def _name_of(node: Any) -> str:
    """`self.head.weight` for torch's `L_self_modules_head_parameters_weight_`."""
    name = str(node.target).removeprefix("L_").strip("_")
    for container in ("_modules_", "_parameters_", "_buffers_"):
        name = name.replace(container, ".")
    return name


def _is_weight(tensor: Any) -> bool:
    """A parameter, or a buffer whose changes torch counts."""
    if isinstance(tensor, torch.nn.Parameter):
        return True
    return bool(getattr(tensor, "_dynamo_static_input_type", None)) and not tensor.is_inference()


def _is_attribute(node: Any) -> bool:
    """torch passes a float as a tensor, which will not do for a norm's epsilon, for example."""
    is_float = getattr(node.meta.get("example_value"), "dtype", None) is torch.float64
    is_number = is_float and all(user.target == "item" for user in node.users)
    return is_number and not all(map(_is_only_an_operand, node.users))


def _is_only_an_operand(number: Any) -> bool:
    return all(
        user.target in _ARITHMETIC
        and (isinstance(user.meta.get("example_value"), torch.Tensor) or _is_only_an_operand(user))
        for user in number.users
    )
