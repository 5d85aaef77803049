"""ONNX's backend interface: `dotfuse.backend.prepare(model).run(inputs)`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from dotfuse.dialects.errors import InputError
from dotfuse.dialects.onnx.registry import NEWEST_OPSET
from dotfuse.onnxruntime.session import InferenceSession
from dotfuse.runtime.devices import probe


class _PinningSession(InferenceSession):
    """ONNX's runner gives a model one or two sets of inputs, so each is compiled as it is."""

    _opens_dims = False


class BackendRep(base.BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._inputs = [described.name for described in session.get_inputs()]
        self._results = base.namedtupledict("Outputs", [x.name for x in session.get_outputs()])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes inputs by name, by position, or one alone. Results are by position or name."""
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, Sequence) else [inputs]
            if len(given) != len(self._inputs):
                raise InputError(f"{len(given)} input(s) were given for {self._inputs}")
            inputs = dict(zip(self._inputs, given, strict=True))
        return self._results(*self._session.run(None, inputs))


class Backend(base.Backend):
    """A device is a target's name, in either case: `CPU`, `CUDA`, `VULKAN`, `ROCM` or `REF`."""

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """Returns an object whose `run(inputs)` runs the model, as ONNX's backend interface asks.

        `device` is the name of a target, and other keywords are those of `InferenceSession`. The
        `rtol` and `atol` that ONNX's test runner adds are ignored.
        """
        options = {name: value for name, value in kwargs.items() if name not in ("rtol", "atol")}
        return BackendRep(_PinningSession(model, target=_target(device), **options))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: object = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        names, helper = [name for name in node.input if name], onnx.helper
        given = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=True))
        types = {name: np.asarray(value).dtype for name, value in given.items()}
        graph = helper.make_graph(
            [node],
            "node",
            [
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)
                for name, dtype in types.items()
            ],
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        opset = helper.make_opsetid("", kwargs.pop("opset_version", NEWEST_OPSET))
        return cls.prepare(helper.make_model(graph, opset_imports=[opset]), device, **kwargs).run(
            given
        )

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return _target(device) in {"ref", *(found.api for found in probe())}


def _target(device: str) -> str:
    return device.lower().removesuffix(":0")


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
