"""What a session tells of its model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import onnx

from dotfuse.dialects.onnx.interface import declared_dims


@dataclass(frozen=True)
class NodeArg:
    """An input or an output, as onnxruntime describes one."""

    name: str
    type: str
    shape: list[int | str | None]

    @staticmethod
    def of(info: onnx.ValueInfoProto, sizes: Mapping[str, int]) -> NodeArg:
        shape = [sizes.get(x, x) if isinstance(x, str) else x for x in declared_dims(info)]
        return NodeArg(info.name, tensor_type(info.type.tensor_type.elem_type), shape)


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]

    @staticmethod
    def of(model: onnx.ModelProto) -> ModelMetadata:
        return ModelMetadata(
            model.producer_name,
            model.graph.name,
            model.graph.doc_string,
            model.domain,
            model.doc_string,
            model.model_version,
            {entry.key: entry.value for entry in model.metadata_props},
        )


def tensor_type(code: int) -> str:
    """`tensor(float)` for `TensorProto.FLOAT`."""
    return f"tensor({onnx.TensorProto.DataType.Name(code).lower()})"
