"""Changes that a graph makes to its arguments, as the smallest stores that carry them out.

In an exported graph such an argument has a final value, often made by scattering a few rows into
the first. Only those rows are then computed and stored.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from dotfuse.dialects.errors import UnsupportedError
from dotfuse.torch_backend.roles import Roles

aten = torch.ops.aten
_STORES = {
    aten.index_copy.default: aten.index_copy_.default,
    aten.index_put.default: aten.index_put_.default,
    aten.scatter.src: aten.scatter_.src,
}
_VIEWS = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
}


@dataclass(frozen=True)
class Write:
    """Operators, each with its further operands: views that narrow a tensor, and then a store."""

    operators: tuple[Any, ...]
    operands: tuple[Sequence[Any], ...]

    def apply(self, tensor: Any, values: Mapping[Any, Any]) -> None:
        """`values` are those of the nodes among the operands."""
        for operator, operands in zip(self.operators, self.operands, strict=True):
            tensor = operator(tensor, *torch.fx.map_arg(operands, values.__getitem__))

    def within(self, view: Any, where: Sequence[Any]) -> Write:
        return replace(self, operators=(view, *self.operators), operands=(where, *self.operands))


def writes_of(final: Any, first: Any) -> list[Write]:
    """What turns a tensor that holds the node `first` into one that holds `final`."""
    return _writes(final, lambda node: node is first)


def _writes(final: Any, is_first: Callable[[Any], bool]) -> list[Write]:
    writes: list[Write] = []
    node = final
    while not is_first(node):
        if node.target in _VIEWS and not node.kwargs:
            writes[:0] = _writes_to_view(_VIEWS[node.target], *node.args)
        elif node.target in _STORES and not node.kwargs and _only_moves(node):
            writes.insert(0, Write((_STORES[node.target],), (node.args[1:],)))
        elif node.target is not aten.alias.default:
            return [Write((aten.copy_.default,), ((final,),))]
        node = node.args[0]
    return writes


def _writes_to_view(view: Any, whole: Any, part: Any, *where: Any) -> list[Write]:
    writes = _writes(part, lambda node: node.target is view and node.args == (whole, *where))
    return [write.within(view, where) for write in writes]


def _only_moves(store: Any) -> bool:
    """A store that accumulates does arithmetic, which is the compiled code's to do."""
    return store.target is not aten.index_put.default or not any(store.args[3:])


class Overlaps:
    """Refuses a call in which a tensor that is written overlaps another.

    Compiled code reads its inputs as they were, and would miss a write through another view.
    """

    def __init__(self, roles: Roles, written: Collection[int], arguments: Sequence[Any]) -> None:
        self._roles, self._written = roles, written
        self._of_weights = {_storage(arguments[i]) for i in roles.weights}

    def check(self, arguments: Sequence[Any]) -> None:
        roles = self._roles
        storages = {_storage(arguments[i]) for i in roles.data}
        if len(storages) == len(roles.data) and storages.isdisjoint(self._of_weights):
            return
        spans = sorted((*_span(arguments[i]), i) for i in (*roles.data, *roles.weights))
        reaching: list[tuple[int, int]] = []
        for start, end, position in (span for span in spans if span[0] < span[1]):
            reaching = [(reach, other) for reach, other in reaching if reach > start]
            for _, other in reaching:
                if position in self._written or other in self._written:
                    raise UnsupportedError(
                        f"{roles.names[other]} and {roles.names[position]} share memory, and the "
                        "model changes one of them in place; pass a clone, or take the view "
                        "inside the compiled function"
                    )
            reaching.append((end, position))


def _storage(tensor: Any) -> int:
    return int(tensor.untyped_storage().data_ptr())


def _span(tensor: Any) -> tuple[int, int]:
    """The addresses of its first byte, and past its last."""
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    size = (last + 1) * tensor.element_size() if tensor.numel() else 0
    return tensor.data_ptr(), tensor.data_ptr() + size
