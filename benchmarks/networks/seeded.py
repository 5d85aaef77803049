"""Builds a network with seeded weights, exports it to ONNX and computes its reference output."""

import warnings
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks import catalog
from benchmarks.networks import convolutional, published, transformers
from benchmarks.wide import Published
from dotfuse.dialects.files import open_atomically


def build(architecture: catalog.Architecture) -> nn.Module:
    """The same f32 network in every process, with activations near unit size at every depth."""
    torch.set_num_threads(min(torch.get_num_threads(), 4))  # Other workers need the cores too.
    if isinstance(architecture, Published):
        return published.build(architecture)
    with torch.device("meta"):
        network = _construct(architecture)
    network.to_empty(device="cpu").eval().requires_grad_(False)
    torch.manual_seed(0)
    for module in network.modules():
        _seed(module)
    for module in network.modules():
        if isinstance(module, convolutional.Residual):
            module.branch[-1].weight.mul_(0.25)  # Or each block would double the variance.
    return network


def export(architecture: catalog.Architecture, path: Path) -> None:
    """Writes ONNX with the dimension `batch` and, for text, `tokens`."""
    inputs = catalog.make_inputs(architecture, batch=1)
    network = build(architecture)
    dims = {0: "batch", 1: "tokens"} if isinstance(architecture, catalog.Bert) else {0: "batch"}
    with warnings.catch_warnings(action="ignore"), open_atomically(path) as file:
        torch.onnx.export(
            network,
            tuple(map(torch.from_numpy, inputs.values())),
            file,
            input_names=list(inputs),
            output_names=["output"],
            dynamic_axes=dict.fromkeys((*inputs, "output"), dims),
            opset_version=17,
            dynamo=False,  # Tracing takes a fraction of the time.
        )


def write_reference(architecture: catalog.Architecture, batch: int, path: Path) -> None:
    """The output in true f32: no TF32, and attention by its definition."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.allow_tf32 = False  # Matrix products have it off already.
    network = build(architecture).to(device)
    inputs = catalog.make_inputs(architecture, batch).values()
    with sdpa_kernel(SDPBackend.MATH):
        output = network(*(torch.from_numpy(x).to(device) for x in inputs))
    with open_atomically(path) as file:
        np.save(file, output.cpu().numpy())


def _construct(architecture: catalog.Architecture) -> nn.Module:
    match architecture:
        case catalog.Bert(_, width, heads, depth, vocabulary):
            return transformers.Bert(vocabulary, catalog.MOST_TOKENS, width, heads, depth)
        case catalog.VisionTransformer(side, patch, width, heads, depth):
            return transformers.VisionTransformer(side, patch, width, heads, depth)
        case catalog.ResNet(_, width, depths):
            return convolutional.resnet(depths, width)
        case catalog.MobileNet():
            return convolutional.mobilenet_v2()


def _seed(module: nn.Module) -> None:
    """Fills the module's own tensors. None is constant, so a dropped bias or scale shows."""
    for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers("", False)]:
        match module, name:
            case nn.Conv2d(), "weight":
                _fill(tensor, (1.7 / tensor[0].numel()) ** 0.5)
            case nn.Linear(), "weight":
                _fill(tensor, (0.5 / module.in_features) ** 0.5)
            case nn.BatchNorm2d() | nn.LayerNorm(), "weight" | "running_var":
                tensor.uniform_(0.8, 1.2)
            case _, "num_batches_tracked":
                tensor.zero_()
            case _, "bias" | "running_mean":
                _fill(tensor, 0.05)
            case _:
                _fill(tensor, 0.5)


def _fill(tensor: torch.Tensor, deviation: float) -> None:
    tensor.uniform_(-deviation * 3**0.5, deviation * 3**0.5)
