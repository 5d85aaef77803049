"""Operators on tensors with a length that is known only at run time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from dotfuse.dialects.errors import UnsupportedError
from dotfuse.dialects.onnx.node import Node, Value
from dotfuse.dialects.onnx.registry import Converter


def apply_to_bounded(
    op: str, method: Converter, node: Node, inputs: Sequence[Value], attributes: Mapping[str, Any]
) -> list[Value]:
    raise UnsupportedError("an input's length depends on data")
