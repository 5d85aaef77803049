"""From a model to a program."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from dotfuse.dialects.dims import Dim, NeedsNumberError
from dotfuse.dialects.dims.requirements import Requirements, limits_of_replaced, substituted
from dotfuse.dialects.errors import InputError, ShapeError, UnsupportedError
from dotfuse.dialects.ir.arguments import as_argument
from dotfuse.dialects.ir.builtins import Parameter
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.interface import narrowing, requirements_of
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.onnx.constants import Constants, NeedsValuesError
from dotfuse.dialects.onnx.functions import opsets_of
from dotfuse.dialects.onnx.graph import AlreadyRefusedError, Import, Refusal, Scope
from dotfuse.dialects.onnx.interface import interface_faults, not_a_tensor, shapes_of_inputs
from dotfuse.dialects.onnx.model import Model, ModelSource
from dotfuse.dialects.onnx.node import Node, Value
from dotfuse.dialects.onnx.padding import padded
from dotfuse.dialects.onnx.sites import Site
from dotfuse.dialects.onnx.submodules import remove_unused, tensors
from dotfuse.dialects.onnx.survey import Survey
from dotfuse.dialects.program import Program, Source

_MAX_ROUNDS = 8


def parse_onnx(
    model: ModelSource,
    dims: Mapping[str, int | Dim] | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    *,
    input_values: Mapping[str, Any] | None = None,
    data_folder: str | os.PathLike[str] | None = None,
) -> Program:
    """Reads an ONNX model, and returns it as a `Program`.

    - `model` is a path, the bytes of a file, or an `onnx.ModelProto`.
    - `dims` maps the name of a dimension to a number, which pins it to that size, or to a `Dim`,
      which gives its range. What a `Dim` leaves out stays as the model has it. A dimension that you
      do not pin stays open, so each call can choose its size.
    - `input_shapes` maps the name of an input to its whole shape, and pins the dimensions in it.
    - `input_values` maps the name of an input to an array, and turns that input into a constant. An
      input whose value decides an axis needs this.
    - `data_folder` is where the model's external weights are, if they are not beside its file.

    If some nodes cannot be imported, one `UnsupportedError` lists them all.
    """
    return translate(Model.open(model, data_folder), dims, input_shapes, input_values)


def translate(
    model: Model,
    dims: Mapping[str, int | Dim] | None,
    input_shapes: Mapping[str, Sequence[int]] | None,
    input_values: Mapping[str, Any] | None,
    offered: Collection[str] = (),
) -> Program:
    """`parse_onnx`, which asks for the values of `offered` inputs sooner than measure a length."""
    try:
        return _translate(model, dims or {}, input_shapes or {}, input_values or {}, offered)
    except InputError as error:
        error.args = (f"{model.label}: {error}",)
        raise


def check_inputs(model: Model) -> None:
    """If an input is of a kind or a type that is refused, raises with the model's other causes."""
    if interface_faults(model.proto.graph)[0]:
        translate(model, None, None, None)


def parse_for_inputs(
    model: Model,
    inputs: Mapping[str, Array],
    dims: Mapping[str, int | Dim] | None = None,
    whole: Iterable[str] | None = None,
    *,
    specializes: bool = True,
) -> Program:
    """Imports a model for these inputs' shapes, and for the values of those that decide an axis.

    If it `specializes`, it also takes the values of small inputs that decide a length. An input
    whose value was taken is not a parameter of the program. With `whole`, only the shapes of the
    inputs that it names are taken.
    """
    shapes = {name: inputs[name].shape for name in (inputs if whole is None else whole)}
    values: dict[str, Array] = {}
    while True:
        try:
            return translate(model, dims, shapes, values, inputs.keys() if specializes else ())
        except NeedsValuesError as error:
            if not inputs.keys() >= set(error.inputs):
                raise
            values |= {name: inputs[name] for name in error.inputs}


def _translate(
    model: Model,
    dims: Mapping[str, int],
    input_shapes: Mapping[str, Sequence[int]],
    input_values: Mapping[str, Any],
    offered: Collection[str],
) -> Program:
    """Each round imports with the ranges and the ties that the last one showed to be required."""
    fixed = {name: np.shape(value) for name, value in input_values.items()}
    unusable, _ = interface_faults(model.proto.graph)
    shapes = shapes_of_inputs(model.proto.graph, dims, {**input_shapes, **fixed}, unusable.keys())
    constants = {
        name: as_argument(name, shapes[name], value).copy()
        for name, value in input_values.items()
        if name not in unusable
    }
    required: Requirements = {}
    for rounds_left in reversed(range(_MAX_ROUNDS)):
        main = Module("main")
        main.requirements = required
        main, refusals = _convert_graph(Import(model, Constants(offered)), main, shapes, constants)
        if not (rounds_left and (narrower := _narrowing(main))):
            break
        shapes = {name: shape.with_dims(narrower) for name, shape in shapes.items()}
        required = substituted(requirements_of(main), narrower) | limits_of_replaced(
            main.dims, narrower
        )
    if refusals or unusable:
        cause = refusals[0].error if refusals else None
        raise _refusal(model, refusals, shapes, constants) from cause
    program, folder = Program(main), model.tensors.folder
    is_beside = model.file is not None and folder == model.file.parent
    program.source = Source(model.file or model.proto, None if is_beside else folder, constants)
    return program


def _narrowing(main: Module) -> dict[str, int]:
    try:
        return narrowing(main)
    except ShapeError as error:
        advice = "give a wider range, or pin a dimension to 1 if it is meant to broadcast"
        raise ShapeError(f"{error}; {advice}") from None


def _convert_graph(
    shared: Import, main: Module, shapes: Mapping[str, Shape], constants: Mapping[str, Array]
) -> tuple[Module, list[Refusal]]:
    model, graph = shared.model, shared.model.proto.graph
    scope = Scope(shared, main, opsets_of(model.proto.opset_import), site=Site(main))
    for name, shape in shapes.items():
        build = Node(main, shared.constants, [name])
        if name in constants:
            scope.values[name] = build.literal(constants[name])
        else:
            scope.values[name] = parameter = build(Parameter(name, shape))
            shared.constants.graph_inputs[parameter] = name
    unusable = interface_faults(graph)[0].keys()
    if shared.survey is None:
        scope.refused.update(unusable)
    else:
        scope.values |= {name: shared.survey.stand_in(name) for name in unusable}
    try:
        results = scope.run_graph(graph)
    except AlreadyRefusedError:
        results = None
    if results is None or shared.survey is not None:
        return main, list(shared.refusals.values())
    names = [info.name for info in graph.output]
    main.add_return(_tensors(names, results), names)
    remove_unused(main)
    return padded(main, shared.constants.measures), []


def _tensors(names: Sequence[str], results: Sequence[Value]) -> list[Instruction]:
    for name, result in zip(names, results, strict=True):
        if not isinstance(result, Instruction):
            raise UnsupportedError(not_a_tensor(name))
    return tensors(results, "outputs")


def _refusal(
    model: Model,
    refusals: list[Refusal],
    shapes: Mapping[str, Shape],
    constants: Mapping[str, Array],
) -> InputError:
    """Adds the causes that those nodes hid, unless pinning or fixing inputs is all they ask."""
    inputs, outputs = interface_faults(model.proto.graph)
    faults = [*inputs.values(), *outputs]
    if faults or not all(
        isinstance(x.error, NeedsNumberError | NeedsValuesError) for x in refusals
    ):
        known = {(x.node, x.operator): x for x in refusals}
        shared = Import(model, refusals=known, survey=Survey(model.proto.graph))
        with suppress(InputError):  # It may pass a limit that the first import did not reach.
            _convert_graph(shared, Module("main"), shapes, constants)
        refusals = list(shared.refusals.values())
    if not faults:
        return _summary(refusals)
    return UnsupportedError("\n".join([*faults, *([str(_summary(refusals))] if refusals else [])]))


def _summary(refusals: Sequence[Refusal]) -> InputError:
    """One error for all the refused nodes, with a line for each operator and reason.

    Where pinning dimensions or fixing inputs is all that they ask, its class says so.
    """
    pins = [x.error for x in refusals if isinstance(x.error, NeedsNumberError)]
    if len(pins) == len(refusals):
        culprit = f"node '{refusals[0].node}' ({refusals[0].operator})"
        culprit += f", with {len(pins) - 1} more," if pins[1:] else ""
        return NeedsNumberError({dim: None for error in pins for dim in error.dims}, culprit)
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
    if len(needed) + len(pins) == len(errors):
        return NeedsValuesError(message, {name: None for names in needed for name in names})
    valid = any(isinstance(error, UnsupportedError) for error in errors)
    return UnsupportedError(message) if valid else InputError(message)
