"""The order in which a graph's nodes can run."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence

import onnx

from dotfuse.dialects.errors import InputError


def label_of(node: onnx.NodeProto) -> str:
    """The node's name, or for want of one its operator and first output."""
    return str(node.name or f"{node.op_type}:{next(filter(None, node.output), '')}")


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (a.g for a in node.attribute if a.HasField("g"))


def names_read(node: onnx.NodeProto) -> set[str]:
    """A node's inputs, and the outer values that its subgraphs use."""
    names = set(node.input)
    for graph in subgraphs(node):
        used = {info.name for info in graph.output}.union(*map(names_read, graph.node))
        own = {value.name for value in (*graph.input, *graph.initializer)}
        names |= used - own.union(*(inner.output for inner in graph.node))
    return names - {""}


def running_order(nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> list[onnx.NodeProto]:
    """The nodes that the outputs need, producers first, and otherwise as the file lists them."""
    nodes = list(nodes)
    producer: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if producer.setdefault(name, position) != position:
                raise InputError(f"two nodes produce '{name}'; give each value its own name")
    needs: dict[int, set[int]] = {}
    users: dict[int, list[int]] = {}
    pending = [producer[name] for name in outputs if name in producer]
    while pending:
        if (position := pending.pop()) not in needs:
            needs[position] = {producer[n] for n in names_read(nodes[position]) if n in producer}
            for earlier in needs[position]:
                users.setdefault(earlier, []).append(position)
            pending += needs[position]
    ready = sorted(position for position, earlier in needs.items() if not earlier)
    ordered = []
    while ready:
        position = heapq.heappop(ready)
        ordered.append(nodes[position])
        for user in users.get(position, ()):
            needs[user].remove(position)
            if not needs[user]:
                heapq.heappush(ready, user)
    if len(ordered) < len(needs):
        position, seen = next(p for p, earlier in needs.items() if earlier), set()
        while position not in seen:
            seen.add(position)
            position = min(needs[position])
        raise InputError(
            f"the graph has a cycle through node '{label_of(nodes[position])}'; export it again"
        )
    return ordered
