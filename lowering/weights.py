"""Constants. A module names them as parameters, so that no weight is ever printed or parsed."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import util

from dotfuse.dialects.builtins import Literal
from dotfuse.dialects.dtypes import Array
from dotfuse.dialects.shape import Shape
from dotfuse.lowering.types import storage_dtype, tensor_type

SCOPE = "weights"


class Weights:
    """The constants of one module. Equal arrays share a global, across its functions too."""

    def __init__(self, module: ir.Module) -> None:
        self._module = module
        self._names: dict[Literal, str] = {}

    @property
    def literals(self) -> dict[str, Literal]:
        """By the name of the global."""
        return {name: literal for literal, name in self._names.items()}

    def load(self, array: Array) -> ir.Value:
        """The array as a tensor, at the insertion point."""
        literal = Literal(array)
        kind = tensor_type(literal.shape)
        if literal not in self._names:
            name = self._names[literal] = f"weight_{len(self._names)}"
            util.global_(
                name,
                kind,
                sym_visibility="private",
                initial_value=_parameter(name, kind),
                ip=ir.InsertionPoint.at_block_begin(self._module.body),
            )
        return util.global_load(kind, self._names[literal], is_immutable=True)


def embed(module: ir.Module, literals: Mapping[str, Literal]) -> None:
    """Gives the globals their values."""
    for op, literal in _globals(module, literals):
        op.attributes["initial_value"] = dense_attribute(
            literal.value.reshape(op.type_.value.shape)
        )


def externalize(module: ir.Module, literals: Mapping[str, Literal]) -> dict[str, Array]:
    """The parameters that the module now needs. Keys are digests, so no other archive fits it."""
    parameters = {}
    for op, literal in _globals(module, literals):
        key = literal.digest.hex()[:32]
        op.attributes["initial_value"] = _parameter(key, op.type_.value)
        parameters[key] = literal.value
    return parameters


def dense_attribute(array: Array) -> ir.Attribute:
    """A copy of the array. A resource attribute would share it, and mishandles some types."""
    shape = Shape.of(array)
    flat = np.ascontiguousarray(array).reshape(-1).view(storage_dtype(shape.dtype).numpy)
    return ir.DenseElementsAttr.get(flat, type=tensor_type(shape))


def _parameter(key: str, kind: ir.Type) -> ir.Attribute:
    return ir.Attribute.parse(f'#flow.parameter.named<"{SCOPE}"::"{key}"> : {kind}')


def _globals(
    module: ir.Module, literals: Mapping[str, Literal]
) -> Iterator[tuple[ir.OpView, Literal]]:
    """IREE renames and reshapes the globals as it goes, but keeps the keys of their parameters."""
    for op in module.body.operations:
        is_global = op.operation.name == "util.global"
        if is_global and (key := re.search(f'"{SCOPE}"::"(\\w+)"', str(op.initial_value))):
            yield op, literals[key[1]]
