"""ncnn on Vulkan, with its default f16 options. It takes one image at a time."""

import struct
from collections import Counter
from pathlib import Path

import ncnn
import numpy as np
import onnx

from benchmarks.catalog import ModelCase
from benchmarks.contestants.base import Contestant
from benchmarks.workers import Unavailable
from dotfuse.dialects.files import write_atomically
from dotfuse.dialects.ir.dtypes import Array

_PARAM_MAGIC = 7767517
_F32_FOLLOWS = struct.pack("<I", 0)
_FUSED_ACTIVATIONS = {"Relu": "9=1", "Clip": "9=3 -23310=2,0.0,6.0"}  # Every Clip is a ReLU6.


class Vulkan(Contestant):
    def __init__(self, case: ModelCase, param: Path) -> None:
        super().__init__()
        if ncnn.get_gpu_count() == 0:
            raise Unavailable("ncnn finds no Vulkan device")
        self.device = ncnn.get_gpu_info(ncnn.get_default_gpu_index()).device_name()
        self._images = case.inputs()["images"]
        self._net = ncnn.Net()
        self._net.opt.use_vulkan_compute = True
        if self._net.load_param(str(param)) or self._net.load_model(str(param.with_suffix(".bin"))):
            raise RuntimeError(f"ncnn cannot load {param}")

    def output(self) -> Array:
        return np.stack([self._classify(image) for image in self._images])

    def _classify(self, image: Array) -> Array:
        with self._net.create_extractor() as extractor:
            extractor.input("images", ncnn.Mat(image))
            status, logits = extractor.extract("output")
            if status:
                raise RuntimeError(f"ncnn failed with status {status}")
            return np.array(logits)


def convert(source: Path, param: Path) -> None:
    """Writes a convolutional network of the catalog as ncnn's converter would optimize it."""
    graph = onnx.load(source).graph
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    nodes = [node for node in graph.node if node.op_type != "Constant"]
    uses = Counter(name for node in nodes for name in node.input)
    blobs = {"images": ["images"]}  # A blob has one reader, so a shared value is split.
    layers, weights, blob_count = ["Input images 0 1 images"], [], 1
    while nodes:
        node = nodes.pop(0)
        kind, settings = _describe(node, constants)
        inputs = [blobs[name].pop() for name in node.input if name in blobs]
        if node.op_type in ("Conv", "Gemm"):
            weights += [_F32_FOLLOWS, *(constants[name].tobytes() for name in node.input[1:])]
            if nodes and nodes[0].op_type in _FUSED_ACTIVATIONS:
                node = nodes.pop(0)
                settings += " " + _FUSED_ACTIVATIONS[node.op_type]
        value = node.output[0]
        blob = f"b{len(layers)}" if nodes else "output"
        layers.append(f"{kind} {blob} {len(inputs)} 1 {' '.join(inputs)} {blob} {settings}")
        blobs[value] = [blob]
        blob_count += 1
        if uses[value] > 1:
            blobs[value] = [f"{blob}_{use}" for use in range(uses[value])]
            layers.append(f"Split {blob}_split 1 {uses[value]} {blob} {' '.join(blobs[value])}")
            blob_count += uses[value]
    write_atomically(param.with_suffix(".bin"), b"".join(weights))
    write_atomically(param, "\n".join([f"{_PARAM_MAGIC}\n{len(layers)} {blob_count}", *layers, ""]))


def _describe(node: onnx.NodeProto, constants: dict[str, Array]) -> tuple[str, str]:
    """A layer's type and its numbered settings. Windows are square."""
    first = {attribute.name: (*attribute.ints, attribute.i)[0] for attribute in node.attribute}
    match node.op_type:
        case "Conv":
            kernel = constants[node.input[1]]
            settings = f"0={len(kernel)} 1={first['kernel_shape']} 3={first['strides']}"
            settings += f" 4={first['pads']} 5=1 6={kernel.size}"
            if first["group"] > 1:
                return "ConvolutionDepthWise", f"{settings} 7={first['group']}"
            return "Convolution", settings
        case "Gemm":
            matrix = constants[node.input[1]]
            return "InnerProduct", f"0={len(matrix)} 1=1 2={matrix.size}"
        case "MaxPool":
            return (
                "Pooling",
                f"1={first['kernel_shape']} 2={first['strides']} 3={first['pads']} 5=1",
            )
        case "GlobalAveragePool":
            return "Pooling", "0=1 4=1"
        case "Add":
            return "BinaryOp", "0=0"
        case "Relu":
            return "ReLU", ""
        case "Flatten":
            return "Flatten", ""
    raise NotImplementedError(f"no ncnn layer is written for {node.op_type}")
