"""The options of a session and of a call.

Each is honoured, or can change no result, or is named in a warning.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any

import numpy as np
import onnx

from dotfuse.dialects.errors import DotfuseError, InputError
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.onnx.model import Model
from dotfuse.dialects.onnx.tensors import element_type
from dotfuse.runtime.opening import MAX_THREADS

_NEUTRAL_ENTRIES = (
    "disable_synchronize_execution_providers",
    "gpu_graph_id",
    "memory.",
    "optimization.disable_specified_optimizers",
    "session.disable_cpu_ep_fallback",
    "session.disable_prepacking",
    "session.dynamic_block_base",
    "session.force_spinning_stop",
    "session.inter_op",
    "session.intra_op",
    "session.use_device_allocator_for_initializers",
    "session.use_env_allocators",
)
"""The beginnings of configuration keys that tune only onnxruntime's own memory and threads."""


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True)
class SessionOptions:
    """Of the attributes, only `intra_op_num_threads` has an effect."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    use_per_session_threads: bool = True
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    _entries: dict[str, str] = field(default_factory=dict)
    _by_name: dict[str, int] = field(default_factory=dict)
    _by_denotation: dict[str, int] = field(default_factory=dict)
    _initializers: dict[str, Array] = field(default_factory=dict)

    def add_session_config_entry(self, key: str, value: str) -> None:
        _check_entry(key)
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._by_name[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._by_denotation[denotation.lower()] = size

    def add_initializer(self, name: str, value: Any) -> None:
        self._initializers[name] = np.asarray(value)

    def add_external_initializers(self, names: Sequence[str], values: Sequence[Any]) -> None:
        for name, value in zip(names, values, strict=True):
            self.add_initializer(name, value)

    def register_custom_ops_library(self, path: str) -> None:
        ignore(f"the library {path}", "a model that needs its operators is refused")


@dataclass(slots=True)
class RunOptions:
    """`terminate` refuses the calls that have not begun."""

    terminate: bool = False
    only_execute_path_to_fetches: bool = False
    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    _entries: dict[str, str] = field(default_factory=dict)

    def add_run_config_entry(self, key: str, value: str) -> None:
        _check_entry(key)
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)


def ignore(what: str, advice: str = "results may differ from onnxruntime's") -> None:
    warnings.warn(f"dotfuse ignores {what}; {advice}", stacklevel=3)


def checked_options(given: Any) -> SessionOptions:
    """A copy of the options, after a warning for each that asks for what will not happen."""
    if given is None:
        return SessionOptions()
    if not isinstance(given, SessionOptions):
        ignore("all but the thread count of these options", "use dotfuse.onnxruntime's class")
        return SessionOptions(getattr(given, "intra_op_num_threads", 0))
    if given.enable_profiling:
        ignore("enable_profiling", "`dotfuse perf` profiles a model")
    if given.optimized_model_filepath:
        ignore("optimized_model_filepath", "`dotfuse compile` writes a compiled model")
    return replace(given, _entries=dict(given._entries))


def check_not_terminated(options: RunOptions | None) -> None:
    if options is not None and options.terminate:
        raise DotfuseError("the call was not made, since its run options have `terminate` set")


def threads_of(options: SessionOptions) -> int | None:
    count = options.intra_op_num_threads
    return min(count, MAX_THREADS) if count > 0 else None


def overridden_sizes(options: SessionOptions, graph: onnx.GraphProto) -> dict[str, int]:
    """By the names that `dims` takes. An override that matches no input's dimension is left out."""
    sizes = {}
    for info in graph.input:
        for axis, dim in enumerate(info.type.tensor_type.shape.dim):
            denoted = options._by_denotation.get(dim.denotation.lower())
            size = options._by_name.get(dim.dim_param, denoted)
            if size is not None and not dim.HasField("dim_value"):
                sizes[dim.dim_param or f"{info.name}.{axis}"] = size
    return sizes


def with_initializers(options: SessionOptions, model: Model) -> Model:
    """The model with the options' values in place of its own."""
    if not options._initializers:
        return model
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    stored = {tensor.name: tensor for tensor in proto.graph.initializer}
    for name, array in options._initializers.items():
        if (tensor := stored.get(name)) is None:
            ignore(f"the initializer '{name}'", f"{model.label} has none of that name")
            continue
        dtype = element_type(tensor.data_type)
        if (array.dtype, array.shape) != (dtype.numpy, tuple(tensor.dims)):
            raise InputError(
                f"the initializer '{name}' is {dtype}{list(tensor.dims)}; give an array like that"
            )
        tensor.CopyFrom(onnx.numpy_helper.from_array(array, name))
    return replace(model, proto=proto, file=None)


def _check_entry(key: str) -> None:
    if not key.startswith(_NEUTRAL_ENTRIES):
        ignore(f"the configuration entry {key}")


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise InputError(f"the options have no configuration entry {key}")
    return entries[key]
