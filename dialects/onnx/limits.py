"""Limits on a model's size, which stop the import before it takes long."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import onnx

from dotfuse.dialects.errors import InputError
from dotfuse.dialects.onnx.functions import FunctionKey, callee_key
from dotfuse.dialects.onnx.order import subgraphs

MAX_NODES = 250_000
MAX_NESTING = 24


class LimitError(InputError):
    """The model is past a limit, so the import stops at once."""


def check_node_count(count: int) -> None:
    if count > MAX_NODES:
        raise LimitError(
            f"it has more than {MAX_NODES:,} nodes once its functions and loops are expanded; "
            "split the model"
        )


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise LimitError(
            f"its functions and subgraphs nest more than {MAX_NESTING} deep, "
            "or a function calls itself"
        )


def check_expanded_size(
    nodes: Iterable[onnx.NodeProto], functions: Mapping[FunctionKey, onnx.FunctionProto]
) -> None:
    """Counts each function once, since a few of them can expand to billions of nodes."""
    sizes: dict[FunctionKey, int] = {}

    def size(body: Iterable[onnx.NodeProto], depth: int) -> int:
        check_nesting(depth)
        total = 0
        for node in body:
            if (key := callee_key(node)) in functions and key not in sizes:
                sizes[key] = size(functions[key].node, depth + 1)
            total += 1 + sizes.get(key, 0) + sum(size(g.node, depth + 1) for g in subgraphs(node))
            check_node_count(total)
        return total

    size(nodes, 0)
