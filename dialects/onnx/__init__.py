"""Translates ONNX models into programs."""

from dotfuse.dialects.onnx import ops as ops  # Importing the converters registers them.
from dotfuse.dialects.onnx.importer import parse_onnx
from dotfuse.dialects.onnx.registry import OperatorSupport, supported_operators

__all__ = ["OperatorSupport", "parse_onnx", "supported_operators"]
