"""A graph compiled for one set of weights, and for the sizes that its export holds at."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

import onnx
import torch

from dotfuse.dialects.dims import MAX_LENGTH, Dim
from dotfuse.dialects.onnx.interface import declared_dims
from dotfuse.onnxruntime.session import InferenceSession
from dotfuse.torch_backend.export import Exported
from dotfuse.torch_backend.tensors import HOST, Exchange, card_of
from dotfuse.torch_backend.writes import Overlaps

_address, _version = torch.Tensor.data_ptr, attrgetter("_version")


class Compiled:
    def __init__(
        self, exported: Exported, arguments: Sequence[Any], options: Mapping[str, Any]
    ) -> None:
        self._exported, self._roles = exported, exported.roles
        # Held, so that no other weight comes to have their addresses.
        self._weights = {i: arguments[i].detach() for i in self._roles.weights}
        self._counted = [i for i, weight in self._weights.items() if not weight.is_inference()]
        self._stamp, self._numbers = self._stamp_of(arguments), self._numbers_of(arguments)
        traced = [node.meta["val"] for node in exported.outputs]
        self._places = [getattr(value, "device", HOST) for value in traced]
        self._scalars = [i for i, value in enumerate(traced) if not isinstance(value, torch.Tensor)]
        self._is_plain = exported.outputs == exported.results and not exported.writes
        self._overlaps = Overlaps(self._roles, exported.writes, arguments)
        self._exchange: Exchange | None = None
        if exported.model is not None:
            self._open(exported.model, arguments, options)

    def fits(self, arguments: Sequence[Any]) -> bool:
        roles = self._roles
        lens = [length for i in roles.data for length in arguments[i].shape]
        if roles.counts:
            lens += (counts := [arguments[i] for i in roles.counts])
            if min(counts) < 0 or max(counts) > MAX_LENGTH:
                return False
        return (
            self._exported.holds_at(tuple(lens))
            and self._stamp == self._stamp_of(arguments)
            and (not roles.numbers or self._numbers == self._numbers_of(arguments))
        )

    def changed_weights(self, arguments: Sequence[Any]) -> list[int]:
        positions = [*self._roles.weights, *self._counted]
        return _differing(positions, self._stamp, self._stamp_of(arguments))

    def changed_numbers(self, arguments: Sequence[Any]) -> list[int]:
        return _differing(self._roles.numbers, self._numbers, self._numbers_of(arguments))

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        if self._is_plain:
            return self._outputs(arguments)
        exported = self._exported
        if exported.writes:
            self._overlaps.check(arguments)
        values = dict(zip(exported.outputs, self._outputs(arguments), strict=True))
        for position, writes in exported.writes.items():
            for write in writes:
                write.apply(arguments[position].detach(), values)
        return list(torch.fx.map_arg(exported.results, values.__getitem__))

    def _outputs(self, arguments: Sequence[Any]) -> list[Any]:
        if self._exchange is None:
            return []
        outputs = self._exchange.call(self._inputs(arguments))
        for position in self._scalars:
            outputs[position] = outputs[position].item()
        return outputs

    def _inputs(self, arguments: Sequence[Any]) -> list[Any]:
        tensors = [arguments[i] for i in self._roles.data]
        if self._roles.counts:
            place = self._exchange.place if self._exchange else HOST
            tensors += [torch.empty(arguments[i], 0, device=place) for i in self._roles.counts]
        return tensors

    def _open(
        self, model: onnx.ModelProto, arguments: Sequence[Any], options: Mapping[str, Any]
    ) -> None:
        typical = {
            dim: Dim(typical=length)
            for info, tensor in zip(model.graph.input, self._inputs(arguments), strict=True)
            for dim, length in zip(declared_dims(info), tensor.shape, strict=True)
            if isinstance(dim, str)
        }
        tensors = [*self._weights.values(), *(arguments[i] for i in self._roles.data)]
        chosen = {"dims": typical, **_where(tensors, options), **options}
        builds = InferenceSession(model, **chosen)._builds
        self._exchange = Exchange(builds, [x.name for x in model.graph.input], self._places)
        if away := {x.device for x in tensors} - {HOST, self._exchange.place}:
            message = f"tensors on {away.pop()} pass through the host to reach {builds.target}"
            warnings.warn(f"dotfuse: {message}", stacklevel=2)

    def _stamp_of(self, arguments: Sequence[Any]) -> list[int]:
        """Each weight's address and torch's count of its edits, which show if it changed."""
        at = arguments.__getitem__
        return [
            *map(_address, map(at, self._roles.weights)),
            *map(_version, map(at, self._counted)),
        ]

    def _numbers_of(self, arguments: Sequence[Any]) -> list[str]:
        numbers = (arguments[i] for i in self._roles.numbers)
        return [repr(x.item() if isinstance(x, torch.Tensor) else x) for x in numbers]


def _where(tensors: Sequence[Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """The options for the card that holds the model, unless the user has chosen a device."""
    if options.get("target") not in (None, "cuda") or options.keys() & {"arch", "providers"}:
        return {}
    if not (card := card_of(tensors)):
        return {}
    return {"device": card, "tf32": _allows_tf32() and not options.get("plain_f32")}


def _allows_tf32() -> bool:
    """One switch serves dots and convolutions here, so torch must allow it for both."""
    settings = torch.backends.cuda.matmul, getattr(torch.backends.cudnn, "conv", None)
    return all(getattr(setting, "fp32_precision", None) == "tf32" for setting in settings)


def _differing(positions: Sequence[int], old: Sequence[Any], new: Sequence[Any]) -> list[int]:
    return sorted({i for i, a, b in zip(positions, old, new, strict=True) if a != b})
