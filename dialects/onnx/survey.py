"""Finding the causes that lie behind a refused node, so that one message can list them all.

The model is imported a second time, with a stand-in for each value that cannot be had.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress

import onnx
from onnx.checker import ValidationError
from onnx.shape_inference import InferenceError, infer_node_outputs

from dotfuse.dialects.dims import Dim, NeedsNumberError
from dotfuse.dialects.errors import InputError, UnsupportedError
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.onnx import registry
from dotfuse.dialects.onnx.constants import NeedsDataError
from dotfuse.dialects.onnx.functions import type_of
from dotfuse.dialects.onnx.node import Value
from dotfuse.dialects.onnx.tensors import UnknownValueError, element_type


class Survey:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self._declared = {x.name: x.type for x in (*graph.value_info, *graph.input, *graph.output)}
        self._stand_ins = Module("stand-ins")
        self._has_guessed = False

    def is_cause(self, error: Exception) -> bool:
        """Whether the node would be refused with its real inputs too.

        After a stand-in's type or rank was guessed, only an attribute's value or a type is sure.
        """
        if isinstance(error, NeedsNumberError | NeedsDataError):
            return False
        return isinstance(error, UnknownValueError if self._has_guessed else UnsupportedError)

    def outputs_of(
        self, node: onnx.NodeProto, domain: str, opset: int, inputs: Mapping[str, Value]
    ) -> dict[str, Value]:
        """Stand-ins of the types that ONNX infers, or else that the model declares."""
        inferred: Mapping[str, onnx.TypeProto] = {}
        with suppress(InferenceError, ValidationError, KeyError, TypeError, ValueError):
            if schema := registry.find_schema(domain, node.op_type, opset):
                types = {name: type_of(x, {}) for name, x in inputs.items()}
                inferred = infer_node_outputs(schema, node, types)
        like = [x.shape for x in inputs.values() if isinstance(x, Instruction)]
        return {x: self.stand_in(x, inferred.get(x), like) for x in filter(None, node.output)}

    def stand_in(
        self, name: str, inferred: onnx.TypeProto | None = None, like: Sequence[Shape] = ()
    ) -> Instruction:
        """With no usable type, it is like the first of some shapes."""
        label = f"stand-in {len(self._stand_ins)}"
        known = (_shape_of(kind, label) for kind in (inferred, self._declared.get(name)) if kind)
        if (shape := next(filter(None, known), None)) is None:
            self._has_guessed = True
            shape = like[0].standard() if like else Shape(DType.F32, [])
        return self._stand_ins.add_parameter(label, shape)


def _shape_of(kind: onnx.TypeProto, label: str) -> Shape | None:
    tensor = kind.tensor_type
    lens = (
        dim.dim_value if dim.HasField("dim_value") else Dim(name=f"{label}.{axis}")
        for axis, dim in enumerate(tensor.shape.dim)
    )
    try:
        return Shape(element_type(tensor.elem_type), lens) if tensor.HasField("shape") else None
    except InputError:
        return None
