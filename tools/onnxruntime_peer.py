"""onnxruntime as a peer: it judges results and sets a pace, and never computes one for dotfuse."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from dotfuse.dialects.errors import InputError
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.keys import KEY
from dotfuse.dialects.program import Source

ONNXRUNTIME = "onnxruntime"
_PROVIDERS = {
    "cuda": "CUDAExecutionProvider",
    "rocm": "MIGraphXExecutionProvider",
    "vulkan": "WebGpuExecutionProvider",
}


class Peer:
    """A session on the provider for `target` if that is installed, and otherwise on the CPU.

    `advice` ends each error, and says what the user can do without onnxruntime.
    """

    def __init__(
        self,
        source: Source,
        advice: str,
        *,
        optimizes: bool,
        target: str = "cpu",
        threads: int | None = None,
    ) -> None:
        self._constants, self._advice = source.constants, advice
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # The user did not ask to send any.
        try:
            import onnxruntime
        except ImportError as error:
            raise InputError(
                f"--against onnxruntime needs that package ({error}); "
                f"run `pip install onnxruntime`, or {advice}"
            ) from error
        options = onnxruntime.SessionOptions()
        if not optimizes:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = threads or 0
        options.log_severity_level = 4  # Its errors are raised as well as logged.
        if source.data_folder:
            key = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(key, os.fspath(source.data_folder))
        present = [x for x in onnxruntime.get_available_providers() if x == _PROVIDERS.get(target)]
        model = source.model if isinstance(source.model, Path) else source.model.SerializeToString()
        with self._explaining():
            providers = [*present, "CPUExecutionProvider"]
            self.session = onnxruntime.InferenceSession(model, options, providers=providers)
        self.label = f"onnxruntime {onnxruntime.__version__} ({self.session.get_providers()[0]})"

    def feed(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """What the session takes, given a program's inputs."""
        every = {**self._constants, **inputs}
        return {name: np.array(x, order="C") for name, x in every.items() if name != KEY}

    def outputs(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        with self._explaining():
            results = self.session.run(None, self.feed(inputs))
        return {x.name: y for x, y in zip(self.session.get_outputs(), results, strict=True)}

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Its errors have no base class of their own.
            raise InputError(
                f"onnxruntime cannot run this model: {str(error).strip()}\n"
                f"{self._advice[0].upper()}{self._advice[1:]}"
            ) from error
