"""dotfuse compiles a model into one `.vmfb` for a Vulkan, ROCm or CUDA GPU, or a CPU.

Each name is imported when first used, so `import dotfuse` loads neither numpy, onnx nor IREE.
"""

import importlib
import os
import typing

if typing.TYPE_CHECKING:
    from dotfuse.dialects.builder import Builder as Builder
    from dotfuse.dialects.composite import Composite as Composite
    from dotfuse.dialects.device import Device as Device
    from dotfuse.dialects.dims import Dim as Dim
    from dotfuse.dialects.errors import CompilerError as CompilerError
    from dotfuse.dialects.errors import DeviceError as DeviceError
    from dotfuse.dialects.errors import DotfuseError as DotfuseError
    from dotfuse.dialects.errors import InputError as InputError
    from dotfuse.dialects.errors import ShapeError as ShapeError
    from dotfuse.dialects.errors import UnsupportedError as UnsupportedError
    from dotfuse.dialects.generate import generate_inputs as generate_inputs
    from dotfuse.dialects.ir.dtypes import DType as DType
    from dotfuse.dialects.ir.instruction import Instruction as Instruction
    from dotfuse.dialects.ir.module import Module as Module
    from dotfuse.dialects.ir.operator import Operator as Operator
    from dotfuse.dialects.ir.operator import make_op as make_op
    from dotfuse.dialects.ir.protocols import Pass as Pass
    from dotfuse.dialects.ir.protocols import Target as Target
    from dotfuse.dialects.ir.shape import Shape as Shape
    from dotfuse.dialects.onnx import parse_onnx as parse_onnx
    from dotfuse.dialects.ops.elementwise import Elementwise as Elementwise
    from dotfuse.dialects.program import Program as Program
    from dotfuse.dialects.program import parse_text as parse_text
    from dotfuse.dialects.seeded import generate_argument as generate_argument
    from dotfuse.dialects.seeded import generate_literal as generate_literal
    from dotfuse.dialects.state import State as State
    from dotfuse.dialects.state import keep_state as keep_state
    from dotfuse.lowering.registry import register_lowering as register_lowering
    from dotfuse.onnxruntime.session import InferenceSession as InferenceSession
    from dotfuse.pipelines.compiler import compile as compile
    from dotfuse.pipelines.compiler import lower as lower
    from dotfuse.pipelines.compiler import read_stage as read_stage
    from dotfuse.pipelines.passes.last_logits import keep_last_logits as keep_last_logits
    from dotfuse.pipelines.quantization import Precision as Precision
    from dotfuse.pipelines.quantization import quantize as quantize
    from dotfuse.pipelines.quantization import quantize_bf16 as quantize_bf16
    from dotfuse.pipelines.quantization import quantize_fp8 as quantize_fp8
    from dotfuse.pipelines.quantization import quantize_fp16 as quantize_fp16
    from dotfuse.pipelines.quantization import quantize_int4_weights as quantize_int4_weights
    from dotfuse.pipelines.quantization import quantize_int8 as quantize_int8
    from dotfuse.pipelines.targets import get_target as get_target
    from dotfuse.runtime.arrays import DeviceArray as DeviceArray
    from dotfuse.runtime.executable import Executable as Executable
    from dotfuse.runtime.executable import load as load
    from dotfuse.tools.generation.generate import generate as generate
    from dotfuse.tools.verification.verify import verify as verify

__version__ = "0.1.0"

# In a checkout, this folder links to the five beside it. Where git makes no symbolic links, as on
# Windows by default, each link is a text file, and the folders are found where they really are.
if os.path.isfile(os.path.join(__path__[0], "dialects")):  # noqa: PTH113, PTH118
    __path__.append(os.path.dirname(__path__[0]))  # noqa: PTH120

_LAZY = {
    "Builder": "dialects.builder",
    "Composite": "dialects.composite",
    "Device": "dialects.device",
    "Dim": "dialects.dims",
    "DType": "dialects.ir.dtypes",
    "CompilerError": "dialects.errors",
    "DeviceError": "dialects.errors",
    "DotfuseError": "dialects.errors",
    "InputError": "dialects.errors",
    "ShapeError": "dialects.errors",
    "UnsupportedError": "dialects.errors",
    "generate_argument": "dialects.seeded",
    "generate_inputs": "dialects.generate",
    "generate_literal": "dialects.seeded",
    "Instruction": "dialects.ir.instruction",
    "Module": "dialects.ir.module",
    "parse_onnx": "dialects.onnx",
    "Operator": "dialects.ir.operator",
    "make_op": "dialects.ir.operator",
    "Program": "dialects.program",
    "Pass": "dialects.ir.protocols",
    "Target": "dialects.ir.protocols",
    "Shape": "dialects.ir.shape",
    "parse_text": "dialects.program",
    "keep_state": "dialects.state",
    "State": "dialects.state",
    "compile": "pipelines.compiler",
    "lower": "pipelines.compiler",
    "read_stage": "pipelines.compiler",
    "get_target": "pipelines.targets",
    "InferenceSession": "onnxruntime.session",
    "register_lowering": "lowering.registry",
    "Precision": "pipelines.quantization",
    "quantize": "pipelines.quantization",
    "quantize_bf16": "pipelines.quantization",
    "quantize_fp8": "pipelines.quantization",
    "quantize_fp16": "pipelines.quantization",
    "quantize_int4_weights": "pipelines.quantization",
    "quantize_int8": "pipelines.quantization",
    "DeviceArray": "runtime.arrays",
    "Executable": "runtime.executable",
    "load": "runtime.executable",
    "verify": "tools.verification.verify",
    "generate": "tools.generation.generate",
    "keep_last_logits": "pipelines.passes.last_logits",
    "Elementwise": "dialects.ops.elementwise",
}

if not typing.TYPE_CHECKING:  # Type checkers read the imports above, and so see a misspelled name.
    __all__ = sorted(_LAZY)

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module 'dotfuse' has no attribute {name!r}")
        try:
            return getattr(importlib.import_module(f"dotfuse.{_LAZY[name]}"), name)
        except ModuleNotFoundError as error:
            from dotfuse.dialects.errors import explain_missing

            message = explain_missing(f"dotfuse.{name}", error)
            raise ModuleNotFoundError(message, name=error.name) from error

    def __dir__():
        return __all__
