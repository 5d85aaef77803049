"""`torch.compile(model, backend="dotfuse")`, for inference. torch finds it by an entry point."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from dotfuse.dialects.errors import UnsupportedError
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.recent import Recent
from dotfuse.session import InferenceSession

_KEPT = 16


def compile_graph(
    graph: Any, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., list[Any]]:
    """Compiles on first use for each set of shapes. `options` are those of InferenceSession.

    Parameters are compiled in as weights, and compiled again once torch sees them change.
    """
    compiled = Recent[_Compiled](_KEPT)

    def run(*arguments: Any) -> list[Any]:
        key = tuple(map(_identity, arguments))
        found = compiled.get(
            lambda known: known.key == key, lambda: _Compiled(key, graph, arguments, options or {})
        )
        return found(arguments)

    return run


def _is_data(argument: Any) -> bool:
    """Whether this is a tensor other than a parameter or a buffer of the model."""
    if not isinstance(argument, torch.Tensor) or isinstance(argument, torch.nn.Parameter):
        return False
    return not getattr(argument, "_dynamo_static_input_type", None)


def _identity(argument: Any) -> Hashable:
    if not isinstance(argument, torch.Tensor):
        return repr(argument)
    if _is_data(argument):
        return tuple(argument.shape)
    return argument.data_ptr(), None if argument.is_inference() else argument._version


class _Compiled:
    """A graph compiled for one set of shapes and weights."""

    def __init__(
        self, key: Hashable, graph: Any, arguments: Sequence[Any], options: Mapping[str, Any]
    ) -> None:
        self.key = key
        self._positions = [i for i, argument in enumerate(arguments) if _is_data(argument)]
        tensors = {i: x.detach() for i, x in enumerate(arguments) if isinstance(x, torch.Tensor)}
        self._device = next((x.device for x in tensors.values()), "cpu")
        examples = tuple(tensors.pop(i).clone() for i in self._positions)
        self._weights = tensors  # Held, so that no other weight comes to have their addresses.
        module = torch.nn.Module().eval()
        for i, weight in tensors.items():
            module.register_buffer(f"w{i}", weight)

        def forward(*data: Any) -> Any:
            given = dict(zip(self._positions, data, strict=True))
            given |= {i: getattr(module, f"w{i}") for i in tensors}
            return graph(*(given.get(i, argument) for i, argument in enumerate(arguments)))

        module.forward = forward
        self._session = InferenceSession(_exported(module, examples), **options)
        self._names = [described.name for described in self._session.get_inputs()]

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        arrays = (_to_numpy(arguments[i]) for i in self._positions)
        results = self._session.run(None, dict(zip(self._names, arrays, strict=True)))
        return [_to_torch(result).to(self._device) for result in results]


def _exported(module: Any, examples: tuple[Any, ...]) -> Any:
    with torch.no_grad():
        program = torch.export.export(module, examples).run_decompositions({})
    signature = program.graph_signature
    if signature.user_inputs_to_mutate or signature.buffers_to_mutate:
        raise UnsupportedError(
            "the model changes an input or a buffer in place; call model.eval(), or clone the input"
        )
    return torch.onnx.export(program, verbose=False).model_proto


def _to_numpy(tensor: Any) -> Array:
    """By way of bytes, since torch hands numpy no bf16 or fp8."""
    dtype = DType.of(str(tensor.dtype).removeprefix("torch."))
    flat: Array = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    return flat.view(dtype.numpy).reshape(tensor.shape)


def _to_torch(array: Array) -> Any:
    flat = torch.from_numpy(array.reshape(-1).view("uint8"))
    return flat.view(getattr(torch, array.dtype.name)).reshape(array.shape)
