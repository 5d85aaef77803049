"""Functions: a model's own, and the bodies that ONNX gives for some of its operators."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import onnx

from dotfuse.dialects.dims import NeedsNumberError, dims_in, is_open
from dotfuse.dialects.errors import InputError, UnsupportedError
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.onnx.node import Packed, Value
from dotfuse.dialects.onnx.tensors import type_code

FunctionKey: TypeAlias = tuple[str, str, str]


def local_functions(model: onnx.ModelProto) -> dict[FunctionKey, onnx.FunctionProto]:
    return {(f.domain, f.name, f.overload): f for f in model.functions}


def callee_key(call: onnx.NodeProto) -> FunctionKey:
    return call.domain, call.op_type, call.overload


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in imports}


def call_attributes(callee: onnx.FunctionProto | onnx.defs.OpSchema) -> list[onnx.AttributeProto]:
    """The attributes that a call has unless it gives its own."""
    if isinstance(callee, onnx.FunctionProto):
        return list(callee.attribute_proto)
    return [a.default_value for a in callee.attributes.values() if a.default_value.type]


def check_attributes(given: Iterable[str], known: Container[str]) -> None:
    match [f"'{name}'" for name in given if name not in known]:
        case [name]:
            raise UnsupportedError(f"the attribute {name} is not supported")
        case [_, *_] as names:
            raise UnsupportedError(f"the attributes {', '.join(names)} are not supported")


def standard_body(
    schema: Any,
    call: onnx.NodeProto,
    attributes: Mapping[str, onnx.AttributeProto],
    inputs: Sequence[Value],
    opset: int,
) -> onnx.FunctionProto:
    """The function that defines an operator, for these attributes and types."""
    check_attributes(attributes, schema.attributes)
    if schema.has_function:
        version = _nearest(schema.function_opset_versions, opset)
        return _parsed(schema.get_function_with_opset_version(version))
    # Inside a function, an input may have a name and yet be absent.
    names = [name if x is not None else "" for name, x in zip(call.input, inputs, strict=False)]
    resolved = onnx.NodeProto(op_type=call.op_type, input=names, output=call.output)
    for name, attribute in attributes.items():
        resolved.attribute.append(attribute)
        resolved.attribute[-1].name = name
    version = _nearest(schema.context_dependent_function_opset_versions, opset)

    def body_at(sizes: Mapping[str, int]) -> Any:
        types = [type_of(x, sizes).SerializeToString() for x in inputs]
        build = schema.get_context_dependent_function_with_opset_version
        return build(version, resolved.SerializeToString(), types)

    if body := body_at({}):
        return _parsed(body)
    dims = dims_in(n for x in inputs if isinstance(x, Instruction) for n in x.shape.lens)
    usual = {dim.name: dim.typical for dim in dims}
    if not body_at(usual):
        raise InputError("ONNX does not define it for these attributes and types")
    needed = [dim.name for dim in dims if not body_at(usual | {dim.name: dim})]
    raise NeedsNumberError(needed or usual)


def _parsed(body: bytes) -> onnx.FunctionProto:
    function = onnx.FunctionProto()
    function.ParseFromString(body)
    return function


def _nearest(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def type_of(x: Value, sizes: Mapping[str, int]) -> onnx.TypeProto:
    match x:
        case Instruction():
            lens = [str(n) if is_open(n) else n for n in x.shape.with_dims(sizes).lens]
            return onnx.helper.make_tensor_type_proto(type_code(x.shape.dtype), lens)
        case Packed(element=element):
            kind = onnx.helper.make_tensor_type_proto(type_code(element.dtype), None)
            return onnx.helper.make_sequence_type_proto(kind)
        case [first, *_]:
            return onnx.helper.make_sequence_type_proto(type_of(first, sizes))
    return onnx.TypeProto()
