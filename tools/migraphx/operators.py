"""MIGraphX's operators and macros, as instructions of ours.

Most have a namesake here. The others are ONNX operators by another name, and go through the
importer.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from dotfuse.dialects.builder import Builder, broadcast_lens
from dotfuse.dialects.dims import dims_in, is_open
from dotfuse.dialects.dims.requirements import Recording
from dotfuse.dialects.errors import ShapeError, UnsupportedError
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.operator import OPERATORS, require
from dotfuse.dialects.ops.elementwise import TABLE
from dotfuse.tools.migraphx.values import dtype_of

pooling_mode = IntEnum("pooling_mode", ["average", "max", "lpnorm"], start=0)
rnn_direction = IntEnum("rnn_direction", ["forward", "reverse", "bidirectional"], start=0)

_SYNONYMS = {"reshape_lazy": "reshape"}
_ON_TRUTH = {"not", "logical_and", "logical_or", "logical_xor", "reduce_all", "reduce_any"}
_KEEP_INPUT_TYPE = _ON_TRUTH | {"equal", "greater", "less"}
# Attributes that ours lack, with the values at which that makes no difference.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "padding_mode": (0, "default_"),
    "dyn_global": (False,),
    "out_dyn_dims": ([],),
    "skip_out_of_bounds": (False,),
}
_ONNX_ATTRIBUTES = {
    "stride": "strides",
    "dilation": "dilations",
    "lengths": "kernel_shape",
    "lp_order": "p",
    "paddings": "pads",
    "padding": "pads",
}
_ONNX_OPERATORS = {"gathernd": "GatherND", "lrn": "LRN", "convolution_backwards": "ConvTranspose"}
_ONNX_MACROS = {
    "gemm": "Gemm",
    "batchnorm": "BatchNormalization",
    "convolution": "Conv",
    "quant_convolution": "ConvInteger",
    "dot": "MatMul",
    "quant_dot": "MatMulInteger",
    "einsum": "Einsum",
    "celu": "Celu",
    "quantizelinear": "QuantizeLinear",
    "dequantizelinear": "DequantizeLinear",
    "mean_variance_normalization": "MeanVarianceNormalization",
}


def with_defaults(name: str, attributes: Mapping[str, Any]) -> dict[str, Any]:
    declared = inspect.signature(OPERATORS[name]).parameters if name in OPERATORS else {}
    defaults = {key: p.default for key, p in declared.items() if p.default is not p.empty}
    merged = {**defaults, **attributes}
    return {key: list(x) if isinstance(x, tuple) else x for key, x in merged.items()}


def add(
    build: Builder,
    name: str,
    attributes: Mapping[str, Any],
    inputs: Sequence[Instruction],
    modules: Sequence[Module] = (),
) -> Instruction:
    given = {key: value for key, value in attributes.items() if value not in _NEUTRAL.get(key, ())}
    try:
        return _add(build, _SYNONYMS.get(name, name), dict(given), list(inputs), modules)
    except ShapeError:
        vectors = [build.reshape(x, x.shape.lens or (1,)) for x in inputs]  # As a scalar is there.
        if (operands := _tied(build, name, given, vectors)) == list(inputs):
            raise
    return _add(build, _SYNONYMS.get(name, name), given, operands, modules)


def _tied(
    build: Builder, name: str, attributes: Mapping[str, Any], inputs: Sequence[Instruction]
) -> list[Instruction]:
    """Each parameter has ranges of its own. Where two meet on an axis, calls must make them equal.

    A broadcast from one open length to another records that requirement, and copies nothing.
    """
    if len(ranks := {x.shape.rank for x in inputs}) != 1 or name in ("if", "loop"):
        return list(inputs)
    rank, lens = ranks.pop(), [list(x.shape.lens) for x in inputs]
    free = {attributes.get("axis", 0) % rank} if name == "concat" else set()
    if name in ("dot", "quant_dot"):
        free = {rank - 2, rank - 1}
    for axis in set(range(rank)) - free:
        opened = [own for own in lens if is_open(own[axis])]
        for own in opened:
            own[axis] = opened[0][axis]
    return [build.broadcast(x, own) for x, own in zip(inputs, lens, strict=True)]


def _add(
    build: Builder,
    name: str,
    attributes: dict[str, Any],
    inputs: list[Instruction],
    modules: Sequence[Module],
) -> Instruction:
    for key in attributes.keys() & {"target_type", "out_type"}:
        attributes[key] = dtype_of(attributes[key])
    if name in _ONNX_OPERATORS:
        defaults = {"size": 1} if name == "lrn" else {}
        return _by_onnx(build, _ONNX_OPERATORS[name], inputs, defaults | attributes)
    if name.startswith(("scatter_", "scatternd_")):
        kind, reduction = name.split("_", 1)
        onnx_name = "ScatterND" if kind == "scatternd" else "ScatterElements"
        return _by_onnx(build, onnx_name, inputs, attributes | {"reduction": reduction})
    if name == "multibroadcast" and inputs[1:]:
        return build.broadcast(inputs[0], broadcast_lens(*(x.shape.lens for x in inputs)))
    if name == "broadcast" and inputs[1:]:
        return build.broadcast_at(inputs[0], attributes.get("axis", 0), inputs[1].shape.lens)
    if name == "layout":
        return build("identity", *inputs)
    if name == "pad" and (mode := attributes.pop("mode", 0)) not in (0, "constant_pad"):
        spelled = {1: "reflect", 2: "edge"}.get(mode) or mode.removesuffix("_pad")
        return _by_onnx(build, "Pad", inputs, {"mode": spelled}, np.int64(attributes["pads"]))
    if name == "pooling":
        mode = attributes.pop("mode", 0)
        if (mode := mode if isinstance(mode, str) else pooling_mode(mode).name) == "lpnorm":
            return _by_onnx(build, "LpPool", inputs, attributes)
        attributes = {key: value for key, value in attributes.items() if key != "lp_order"}
        attributes["mode"] = mode
    if name not in OPERATORS:
        raise UnsupportedError(f"MIGraphX's operator '{name}' has no counterpart in dotfuse")
    if name in ("where", "if") and inputs:
        condition = build.convert(inputs[0], DType.BOOL)
        inputs[0] = build.reshape(condition, ()) if name == "if" else condition
    operands = [build.convert(x, DType.BOOL) for x in inputs] if name in _ON_TRUTH else inputs
    added = build(name, *operands, modules=modules, **attributes)
    return build.convert(added, inputs[0].shape.dtype) if name in _KEEP_INPUT_TYPE else added


def add_macro(
    build: Builder, name: str, options: Mapping[str, Any], inputs: Sequence[Instruction]
) -> Instruction:
    if name in _ONNX_MACROS:
        return _by_onnx(build, _ONNX_MACROS[name], inputs, options)
    if name in _RECIPES:
        return _RECIPES[name](build, *inputs, **options)
    if name not in (*TABLE, "where"):
        raise UnsupportedError(f"MIGraphX's macro '{name}' has no counterpart in dotfuse")
    lens = broadcast_lens(*(x.shape.lens for x in inputs))
    operands = inputs[1:] if name == "where" else inputs
    common = _widest([x.shape.dtype for x in operands])
    converted = [build.convert(x, common) if x in operands else x for x in inputs]
    return add(build, name, options, [build.broadcast(x, lens) for x in converted])


def _widest(dtypes: Sequence[DType]) -> DType:
    return max(dtypes, key=lambda dtype: (dtype.is_float, dtype.size, dtype.is_integer))


def _gelu_split(build: Builder, x: Instruction) -> Instruction:
    half = x.shape.lens[-1] // 2
    value, gate = (build("slice", x, axes=[-1], starts=[n], ends=[n + half]) for n in (0, half))
    return build("mul", value, build("gelu", gate))


def _gelu_quick(build: Builder, x: Instruction, alpha: float = 1.702) -> Instruction:
    return build("mul", x, build("sigmoid", build.elementwise("mul", x, alpha)))


_RECIPES: dict[str, Callable[..., Instruction]] = {
    "gelu_erf": lambda build, x: build("gelu", x),
    "gelu_tanh": lambda build, x: build("gelu", x, approximate=True),
    "gelu_quick": _gelu_quick,
    "gelu_split": _gelu_split,
    "tile": lambda build, x, repeats: _by_onnx(build, "Tile", [x], {}, np.int64(repeats)),
}


def _by_onnx(
    build: Builder,
    op_type: str,
    inputs: Sequence[Instruction],
    attributes: Mapping[str, Any],
    *constants: Any,
) -> Instruction:
    """Imports one ONNX node, whose inputs are these values and then these constants."""
    from onnx import helper, numpy_helper

    from dotfuse.dialects.onnx import parse_onnx
    from dotfuse.dialects.onnx.tensors import type_code

    renamed = {_ONNX_ATTRIBUTES.get(key, key): value for key, value in attributes.items()}
    if len(renamed.get("pads", ())) == inputs[0].shape.rank - 2 > 0:
        renamed["pads"] = [*renamed["pads"]] * 2
    for key in renamed.keys() & {"alpha", "beta", "bias", "epsilon"}:
        renamed[key] = float(renamed[key])
    names = [f"x{position:05}" for position in range(len(inputs) + len(constants))]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, ["y"], op_type, **renamed)],
        op_type,
        [
            helper.make_tensor_value_info(name, type_code(x.shape.dtype), None)
            for name, x in zip(names, inputs, strict=False)
        ],
        [helper.make_empty_tensor_value_info("y")],
        list(map(numpy_helper.from_array, constants, names[len(inputs) :])),
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])
    shapes = {name: x.shape.lens for name, x in zip(names, inputs, strict=False)}
    return _inline(build, parse_onnx(model, input_shapes=shapes).get_main_module(), inputs)


def _inline(build: Builder, imported: Module, inputs: Sequence[Instruction]) -> Instruction:
    """The importer narrows and ties open dimensions. Here those become requirements instead."""
    own = {dim.name: dim for dim in dims_in(n for x in inputs for n in x.shape.lens)}
    with Recording(build.module.requirements, build.origin):
        for dim in imported.dims:
            for condition in (own[dim.name] >= dim.min, own[dim.name] <= dim.max):
                require(condition, f"{dim} is out of range")
    widened = imported.copy(dims=own)
    operands = zip(inputs, widened.bound_parameters, strict=True)
    return build.inline(widened, [build.broadcast(x, to.shape.lens) for x, to in operands])[0]
