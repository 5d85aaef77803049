"""onnxruntime's Python interface: `import dotfuse.onnxruntime as ort`."""

from dotfuse.onnxruntime.binding import IOBinding
from dotfuse.onnxruntime.metadata import ModelMetadata, NodeArg
from dotfuse.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from dotfuse.onnxruntime.providers import get_all_providers, get_available_providers, get_device
from dotfuse.onnxruntime.session import InferenceSession, set_seed
from dotfuse.onnxruntime.values import OrtValue

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]

__version__ = "1.32.0"
"""The release of onnxruntime whose interface this follows. Libraries compare it with theirs."""


def set_default_logger_severity(severity: int) -> None:
    """dotfuse has no such log. It speaks through Python's `warnings`."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """dotfuse has no such log. It speaks through Python's `warnings`."""


def disable_telemetry_events() -> None:
    """dotfuse sends none."""


def preload_dlls(
    cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None
) -> None:
    """dotfuse needs no library but the driver."""
