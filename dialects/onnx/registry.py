"""The converters, by operator and opset.

A converter is a function of a `Node`, then the node's inputs by position, then its attributes by
keyword. An input or attribute that its signature lacks is refused, so none is silently ignored.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import onnx

from dotfuse.dialects.errors import InputError, UnsupportedError
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.onnx.functions import check_attributes
from dotfuse.dialects.onnx.node import Node, Value

NEWEST_OPSET = 29
MICROSOFT = "com.microsoft"

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Converter:
    function: Callable[..., Any]
    since: int
    widen: bool
    sequences: bool
    note: str

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function).parameters.values())[1:]

    def check(self, given: Sequence[bool], attributes: Sequence[str]) -> None:
        """Raises unless a node with inputs at these places, and these attributes, fits."""
        keywords = {p.name: p for p in self._parameters if p.kind is p.KEYWORD_ONLY}
        kinds = {p.kind for p in self._parameters}
        if inspect.Parameter.VAR_KEYWORD not in kinds:
            check_attributes(attributes, keywords)
        for name, keyword in keywords.items():
            if keyword.default is keyword.empty and name not in attributes:
                raise InputError(f"the attribute '{name}' is missing")
        inputs = [p for p in self._parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        for position, expected in enumerate(inputs):
            if expected.default is expected.empty and not any(given[position : position + 1]):
                raise InputError(f"input {position} ({expected.name}) is missing")
        if inspect.Parameter.VAR_POSITIONAL not in kinds and any(given[len(inputs) :]):
            raise UnsupportedError(f"only its first {len(inputs)} input(s) are supported")

    def apply(
        self, node: Node, inputs: Sequence[Any], attributes: Mapping[str, Any]
    ) -> list[Value]:
        first = inputs[0] if inputs else None
        narrow = self.widen and first is not None and first.shape.dtype.is_narrow_float
        if self.widen:
            inputs = [x and node.widen(x) for x in inputs]
        returned = self.function(node, *inputs, **attributes)
        results = list(returned) if isinstance(returned, tuple) else [returned]
        if first is None or not narrow:
            return results
        return [
            node.convert(x, first.shape.dtype)
            if isinstance(x, Instruction) and x.shape.dtype.is_float
            else x
            for x in results
        ]


_CONVERTERS: dict[tuple[str, str], list[Converter]] = {}


def converter(
    *names: str,
    domain: str = "",
    since: int = 1,
    widen: bool = False,
    sequences: bool = False,
    note: str = "",
) -> Callable[[_Function], _Function]:
    """Registers a converter for opset `since` onward. It returns one value, or a tuple of them.

    With `widen`, it sees narrow floats as f32 and its results are rounded once. With `sequences`,
    its inputs may be sequences. The `note` goes into the table of operators.
    """

    def register(function: _Function) -> _Function:
        for name in names:
            versions = _CONVERTERS.setdefault((domain, name), [])
            versions.append(Converter(function, since, widen, sequences, note))
            versions.sort(key=lambda version: -version.since)
        return function

    return register


def find_converter(domain: str, name: str, opset: int) -> Converter | None:
    return next((c for c in _CONVERTERS.get((domain, name), ()) if c.since <= opset), None)


def find_schema(domain: str, name: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(name, opset, domain)
    except onnx.defs.SchemaError:
        return None


def has_body(schema: onnx.defs.OpSchema) -> bool:
    """Whether ONNX defines the operator by other operators."""
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


@dataclass(frozen=True)
class OperatorSupport:
    """One row of the table of operators."""

    domain: str
    name: str
    since: int
    supported: bool
    note: str


def supported_operators() -> list[OperatorSupport]:
    """Every operator that has a converter, and every standard one whether supported or not."""
    first: dict[tuple[str, str], int] = {}
    for old in onnx.defs.get_all_schemas_with_history():
        key = (old.domain, old.name)
        first[key] = min(old.since_version, first.get(key, old.since_version))
    rows = []
    standard = (key for key in first if key[0] in ("", "ai.onnx.preview"))
    for domain, name in sorted({*_CONVERTERS, *standard}):
        since, schema = first.get((domain, name), 1), find_schema(domain, name, NEWEST_OPSET)
        if versions := _CONVERTERS.get((domain, name)):
            usable, note, since = True, versions[0].note, max(since, versions[-1].since)
        else:
            usable = schema is not None and has_body(schema)
            note = "by its ONNX function body" if usable else ""
        if since <= NEWEST_OPSET:
            rows.append(OperatorSupport(domain or "ai.onnx", name, since, usable, note))
    return rows
