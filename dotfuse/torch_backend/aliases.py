"""Results that share memory with an argument or with another result, as they do in eager mode.

Code after the graph may write through one and read the other, so they are made as views.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any

import torch
from torch.utils import _pytree as pytree

from dotfuse.torch_backend.roles import is_symbolic

_KEPT_SHAPES = 256


class Aliases:
    """`computed` are the positions of the results that are no views."""

    def __init__(self, graph: Any) -> None:
        inputs = graph.graph.find_nodes(op="placeholder")
        results = graph.graph.output_node().args[0]
        self._symbols = dict(_symbols_of(inputs))
        self._views: dict[int, tuple[int, Callable[..., list[int]]]] = {}
        """By position: that of the base among the arguments and results, and the view's layout."""
        bases = {id(_value(node)): i for i, node in enumerate(inputs)}
        for position, node in enumerate(results, len(inputs)):
            value = _value(node)
            if _is_tensor(node) and _value(_owner(node)) is value and value.is_contiguous():
                bases.setdefault(id(value), position)
        for position, node in enumerate(results):
            base = _value(_owner(node)) if _is_tensor(node) else None
            found = bases.get(id(base)) if isinstance(base, torch.Tensor) else None
            if found not in (None, len(inputs) + position):
                self._add_view(position, _value(node), base, found)
        self.computed = [i for i in range(len(results)) if i not in self._views]

    def complete(self, computed: list[Any], arguments: Sequence[Any]) -> list[Any]:
        """All the results, given the computed ones."""
        if not self._views:
            return computed
        results: list[Any] = [None] * (len(computed) + len(self._views))
        for position, result in zip(self.computed, computed, strict=True):
            results[position] = result
        bases, sizes = [*arguments, *results], [read(arguments) for read in self._symbols.values()]
        for position, (base, layout) in self._views.items():
            results[position] = _view(bases[base], *layout(*sizes))
        return results

    def _add_view(self, position: int, view: Any, base: Any, base_position: Any) -> None:
        numbers = [view.storage_offset() - base.storage_offset(), *view.shape, *view.stride()]
        terms = [x.node.expr if is_symbolic(x) else int(x) for x in numbers]
        needed = {symbol for term in terms for symbol in getattr(term, "free_symbols", ())}
        if view.dtype != base.dtype or not needed <= self._symbols.keys():
            return

        @lru_cache(_KEPT_SHAPES)
        def layout(*sizes: int) -> list[int]:
            given = dict(zip(self._symbols, sizes, strict=True))
            return [term if isinstance(term, int) else int(term.subs(given)) for term in terms]

        self._views[position] = base_position, layout


def _view(base: Any, offset: int, *axes: int) -> Any:
    lens, strides = axes[: len(axes) // 2], axes[len(axes) // 2 :]
    if (offset, lens, strides) == (0, base.shape, base.stride()):
        return base
    return base.as_strided(lens, strides, base.storage_offset() + offset)


def _symbols_of(inputs: Sequence[Any]) -> Iterator[tuple[Any, Callable[[Sequence[Any]], int]]]:
    """torch passes each symbol of a graph as an integer. Gives how to read each from arguments."""
    for position, node in enumerate(inputs):
        if is_symbolic(value := _value(node)) and value.node.expr.is_Symbol:
            yield value.node.expr, itemgetter(position)


def _owner(node: Any) -> Any:
    """The first node on the way to this one that has its memory."""
    memory = _storages(node)
    while source := next((x for x in node.all_input_nodes if memory & _storages(x)), None):
        node = source
    return node


def _storages(node: Any) -> set[int]:
    tensors = (x for x in pytree.tree_leaves(_value(node)) if isinstance(x, torch.Tensor))
    return {tensor.untyped_storage()._cdata for tensor in tensors}


def _is_tensor(node: Any) -> bool:
    return isinstance(_value(node), torch.Tensor)


def _value(node: Any) -> Any:
    return getattr(node, "meta", {}).get("example_value")
