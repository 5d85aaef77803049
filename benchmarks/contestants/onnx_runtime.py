"""ONNX Runtime on the CPU, and on Vulkan through its WebGPU provider."""

from pathlib import Path

import onnxruntime as ort

from benchmarks.catalog import ModelCase
from benchmarks.contestants.base import Contestant, comparison_for
from benchmarks.measured_cases import MeasuredCase
from benchmarks.sort_cases import SortCase
from benchmarks.workers import Unavailable
from dotfuse.dialects.files import write_atomically
from dotfuse.dialects.ir.dtypes import Array

_ERRORS_ONLY = 3


class _Session(Contestant):
    def __init__(
        self, case: ModelCase | SortCase | MeasuredCase, model: Path, options: ort.SessionOptions
    ) -> None:
        super().__init__()
        options.log_severity_level = _ERRORS_ONLY
        for name, size in case.dims.items() if isinstance(case, ModelCase) else ():
            options.add_free_dimension_override_by_name(name, size)
        self._inputs, self._compared = case.inputs(), comparison_for(case)
        self._session = ort.InferenceSession(model, options, enable_fallback=False)

    def output(self) -> Array:
        output: Array = self._session.run(None, self._inputs)[0]
        return output

    def checked(self) -> Array:
        return self._compared(self._session.run(None, self._inputs))


class Cpu(_Session):
    def __init__(self, case: ModelCase | SortCase | MeasuredCase, threads: int) -> None:
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        super().__init__(case, case.onnx.path, options)


class WebGpu(_Session):
    def __init__(self, case: ModelCase, model: Path) -> None:
        import onnxruntime_ep_webgpu as plugin

        name = plugin.get_ep_name()
        ort.register_execution_provider_library("webgpu", plugin.get_library_path())
        devices = [device for device in ort.get_ep_devices() if device.ep_name == name]
        if not devices:
            raise Unavailable("no GPU is listed; try ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1")
        options = ort.SessionOptions()
        options.add_provider_for_devices(devices[:1], {})
        super().__init__(case, model, options)
        if name not in self._session.get_providers():
            raise RuntimeError("the session fell back to the CPU")
        self.output()  # The first call compiles the shaders.


def convert_to_f16(source: Path, destination: Path) -> None:
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16

    model = convert_float_to_float16(onnx.load(source), keep_io_types=True)
    write_atomically(destination, model.SerializeToString())


def quantize_to_int8(source: Path, destination: Path) -> None:
    """Dynamic quantization of the matrix products, which is how language models are published."""
    from onnxruntime.quantization import quantize_dynamic

    # With all 8 bits of the weights, its sums saturate on processors that lack VNNI.
    draft = destination.with_suffix(".draft")
    quantize_dynamic(source, draft, ["MatMul"], per_channel=True, reduce_range=True)
    draft.replace(destination)
