"""Walks graphs, subgraphs and functions, converting each node or recording why it cannot be."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import onnx

from dotfuse.dialects.dims import NeedsNumberError
from dotfuse.dialects.dims.requirements import Recording
from dotfuse.dialects.errors import InputError, UnsupportedError
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.shape import MAX_RANK
from dotfuse.dialects.onnx import registry
from dotfuse.dialects.onnx.constants import Constants, NeedsDataError, is_small
from dotfuse.dialects.onnx.entries import Unknown
from dotfuse.dialects.onnx.functions import (
    FunctionKey,
    call_attributes,
    callee_key,
    local_functions,
    opsets_of,
    standard_body,
)
from dotfuse.dialects.onnx.limits import (
    LimitError,
    check_expanded_size,
    check_nesting,
    check_node_count,
)
from dotfuse.dialects.onnx.model import Model
from dotfuse.dialects.onnx.node import Node, Packed, Value, supported
from dotfuse.dialects.onnx.order import label_of, names_read, running_order, subgraphs
from dotfuse.dialects.onnx.sites import Site
from dotfuse.dialects.onnx.survey import Survey
from dotfuse.dialects.onnx.tensors import StorageError

# What converting a malformed node raises, such as one whose attribute has the wrong type or length.
_MALFORMED = (
    ValueError,
    TypeError,
    LookupError,
    ArithmeticError,
    AttributeError,
    MemoryError,
    RuntimeError,
)


class AlreadyRefusedError(Exception):
    """A value is missing because the node that makes it was refused."""


@dataclass(frozen=True)
class Refusal:
    node: str
    operator: str
    opset: int
    error: Exception


@dataclass
class Import:
    """What all the scopes of one import share."""

    model: Model
    constants: Constants = field(default_factory=Constants)
    refusals: dict[tuple[str, str], Refusal] = field(default_factory=dict)
    nodes_converted: int = 0
    checked_functions: set[FunctionKey] = field(default_factory=set)
    survey: Survey | None = None
    """Set if the model is already refused, and is imported again to find more causes."""

    def __post_init__(self) -> None:
        self.functions = local_functions(self.model.proto)
        check_expanded_size(self.model.proto.graph.node, self.functions)


@dataclass
class Scope:
    """The names of one graph or one call of a function.

    `caller` labels the call. `opaque` says that the body is ONNX's, so only the call is the user's.
    """

    shared: Import
    module: Module
    opsets: Mapping[str, int]
    outer: Scope | None = None
    attributes: Mapping[str, tuple[onnx.AttributeProto, Scope]] = field(default_factory=dict)
    caller: str = ""
    opaque: bool = False
    depth: int = 0
    site: Site = field(default_factory=Site)
    values: dict[str, Value] = field(default_factory=dict)
    weights: dict[str, onnx.TensorProto | onnx.SparseTensorProto] = field(default_factory=dict)
    refused: set[str] = field(default_factory=set)

    def run_graph(self, graph: onnx.GraphProto) -> list[Value]:
        self.weights |= {tensor.name: tensor for tensor in graph.initializer}
        self.weights |= {sparse.values.name: sparse for sparse in graph.sparse_initializer}
        return self._run(graph.node, [info.name for info in graph.output])

    def nested(self, **changes: Any) -> Scope:
        check_nesting(self.depth + 1)
        return replace(self, depth=self.depth + 1, weights={}, refused=set(), **changes)

    def _run(self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> list[Value]:
        self.shared.nodes_converted += max(len(nodes), 1)
        check_node_count(self.shared.nodes_converted)
        for proto in running_order(nodes, outputs):
            self._visit(proto, convert=True)
        return [self._lookup(name) for name in outputs]

    def _lookup(self, name: str) -> Value:
        if not name:
            return None
        if name in self.refused:
            raise AlreadyRefusedError
        if name not in self.values and name in self.weights:
            build = Node(self.module, self.shared.constants, [name])
            self.values[name] = build.literal(self.shared.model.tensors.array(self.weights[name]))
        if name in self.values:
            return self.values[name]
        if self.outer is None:
            raise InputError(f"nothing produces the value '{name}'")
        return self.outer._lookup(name)

    def _visit(self, proto: onnx.NodeProto, convert: bool) -> None:
        """Converts a node or, when its inputs cannot be had, checks what can be without them."""
        domain = "" if proto.domain == "ai.onnx" else proto.domain
        opset = self.opsets.get(domain, 1)
        label = (
            self.caller if self.opaque else "/".join(filter(None, [self.caller, label_of(proto)]))
        )
        try:
            method = self._method(proto, domain, opset)
            if convert:
                wanted = [bool(name) for name in proto.output]
                site = self.site.of(*proto.output)
                node = Node(self.module, self.shared.constants, [label], opset, wanted, site)
                with Recording(self.module.requirements, node.origin):
                    self._bind(proto.output, self._convert(proto, method, node))
                return
        except (LimitError, StorageError):
            raise
        except AlreadyRefusedError:
            pass
        except _MALFORMED as error:
            operator = f"{domain}.{proto.op_type}".lstrip(".")
            refusal = Refusal(label, operator, opset, self._reason(error))
            if self._is_cause(proto, error):
                self.shared.refusals.setdefault((label, operator), refusal)
        if self.shared.survey is None:
            self.refused.update(proto.output)
            self._check_inside(proto, label)
        else:
            self.values |= self.shared.survey.outputs_of(proto, domain, opset, self._found(proto))

    def _is_cause(self, proto: onnx.NodeProto, error: Exception) -> bool:
        """An If or a Loop that fails on a refused value goes on to ask for its condition."""
        if self.shared.survey is not None:
            return self.shared.survey.is_cause(error)
        asks = isinstance(error, NeedsNumberError | NeedsDataError)
        return not (asks and any(map(self._is_refused, names_read(proto))))

    def _is_refused(self, name: str) -> bool:
        return name in self.refused or (self.outer is not None and self.outer._is_refused(name))

    def _found(self, proto: onnx.NodeProto) -> dict[str, Value]:
        """Those of a node's inputs that can be had."""
        found = {}
        for name in proto.input:
            with suppress(InputError):
                found[name] = self._lookup(name)
        return found

    def _reason(self, error: Exception) -> Exception:
        """Pinning is no remedy where the number that a node needs is measured."""
        measured = {dim.name for dim in self.shared.constants.measures.dims}
        if isinstance(error, NeedsNumberError) and not measured.isdisjoint(error.dims):
            return UnsupportedError("it needs to know beforehand a length that depends on data")
        return error

    def _check_inside(self, proto: onnx.NodeProto, label: str) -> None:
        """Looks for more to refuse in the subgraphs, or the function, of a node that failed."""
        for graph in subgraphs(proto):
            for inner in graph.node:
                self.nested(values={})._visit(inner, convert=False)
        key = callee_key(proto)
        if key in self.shared.functions and key not in self.shared.checked_functions:
            self.shared.checked_functions.add(key)
            body = self._body(proto, self.shared.functions[key], self.shared.functions[key], label)
            for inner in self.shared.functions[key].node:
                body._visit(inner, convert=False)

    def _method(
        self, proto: onnx.NodeProto, domain: str, opset: int
    ) -> registry.Converter | onnx.FunctionProto | onnx.defs.OpSchema:
        if local := self.shared.functions.get(callee_key(proto)):
            return local
        if not domain:
            newest = registry.NEWEST_OPSET
            supported(opset <= newest, f"the newest opset that is supported is {newest}")
        if found := registry.find_converter(domain, proto.op_type, opset):
            found.check([bool(name) for name in proto.input], list(self._attributes(proto)))
            return found
        schema = registry.find_schema(domain, proto.op_type, opset)
        if schema is None or not registry.has_body(schema):
            raise UnsupportedError("the operator is not supported")
        return schema

    def _attributes(self, proto: onnx.NodeProto) -> dict[str, tuple[onnx.AttributeProto, Scope]]:
        """Each attribute, with the scope that it was written in."""
        return {
            a.name: self.attributes[a.ref_attr_name] if a.ref_attr_name else (a, self)
            for a in proto.attribute
            if not a.ref_attr_name or a.ref_attr_name in self.attributes
        }

    def _convert(
        self,
        proto: onnx.NodeProto,
        method: registry.Converter | onnx.FunctionProto | onnx.defs.OpSchema,
        node: Node,
    ) -> list[Value]:
        names = list(proto.input)
        while names and not names[-1]:
            names.pop()
        inputs, given = [self._lookup(name) for name in names], self._attributes(proto)
        if not isinstance(method, registry.Converter):
            return self._call(proto, method, node, inputs)
        attributes = {name: scope._decode(a) for name, (a, scope) in given.items()}
        if not method.sequences:
            supported(not any(isinstance(x, list | Packed) for x in inputs), "it takes no sequence")
        results = method.apply(node, inputs, attributes)
        if proto.op_type == "DequantizeLinear":  # Quantized weights stay as they are stored.
            return results
        foldable = all(_is_folded(node, x) for x in inputs if x)
        return [_folded(node, x) for x in results] if foldable else results

    def _call(
        self,
        proto: onnx.NodeProto,
        method: onnx.FunctionProto | onnx.defs.OpSchema,
        node: Node,
        inputs: Sequence[Value],
    ) -> list[Value]:
        if isinstance(method, onnx.FunctionProto):
            function = method
        else:
            given = {name: attribute for name, (attribute, _) in self._attributes(proto).items()}
            function = standard_body(method, proto, given, inputs, node.opset)
        body = self._body(proto, method, function, node.origin[0])
        body.site = node.site
        body.values = dict.fromkeys(function.input) | dict(
            zip(function.input, inputs, strict=False)
        )
        outputs = zip(function.output, node.wanted, strict=False)
        return body._run(function.node, [name if wanted else "" for name, wanted in outputs])

    def _body(
        self,
        call: onnx.NodeProto,
        callee: onnx.FunctionProto | onnx.defs.OpSchema,
        function: onnx.FunctionProto,
        label: str,
    ) -> Scope:
        defaults = {a.name: (a, self) for a in call_attributes(callee)}
        return self.nested(
            opsets={**self.opsets, **opsets_of(function.opset_import)},
            outer=None,
            attributes=defaults | self._attributes(call),
            caller=label,
            opaque=self.opaque or function is not callee,
            values={},
        )

    def _bind(self, names: Sequence[str], results: Sequence[Value]) -> None:
        supported(not any(names[len(results) :]), f"only {len(results)} output(s) are supported")
        self.values.update(zip(names, results, strict=False))

    def _decode(self, attribute: onnx.AttributeProto) -> Any:
        match value := onnx.helper.get_attribute_value(attribute):
            case bytes():
                return value.decode(errors="replace")
            case [bytes(), *_]:
                return [text.decode(errors="replace") for text in value]
            case onnx.TensorProto() | onnx.SparseTensorProto():
                return self.shared.model.tensors.array(value)
            case onnx.GraphProto():
                return Subgraph(value, self)
        return value


@dataclass(frozen=True)
class Subgraph:
    """A graph attribute, with the scope whose names it may use."""

    graph: onnx.GraphProto
    scope: Scope

    def __call__(
        self, node: Node, inputs: Iterable[Value] = (), trip: Instruction | int | None = None
    ) -> list[Any]:
        """Adds the graph's nodes to the builder's module. A loop gives the index of its `trip`."""
        names, inputs = [info.name for info in self.graph.input], list(inputs)
        if len(inputs) > len(names):
            raise InputError(f"its subgraph takes {len(names)} input(s), not {len(inputs)}")
        values = dict(zip(names, inputs, strict=False))
        inner = self.scope.nested(module=node.module, outer=self.scope, values=values)
        inner.site = node.site.in_trip(trip)
        return inner.run_graph(self.graph)

    def attempt(self, convert: Callable[[], list[Value]]) -> list[Value] | None:
        """The results of a conversion that uses this graph or, forgetting its refusals, None."""
        shared = self.scope.shared
        earlier, required = dict(shared.refusals), self.scope.module.requirements
        count = len(required)
        try:
            return convert()
        except (UnsupportedError, AlreadyRefusedError):
            shared.refusals = earlier
            while len(required) > count:
                required.popitem()
            return None


def _is_folded(node: Node, x: Value) -> bool:
    """Whether it is a literal, or depends on nothing but open dimensions."""
    if not isinstance(x, Instruction):
        return False
    return x.literal is not None or (x not in node.constants and node.constants.is_free_of_data(x))


def _folded(node: Node, x: Value) -> Value:
    """Shape arithmetic becomes its result at once. Larger constants are left to the passes."""
    if not isinstance(x, Instruction) or x.literal is not None or not is_small(x):
        return x
    if x in node.constants:
        return node.folded(x)
    if not (node.constants.is_free_of_data(x) and x.shape.dtype.is_integer):
        return x
    entries = list(node.constants.entries(x, "value").flat)
    if len(entries) > MAX_RANK or any(isinstance(entry, Unknown) for entry in entries):
        return x
    return node.reshape(node.constant(entries, x.shape.dtype), x.shape.lens)
