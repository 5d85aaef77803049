"""From a model to a program."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dotfuse.dialects.errors import InputError, UnsupportedError
from dotfuse.dialects.ir.arguments import as_argument
from dotfuse.dialects.ir.builtins import Parameter
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.lengths import length_name
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.onnx.constants import NeedsValuesError
from dotfuse.dialects.onnx.functions import opsets_of
from dotfuse.dialects.onnx.graph import AlreadyRefusedError, Import, Refusal, Scope
from dotfuse.dialects.onnx.interface import pin_inputs
from dotfuse.dialects.onnx.model import Model, ModelSource
from dotfuse.dialects.onnx.node import Bounded, Node, Value
from dotfuse.dialects.onnx.submodules import remove_unused
from dotfuse.dialects.program import Program, Source


def parse_onnx(
    model: ModelSource,
    dims: Mapping[str, int] | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    *,
    input_values: Mapping[str, Any] | None = None,
    data_folder: str | os.PathLike[str] | None = None,
) -> Program:
    """Imports a model from a path, its bytes or a ModelProto, for one size of each input.

    `dims` pins symbolic dimensions by name, and `input_shapes` gives whole shapes by input.
    `input_values` turns inputs into constants, as those that decide a shape or an axis must be.
    `data_folder` holds the external data, if that is not beside the model's file.
    """
    opened = Model.open(model, data_folder)
    try:
        return _translate(opened, dims or {}, input_shapes or {}, input_values or {})
    except InputError as error:
        error.args = (f"{opened.label}: {error}",)
        raise


def parse_for_inputs(model: Model, inputs: Mapping[str, Array]) -> Program:
    """Imports a model for these inputs' shapes, and for the values of those that decide a shape.

    An input whose value was needed is not a parameter of the program.
    """
    shapes, values = {name: x.shape for name, x in inputs.items()}, dict[str, Array]()
    while True:
        try:
            return parse_onnx(model, input_shapes=shapes, input_values=values)
        except NeedsValuesError as error:
            if not inputs.keys() >= set(error.inputs):
                raise
            values |= {name: inputs[name] for name in error.inputs}


def _translate(
    model: Model,
    dims: Mapping[str, int],
    input_shapes: Mapping[str, Sequence[int]],
    input_values: Mapping[str, Any],
) -> Program:
    graph, main, shared = model.proto.graph, Module("main"), Import(model)
    scope = Scope(shared, main, opsets_of(model.proto.opset_import))
    constants = {}
    fixed = {name: np.shape(value) for name, value in input_values.items()}
    for name, shape in pin_inputs(graph, dims, {**input_shapes, **fixed}).items():
        build = Node(main, shared.constants, [name])
        if name in input_values:
            constants[name] = as_argument(name, shape, input_values[name]).copy()
            scope.values[name] = build.literal(constants[name])
        else:
            scope.values[name] = parameter = build(Parameter(name, shape))
            shared.constants.graph_inputs[parameter] = name
    try:
        results = scope.run_graph(graph)
    except AlreadyRefusedError:
        refusals = list(shared.refusals.values())
        raise _summary(refusals) from refusals[0].error
    _add_return(main, [info.name for info in graph.output], results)
    remove_unused(main)
    program, folder = Program(main), model.tensors.folder
    is_beside = model.file is not None and folder == model.file.parent
    program.source = Source(model.file or model.proto, None if is_beside else folder, constants)
    return program


def _add_return(main: Module, names: Sequence[str], results: Sequence[Value]) -> None:
    tensors, lengths = [], {}
    for name, result in zip(names, results, strict=True):
        if isinstance(result, Bounded):
            lengths[length_name(name, result.axis)] = result.length
            result = result.padded
        if not isinstance(result, Instruction):
            raise UnsupportedError(
                f"output '{name}' is a sequence or is absent; only tensors can be"
            )
        tensors.append(result)
    main.add_return([*tensors, *lengths.values()], [*names, *lengths])


def _summary(refusals: Sequence[Refusal]) -> InputError:
    """One error for all the refused nodes, with a line for each operator and reason."""
    groups: dict[tuple[str, int, str], list[str]] = {}
    for refusal in refusals:
        reason = str(refusal.error)
        if not isinstance(refusal.error, InputError):
            reason = f"its inputs or attributes are not valid ({reason or 'out of memory'})"
        groups.setdefault((refusal.operator, refusal.opset, reason), []).append(refusal.node)
    lines = [f"{len(refusals)} node(s) cannot be imported; `dotfuse ops` lists what can"]
    for (operator, opset, reason), nodes in groups.items():
        named = ", ".join(f"'{node}'" for node in nodes)
        lines.append(f"  {operator} (opset {opset}): {reason}. At {named}")
    message, errors = "\n".join(lines), [refusal.error for refusal in refusals]
    needed = [error.inputs for error in errors if isinstance(error, NeedsValuesError)]
    if len(needed) == len(errors):
        return NeedsValuesError(message, {name: None for names in needed for name in names})
    valid = any(isinstance(error, UnsupportedError) for error in errors)
    return UnsupportedError(message) if valid else InputError(message)
