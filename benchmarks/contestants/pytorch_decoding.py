"""torch.compile as a language model's engine: f16, a static cache, and CUDA graphs.

The weights of q, k and v are merged, as are those of the gate and its partner. The parts of a
layer are compiled once for all layers, and a step takes the fastest of several attentions.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch._inductor.config
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.decode_cases import DecodeCase, Figures
from benchmarks.networks.llama import rms_norm, rotary_tables, rotated, seeded
from benchmarks.workers import Unavailable
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.runtime.timing import time_calls

_IN_FLIGHT = 16
_compiled = partial(torch.compile, dynamic=False, fullgraph=True)

_Attention = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


@_compiled
def _start(
    ids: Tensor, at: Tensor, table: Tensor, frequencies: Tensor, slots: Tensor
) -> list[Tensor]:
    x = functional.embedding(ids, table)
    bias = torch.where(slots <= at[-1], 0, -torch.inf).half()[None, None, None]
    return [x, torch.zeros_like(x), bias, *rotary_tables(frequencies, at[None], x.dtype)]


@_compiled
def _project(
    x: Tensor, change: Tensor, own: dict[str, Tensor], at: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor]:
    """A layer's change is added by the next one, so that the sum fuses with the norm."""
    x, (_, shared, _, width) = x + change, own["keys"].shape
    heads = functional.linear(rms_norm(x, own["pre"]), own["qkv"]).unflatten(2, (-1, width))
    q, k, v = heads.transpose(1, 2).tensor_split([-2 * shared, -shared], 1)
    own["keys"][:, :, at], own["values"][:, :, at] = rotated(k, cos, sin), v
    return x, rotated(q, cos, sin)


@_compiled
def _mix(x: Tensor, mixed: Tensor, own: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    x = x + functional.linear(mixed.transpose(1, 2).flatten(2), own["out"])
    gate, up = functional.linear(rms_norm(x, own["post"]), own["gated"]).chunk(2, -1)
    return x, functional.linear(functional.silu(gate) * up, own["down"])


@_compiled
def _end(x: Tensor, change: Tensor, gain: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    logits = functional.linear(rms_norm(x + change, gain), table)
    return logits, logits.argmax(-1)


def _by(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """One token's queries see the cache through the bias. A prompt's see only its own part."""
    with sdpa_kernel(backend):
        if (count := q.shape[2]) == 1:
            return functional.scaled_dot_product_attention(q, k, v, bias, enable_gqa=True)
        k, v = k[:, :, :count], v[:, :, :count]
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


@_compiled
def _by_products(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    scores = q.reshape(1, k.shape[1], -1, q.shape[3]) @ k.mT * q.shape[3] ** -0.5 + bias
    return (scores.softmax(-1) @ v).view(q.shape)


class Decoding:
    """Tuned, it lets coordinate descent write its own thin dots, and only a step is timed."""

    def __init__(self, case: DecodeCase, tuned: bool) -> None:
        if not torch.cuda.is_available():
            raise Unavailable("torch finds no GPU")
        torch.set_grad_enabled(False)
        sizes, self._tuned = case.sizes, tuned
        self._weights = weights = {x.name: x.value for x in seeded(sizes)}
        self._slots = torch.arange(case.capacities[0], device="cuda")
        merged = {"qkv": "qkv", "out": ["out"], "gated": ["gate", "up"], "down": ["down"]}
        cache = torch.zeros(1, sizes.shared_heads, len(self._slots), sizes.head_width).half()
        self._layers = [
            {
                key: torch.cat([weights.pop(f"{x}{n}").T for x in names]).contiguous()
                for key, names in merged.items()
            }
            | {name: weights[f"{name}{n}"] for name in ("pre", "post")}
            | {name: cache.cuda() for name in ("keys", "values")}
            for n in range(sizes.layers)
        ]
        tokens, places = torch.from_numpy(case.tokens()).cuda(), self._slots[: case.context + 1]
        cudnn, flash = (
            partial(_by, x) for x in (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION)
        )
        with torch.compiler.set_stance("force_eager" if tuned else "default"):
            self._prefill = self._graphs([cudnn, flash], tokens[:, :-1], places[:-1])
        torch._inductor.config.coordinate_descent_tuning = tuned
        self._step = self._graphs(
            [cudnn, _by_products], tokens[:, -1:].clone(), places[-1:].clone()
        )

    def logits(self) -> Array:
        """With each attention."""
        pairs = zip(self._prefill, self._step, strict=True)
        found = [torch.cat([prefill.replay(), step.replay()]) for prefill, step in pairs]
        logits: Array = torch.stack(found).cpu().numpy()
        return logits

    def measure(self, profile: bool) -> Figures:
        token = min(graph.seconds(_IN_FLIGHT) for graph in self._step)
        prefill = None if self._tuned else min(graph.seconds(1) for graph in self._prefill)
        return Figures(torch.cuda.get_device_name(), [token], prefill)

    def _graphs(self, attentions: list[_Attention], ids: Tensor, at: Tensor) -> list["_Graph"]:
        return [_Graph(partial(self._forward, attention, ids, at)) for attention in attentions]

    def _forward(self, attention: _Attention, ids: Tensor, at: Tensor) -> Tensor:
        table, frequencies = self._weights["embeddings"], self._weights["frequencies"]
        x, change, bias, cos, sin = _start(ids, at, table, frequencies, self._slots)
        for own in self._layers:
            x, q = _project(x, change, own, at, cos, sin)
            x, change = _mix(x, attention(q, own["keys"], own["values"], bias), own)
        logits: Tensor = _end(x[:, -1], change[:, -1], self._weights["final"], table)[0]
        return logits


class _Graph:
    def __init__(self, forward: Callable[[], Tensor]) -> None:
        self._graph, self._forward = torch.cuda.CUDAGraph(), forward
        forward()  # Compiling and tuning cannot be captured.
        with torch.cuda.graph(self._graph):
            self._logits = forward()

    def replay(self, times: int = 1) -> Tensor:
        for _ in range(times):
            self._graph.replay()
        torch.cuda.synchronize()
        return self._logits

    def seconds(self, in_flight: int) -> float:
        return time_calls(partial(self.replay, in_flight), 0.3).median / in_flight
