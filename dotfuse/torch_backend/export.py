"""From a graph of torch's to an ONNX model that changes none of its inputs."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import onnx
import torch
from torch._decomp import get_decompositions
from torch.export import graph_signature as signatures
from torch.utils import _pytree as pytree

from dotfuse.dialects.errors import UnsupportedError
from dotfuse.dialects.onnx.tensors import type_code
from dotfuse.torch_backend.roles import Roles
from dotfuse.torch_backend.tensors import dtype_of, to_numpy
from dotfuse.torch_backend.writes import Write, writes_of

_LOGGERS = ("onnx_ir", "onnxscript", "torch._export", "torch.export", "torch.onnx")
_KEPT_SHAPES = 256
_MISTRANSLATED = [torch.ops.aten._native_batch_norm_legit_functional.default]
"""The ONNX exporter takes a batch norm in training for one in inference."""


class ExportError(UnsupportedError):
    """torch's exporters failed. Their errors have no base class of their own."""

    def __init__(self, error: BaseException) -> None:
        while error.__cause__ is not None:
            error = error.__cause__
        self.reason = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
        super().__init__(
            f"torch cannot export this graph to ONNX ({self.reason}); rewrite that part of the "
            "model, or leave it out with torch.compiler.disable"
        )


@dataclass(frozen=True)
class Exported:
    """The model's inputs are the data and then the counts. Nodes stand for its outputs."""

    model: onnx.ModelProto | None
    """None if there is nothing to compute."""
    roles: Roles
    """Here every tensor that the graph changes is data."""
    holds_at: Callable[[tuple[int, ...]], bool]
    """Tests the lengths of the data, and the counts, for what the export assumed."""
    outputs: Sequence[Any]
    results: Sequence[Any]
    """What the graph returns."""
    writes: Mapping[int, Sequence[Write]]
    """For each argument that the graph changes."""


def export(graph: Any, roles: Roles, arguments: Sequence[Any], wanted: Sequence[int]) -> Exported:
    """`wanted` are the positions of the graph's results that must be computed."""
    positions = (*roles.data, *roles.counts, *roles.weights)
    try:
        with _quietly(), torch.inference_mode(False), torch.no_grad():
            program = _functional(graph, roles, arguments, wanted)
            inputs = dict(zip(positions, _user_inputs(program), strict=True))
            results, writes = _results_and_writes(program, inputs)
            operands = [write.operands for found in writes.values() for write in found]
            outputs = _return_only(program, [results, operands])
            names = [f"{roles.names[i]} (argument {i})" for i in positions]
            model = _onnx(program, names) if outputs else None
    except Exception as error:
        raise ExportError(error) from error
    roles = roles.passing(writes)
    lens = [n for i in roles.data for n in inputs[i].meta["val"].shape]
    lens += [inputs[i].meta["val"].shape[0] for i in roles.counts]
    if model is not None:
        _bind_weights(model, dict(zip(positions, model.graph.input, strict=True)), roles, arguments)
    return Exported(model, roles, _guard_of(lens), outputs, results, writes)


def _functional(graph: Any, roles: Roles, arguments: Sequence[Any], wanted: Sequence[int]) -> Any:
    """Weights are inputs too, since only the export shows which of them the graph changes."""
    examples = {i: _example(arguments[i]) for i in roles.data}
    examples |= {i: torch.empty(arguments[i], 0) for i in roles.counts}
    examples |= {i: _example(arguments[i]) for i in roles.weights}
    lengths = {**roles.lengths, **{i: (i, 0) for i in roles.counts}}
    fixed = list(arguments)
    for i in roles.numbers:
        if isinstance(fixed[i], torch.Tensor):
            fixed[i] = np.float64(fixed[i].item())  # Its `item` is a plain float in an export.

    def forward(*tensors: Any) -> Any:
        given = dict(zip(examples, tensors, strict=True))
        given |= {i: given[j].shape[axis] for i, (j, axis) in lengths.items()}
        results = graph(*(given.get(i, argument) for i, argument in enumerate(fixed)))
        return tuple(results[position] for position in wanted)

    module = torch.nn.Module().eval()
    module.forward = forward
    axes = {*roles.axes, *lengths.values()}
    opened = tuple({axis: torch.export.Dim.AUTO for j, axis in axes if j == i} for i in examples)
    shapes = (opened,) if axes else None
    program = torch.export.export(module, tuple(examples.values()), dynamic_shapes=shapes)
    return program.run_decompositions(get_decompositions(_MISTRANSLATED))


def _onnx(program: Any, names: Sequence[str]) -> Any:
    return torch.onnx.export(program, input_names=names, verbose=False).model_proto


def _example(tensor: Any) -> Any:
    if isinstance(tensor, torch.nn.Parameter) and not tensor.is_inference():
        return tensor.detach()
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _user_inputs(program: Any) -> list[Any]:
    names = set(program.graph_signature.user_inputs)
    return [node for node in program.graph.find_nodes(op="placeholder") if node.name in names]


def _results_and_writes(
    program: Any, inputs: Mapping[int, Any]
) -> tuple[list[Any], dict[int, list[Write]]]:
    positions = {node.name: position for position, node in inputs.items()}
    values = program.graph.output_node().args[0]
    results, writes = [], {}
    for spec, value in zip(program.graph_signature.output_specs, values, strict=True):
        if spec.kind == signatures.OutputKind.USER_OUTPUT:
            results.append(value)
        else:
            position = positions[spec.target]
            writes[position] = writes_of(value, inputs[position])
    return results, writes


def _return_only(program: Any, values: Any) -> list[Any]:
    """Makes the nodes among the values the program's outputs, each once, and gives them."""
    nodes: dict[Any, None] = {}
    torch.fx.map_arg(values, nodes.setdefault)
    program.graph.output_node().args = (tuple(nodes),)
    program.graph_signature.output_specs[:] = map(_output_spec, nodes)
    program.module_call_graph[0].signature.out_spec = pytree.tree_structure(tuple(nodes))
    program.graph.eliminate_dead_code()
    program.graph_module.recompile()
    return list(nodes)


def _output_spec(node: Any) -> Any:
    kinds = {
        torch.SymInt: signatures.SymIntArgument,
        torch.SymFloat: signatures.SymFloatArgument,
        torch.SymBool: signatures.SymBoolArgument,
    }
    argument = kinds.get(type(node.meta["val"]), signatures.TensorArgument)(node.name)
    return signatures.OutputSpec(signatures.OutputKind.USER_OUTPUT, argument, None)


def _bind_weights(
    model: onnx.ModelProto,
    inputs: Mapping[int, onnx.ValueInfoProto],
    roles: Roles,
    arguments: Sequence[Any],
) -> None:
    """Turns the weights into initializers, and puts the other inputs in the roles' order."""
    for i in roles.weights:
        weight, name = arguments[i], inputs[i].name
        code, content = type_code(dtype_of(weight.dtype)), to_numpy(weight).tobytes()
        model.graph.initializer.add(name=name, data_type=code, dims=weight.shape, raw_data=content)
    passed = onnx.GraphProto(input=[inputs[i] for i in (*roles.data, *roles.counts)])
    del model.graph.input[:]
    model.graph.input.extend(passed.input)


def _guard_of(lens: Sequence[Any]) -> Callable[[tuple[int, ...]], bool]:
    """Tests lengths for what the export assumed of these, which ONNX does not record."""
    symbolic = [length for length in lens if isinstance(length, torch.SymInt)]
    if not symbolic:
        return tuple(lens).__eq__
    shapes = symbolic[0].node.shape_env
    guards = shapes.get_pruned_guards(symbolic)
    text = shapes.produce_guards_expression(lens, guards=guards, ignore_static=False) or "True"
    code = compile(text, "<guards>", "eval")
    return lru_cache(_KEPT_SHAPES)(lambda x: bool(shapes.evaluate_guards_expression(code, x)))


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporters warn of their own insides, about which our user can do nothing."""
    loggers = {logger: logger.level for logger in map(logging.getLogger, _LOGGERS)}
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)
