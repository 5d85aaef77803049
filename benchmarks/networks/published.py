"""Builds the networks of the wide set with their own libraries, and exports them."""

import tempfile
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.wide import Published
from benchmarks.workers import Unavailable

_NEARLY_ZERO = 1e-3
_IMAGE_SIZE = 4
"""At this size a swish is nearly a ReLU. Near 1 it grows faster than its input, and many layers of
that magnify rounding errors a hundredfold."""


class _OneResult(nn.Module):
    """Takes the inputs in order, and gives the first result."""

    def __init__(self, network: nn.Module, published: Published) -> None:
        super().__init__()
        self.network, self._method, self._names = network, published.method, list(published.inputs)

    def forward(self, *inputs: Tensor) -> Tensor:
        result = getattr(self.network, self._method)(**dict(zip(self._names, inputs, strict=True)))
        return result if isinstance(result, Tensor) else result[0]


def build(published: Published) -> nn.Module:
    """With seeded weights. None is constant, so that a dropped bias or branch shows."""
    torch.manual_seed(0)
    network = _construct(published).eval().requires_grad_(False)
    for module in network.modules():
        for name, tensor in module.named_parameters(recurse=False):
            _seed(module, name, tensor)
    whole = _OneResult(network, published).eval()
    if published.library == "timm" and any(isinstance(x, nn.BatchNorm2d) for x in whole.modules()):
        _rescale_convolutions(whole, published)
    return whole


def export(published: Published, batch: int, path: Path) -> None:
    """At one shape, with the weights in a file beside it. The model's own file comes last."""
    inputs = published.make_inputs(batch, seed=0)
    exported = torch.onnx.export(
        build(published),
        tuple(map(torch.from_numpy, inputs.values())),
        input_names=list(inputs),
        dynamo=True,
        verbose=False,
    )
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        exported.save(Path(folder, path.name), external_data=True)
        for file in sorted(Path(folder).iterdir(), reverse=True):
            file.replace(path.with_name(file.name))


def _construct(published: Published) -> Any:
    try:
        library = import_module(published.library)
    except ModuleNotFoundError as error:
        raise Unavailable(f"it needs {error.name}; install dotfuse[bench-wide]") from error
    name, settings = published.name, published.settings
    match published.library:
        case "timm":
            return library.create_model(name, **settings)
        case "transformers":
            kind = resolve_name(f"transformers.{name}")
            return kind(kind.config_class(**settings))
    return getattr(nn if library is torch else library, name)(**settings)


def _seed(module: nn.Module, name: str, tensor: Tensor) -> None:
    """A library starts some branches at nothing, and others so small that the input is lost."""
    if name == "weight" and isinstance(module, nn.modules.conv._ConvNd | nn.Linear):
        gain = 0.5 if isinstance(module, nn.Linear) else 1.7
        terms = tensor.numel() // len(tensor)
        if getattr(module, "transposed", False):
            terms = tensor.numel() // module.out_channels // torch.tensor(module.stride).prod()
        tensor.normal_(0, float(gain / terms) ** 0.5)
    elif tensor.min() == tensor.max():
        if name.endswith("bias"):
            tensor.normal_(0, 0.05)
        else:
            centre = tensor.max().item()
            tensor.uniform_(0.8, 1.2).mul_(0.25 if abs(centre) < _NEARLY_ZERO else centre)


def _rescale_convolutions(network: nn.Module, published: Published) -> None:
    """To results of a fixed size, or the input would fade, since no batch norm is trained."""

    def rescale(module: nn.Module, _: object, result: Tensor) -> Tensor:
        is_gate = result.shape[-1] == 1
        size = result.square().mean().sqrt() / (1 if is_gate else _IMAGE_SIZE)
        for tensor in module.parameters():
            tensor.div_(size)
        return result / size

    convolutions = (x for x in network.modules() if isinstance(x, nn.Conv2d))
    hooks = [module.register_forward_hook(rescale) for module in convolutions]
    network(*map(torch.from_numpy, published.make_inputs(1, seed=0).values()))
    for hook in hooks:
        hook.remove()
