"""onnxruntime's InferenceSession, for models whose inputs vary in shape."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from dotfuse.builds import Builds
from dotfuse.dialects.dims import Dim
from dotfuse.dialects.errors import InputError
from dotfuse.dialects.ir.arguments import as_argument, check_names
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.keys import KEY
from dotfuse.dialects.ir.protocols import Target
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.onnx.interface import declared_dims, required_inputs
from dotfuse.dialects.onnx.model import Model, ModelSource
from dotfuse.dialects.program import Program
from dotfuse.pipelines.targets import get_target
from dotfuse.runtime.devices import probe

_PROVIDERS = {
    "CPUExecutionProvider": "cpu",
    "CUDAExecutionProvider": "cuda",
    "TensorrtExecutionProvider": "cuda",
    "MIGraphXExecutionProvider": "rocm",
    "ROCMExecutionProvider": "rocm",
    "DmlExecutionProvider": "vulkan",
    "WebGpuExecutionProvider": "vulkan",
}


@dataclass(frozen=True)
class NodeArg:
    """An input or an output, as onnxruntime describes one."""

    name: str
    type: str
    shape: list[int | str | None]

    @staticmethod
    def of(info: onnx.ValueInfoProto) -> NodeArg:
        element = onnx.TensorProto.DataType.Name(info.type.tensor_type.elem_type).lower()
        return NodeArg(info.name, f"tensor({element})", declared_dims(info))


class InferenceSession:
    """Runs an ONNX model at any shape. The first call compiles it, with its dimensions open.

    Where one cannot stay open it warns once, and compiles for each size; the `keep` latest
    compiles stay loaded. `dims` are those of `parse_onnx`, and `options` those of `get_target`.
    `prepare` may change each imported program first, as `quantize_fp16` does. With no `target`,
    onnxruntime's `providers` choose one; its `sess_options` are accepted and have no effect.
    Threads may share a session, and only a call that needs a compile waits for one.
    """

    _opens_dims = True

    def __init__(
        self,
        model: ModelSource,
        sess_options: object = None,
        providers: Sequence[str | tuple[str, Any]] | None = None,
        *,
        target: str | Target | None = None,
        dims: Mapping[str, int | Dim] | None = None,
        prepare: Callable[[Program], object] | None = None,
        keep: int = 16,
        data_folder: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        self._model = Model.open(model, data_folder)
        if target is None or isinstance(target, str):
            target = get_target(target or _first_present(providers or ()), **options)
        elif options:
            raise InputError(f"give {', '.join(options)} to get_target when you make the target")
        self._builds = Builds(
            self._model, target, prepare, dims or {}, keep=max(keep, 1), opens=self._opens_dims
        )
        self._outputs = [info.name for info in self._model.proto.graph.output]
        self._model.tensors.open_files(self._model.proto)

    def get_inputs(self) -> list[NodeArg]:
        return [NodeArg.of(info) for info in required_inputs(self._model.proto.graph)]

    def get_outputs(self) -> list[NodeArg]:
        return [NodeArg.of(info) for info in self._model.proto.graph.output]

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Array]:
        """The outputs with these names, or with none given all of them."""
        for name in output_names or ():
            if name not in self._outputs:
                known = ", ".join(self._outputs)
                raise InputError(f"there is no output named {name}; the outputs are {known}")
        results = self._builds.run(self._arrays(input_feed), input_feed.get(KEY))
        return [results[self._outputs.index(name)] for name in output_names or self._outputs]

    def _arrays(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        """The inputs in the model's order and types. One that has an initializer is optional."""
        every, required = self._builds.declared, self._builds.required
        taken = {name: x for name, x in every.items() if name in required or name in feed}
        check_names(taken, {name: x for name, x in feed.items() if name != KEY})
        arrays = {}
        for name, declared in taken.items():
            try:
                lens = np.shape(feed[name])
            except ValueError as error:
                raise InputError(f"input '{name}' is not an array: {error}") from error
            arrays[name] = as_argument(name, Shape(declared.dtype, lens), feed[name])
        return arrays


def _first_present(providers: Sequence[str | tuple[str, Any]]) -> str | None:
    """The target of the first provider that has a device here. The CPU is always the last."""
    if not providers:
        return None
    targets = (_PROVIDERS.get(x if isinstance(x, str) else x[0]) for x in providers)
    present = {device.api for device in probe()}
    return next((target for target in targets if target in present), "cpu")
