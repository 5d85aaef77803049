"""Importing the files of an exported model, for one prompt at a time."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import onnx
from onnx import helper

from dotfuse.dialects.errors import InputError
from dotfuse.dialects.onnx import parse_onnx
from dotfuse.dialects.onnx.interface import Declared, required_inputs
from dotfuse.dialects.onnx.model import Model
from dotfuse.dialects.onnx.tensors import Tensors
from dotfuse.dialects.program import Program
from dotfuse.dialects.state import FLAG, keep_state
from dotfuse.pipelines.passes.last_logits import keep_last_logits

_CONSTANTS = {"num_logits_to_keep": 1, "logits_to_keep": 1}


def import_encoder(file: Path) -> Program:
    return _parse(Model.open(file))


def import_decoder(files: Sequence[Path]) -> Program:
    """It keeps its state, and gives only the last logits."""
    first, *later = map(Model.open, files)
    model = _merged(first, *later) if later else first
    program = _parse(model)
    try:
        keep_last_logits(program)
        keep_state(program)
    except InputError as error:
        raise InputError(
            f"{model.label} is not a decoder that gives logits and whose present feeds its past; "
            "export it with Optimum, for a task that ends in -with-past"
        ) from error
    return program


def _parse(model: Model) -> Program:
    inputs = [Declared.of(info) for info in required_inputs(model.proto.graph)]
    batches = (x.dims[0] for x in inputs if x.dims and len(x.dims) > 1)
    values = {x.name: _CONSTANTS[x.name] for x in inputs if x.name in _CONSTANTS}
    return parse_onnx(model, {x: 1 for x in batches if isinstance(x, str)}, input_values=values)


def _merged(first: Model, later: Model) -> Model:
    """One model that has the two as the branches of an If, as exporters merge them."""
    if _opsets(first) != _opsets(later):
        raise InputError(f"{first.label} and {later.label} differ in opset; export them together")
    merged = onnx.ModelProto(ir_version=first.proto.ir_version)
    merged.opset_import.extend(first.proto.opset_import)
    merged.functions.extend([*first.proto.functions, *later.proto.functions])
    inputs = {x.name: x for model in (later, first) for x in required_inputs(model.proto.graph)}
    names = [x.name for x in first.proto.graph.output]
    merged.graph.input.extend(inputs.values())
    merged.graph.input.append(helper.make_tensor_value_info(FLAG, onnx.TensorProto.BOOL, [1]))
    merged.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    choice = merged.graph.node.add(op_type="If", name="first call or later", input=[FLAG])
    choice.output.extend(names)
    for name, model in (("then_branch", later), ("else_branch", first)):
        branch = choice.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
        branch.CopyFrom(model.proto.graph)
        given = {x.name for x in branch.output}
        for output in (x for x in names if x not in given):  # Such as the encoder's keys.
            kept = output.replace("present", "past_key_values", 1)
            if kept not in inputs:
                raise InputError(f"{later.label} neither gives {output} nor takes {kept}")
            branch.node.append(helper.make_node("Identity", [kept], [output]))
        del branch.input[:], branch.output[:]
        branch.output.extend(merged.graph.output)
    assert first.file is not None
    return Model(merged, f"{first.label} with {later.label}", Tensors(None, first.file.parent))


def _opsets(model: Model) -> dict[str, int]:
    return {x.domain: x.version for x in model.proto.opset_import}
