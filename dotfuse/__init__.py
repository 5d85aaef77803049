"""dotfuse compiles a model into one `.vmfb` for a Vulkan, ROCm or CUDA GPU, or a CPU.

Names that need the compiler, the runtime or onnx are imported when first used.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.composite import Composite
from dotfuse.dialects.dtypes import DType
from dotfuse.dialects.errors import CompilerError, DeviceError, DotfuseError, InputError
from dotfuse.dialects.instruction import Instruction
from dotfuse.dialects.module import Module
from dotfuse.dialects.operator import Operator, make_op
from dotfuse.dialects.program import Program
from dotfuse.dialects.protocols import Pass, Target
from dotfuse.dialects.shape import Shape

if TYPE_CHECKING:
    pass

_LAZY: dict[str, str] = {}

__all__ = [
    "Builder",
    "CompilerError",
    "Composite",
    "DType",
    "DeviceError",
    "DotfuseError",
    "InputError",
    "Instruction",
    "Module",
    "Operator",
    "Pass",
    "Program",
    "Shape",
    "Target",
    "make_op",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'dotfuse' has no attribute {name!r}")
    return getattr(import_module(f"dotfuse.{_LAZY[name]}"), name)
