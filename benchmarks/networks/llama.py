"""A Llama with seeded weights, spelled as transformers spells it, and its exports.

The weights lie exactly on a 4-bit grid, so the f16 and the int4 model have one reference.
"""

import io
import warnings
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import onnx
import torch
from onnx import helper
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.decode_cases import BLOCK, DecodeCase, Llama
from dotfuse.dialects.ir.dtypes import Array

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_DATA_FILE = "llama.data"
_MICROSOFT = "com.microsoft"


def rms_norm(x: Tensor, gain: Tensor) -> Tensor:
    wide = x.to(torch.float32)
    return gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin


def rotary_tables(frequencies: Tensor, positions: Tensor, dtype: torch.dtype) -> list[Tensor]:
    column = frequencies[None, :, None].expand(positions.shape[0], -1, 1)
    angles = (column @ positions[:, None, :].float()).transpose(1, 2)
    angles = torch.cat((angles, angles), -1)
    return [table.to(dtype).unsqueeze(1) for table in (angles.cos(), angles.sin())]


class Network(nn.Module):
    """Its weights are [depth, columns], as an exporter's constant folding leaves them."""

    def __init__(self, sizes: Llama, weights: dict[str, Tensor]) -> None:
        super().__init__()
        self.sizes = sizes
        self.weights = nn.ParameterDict(weights).requires_grad_(False)

    def forward(self, ids: Tensor, mask: Tensor, positions: Tensor, *past: Tensor) -> list[Tensor]:
        x = functional.embedding(ids, self.weights["embeddings"])
        cos, sin = rotary_tables(self.weights["frequencies"], positions, x.dtype)
        keys = torch.arange(past[0].shape[2] + ids.shape[1], device=ids.device)
        queries = torch.arange(past[0].shape[2], keys.shape[0], device=ids.device)
        visible = (keys <= queries[:, None]) & mask.bool()[:, None, None, keys]
        bias = torch.where(visible, x.new_zeros(()), torch.finfo(x.dtype).min)
        present: list[Tensor] = []
        for layer in range(self.sizes.layers):
            own = {n: self.weights[f"{n}{layer}"] for n in (*self.sizes.matrices(), "pre", "post")}
            normed = rms_norm(x, own["pre"])
            q, k, v = (self._heads(normed @ own[name]) for name in "qkv")
            new = zip(past[2 * layer : 2 * layer + 2], (rotated(k, cos, sin), v), strict=True)
            present += [torch.cat(parts, 2) for parts in new]
            k, v = map(self._repeated, present[-2:])
            mixed = functional.scaled_dot_product_attention(rotated(q, cos, sin), k, v, bias)
            x = x + mixed.transpose(1, 2).reshape(*ids.shape, -1) @ own["out"]
            normed = rms_norm(x, own["post"])
            x = x + (functional.silu(normed @ own["gate"]) * (normed @ own["up"])) @ own["down"]
        return [rms_norm(x, self.weights["final"]) @ self.weights["embeddings"].T, *present]

    def _heads(self, x: Tensor) -> Tensor:
        return x.view(*x.shape[:2], -1, self.sizes.head_width).transpose(1, 2)

    def _repeated(self, x: Tensor) -> Tensor:
        batch, heads, length, width = x.shape
        copies = self.sizes.heads // self.sizes.shared_heads
        spread = x[:, :, None].expand(batch, heads, copies, length, width)
        return spread.reshape(batch, heads * copies, length, width)


class Seeded(NamedTuple):
    name: str
    value: Tensor
    parts: tuple[Tensor, ...] = ()
    """Of a matrix: its codes, scales and zero points, as MatMulNBits takes them."""


def seeded(sizes: Llama) -> Iterator[Seeded]:
    """The same weights in every process."""
    random = torch.Generator(DEVICE).manual_seed(0)

    def uniform(low: float, high: float, *lens: int) -> Tensor:
        return torch.empty(lens, device=DEVICE).uniform_(low, high, generator=random).half()

    def matrix(depth: int, columns: int) -> tuple[Tensor, tuple[Tensor, ...]]:
        lens, kind = (columns, depth // BLOCK), {"dtype": torch.uint8, "device": DEVICE}
        codes = torch.randint(0, 16, (*lens, BLOCK), generator=random, **kind)
        zeros = torch.randint(7, 9, lens, generator=random, **kind)
        scales = uniform(0.1 * depth**-0.5, 0.2 * depth**-0.5, *lens)
        rows = ((codes.half() - zeros.half()[..., None]) * scales[..., None]).flatten(1)
        packed = [x[..., ::2] | x[..., 1::2] << 4 for x in (codes, zeros)]
        return rows, (packed[0], scales, packed[1])

    exponents = torch.arange(0, sizes.head_width, 2, device=DEVICE) / sizes.head_width
    yield Seeded("frequencies", 500000.0**-exponents)
    yield Seeded("embeddings", *matrix(sizes.width, sizes.vocabulary))
    yield Seeded("final", uniform(0.8, 1.2, sizes.width))
    for layer in range(sizes.layers):
        for name in ("pre", "post"):
            yield Seeded(f"{name}{layer}", uniform(0.8, 1.2, sizes.width))
        for name, lens in sizes.matrices().items():
            rows, parts = matrix(*lens)
            yield Seeded(f"{name}{layer}", rows.T.contiguous(), parts)


def _arguments(sizes: Llama, ids: Tensor, past: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
    lens, end = (1, sizes.shared_heads, past, sizes.head_width), past + ids.shape[1]
    cache = [torch.zeros(lens, dtype=dtype) for _ in range(2 * sizes.layers)]
    made = ids, torch.ones(1, end, dtype=torch.int64), torch.arange(past, end)[None], *cache
    return tuple(x.to(DEVICE) for x in made)


class Reference:
    """In f32, with no cache."""

    def __init__(self, case: DecodeCase) -> None:
        network = Network(case.sizes, {x.name: x.value.float() for x in seeded(case.sizes)})
        arguments = _arguments(case.sizes, torch.from_numpy(case.tokens()), 0, torch.float32)
        self._logits: Array = network(*arguments)[0][0, -2:].cpu().numpy()

    def logits(self) -> Array:
        """Of the prompt's last token, and of the step after it."""
        return self._logits


def export(case: DecodeCase) -> None:
    """Writes the f16 model, and the int4 one as onnxruntime's quantizer would make it from that."""
    weights = list(seeded(case.sizes))
    model = _traced(Network(case.sizes, {x.name: x.value for x in weights}))
    stored = {}
    with (case.work / _DATA_FILE).open("wb") as file:
        for name, value, parts in weights:
            for suffix, tensor in zip(
                ("", ".codes", ".scales", ".zeros"), (value, *parts), strict=False
            ):
                stored[f"weights.{name}{suffix}"] = _written(file, tensor.cpu().numpy())
    _save(model, stored, case, "f16")
    _quantize(model, stored)
    _save(model, stored, case, "int4")


def _traced(network: Network) -> onnx.ModelProto:
    """Its weights are left as inputs."""
    sizes = network.sizes
    caches = [f"{layer}.{kind}" for layer in range(sizes.layers) for kind in ("key", "value")]
    new, whole = {0: "batch_size", 1: "sequence_length"}, "past_sequence_length + sequence_length"
    inputs = {"input_ids": new, "attention_mask": new | {1: whole}, "position_ids": new}
    inputs |= {f"past_key_values.{x}": {0: "batch_size", 2: "past_sequence_length"} for x in caches}
    outputs = {"logits": new} | {f"present.{x}": {0: "batch_size", 2: whole} for x in caches}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network,
            _arguments(sizes, torch.zeros(1, 2, dtype=torch.int64), 3, torch.float16),
            file := io.BytesIO(),
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes=inputs | outputs,
            opset_version=18,
            export_params=False,
            do_constant_folding=False,
            dynamo=False,
        )
    return onnx.load_from_string(file.getvalue())


def _written(file: BinaryIO, array: Array) -> onnx.TensorProto:
    kind, external = helper.np_dtype_to_tensor_dtype(array.dtype), onnx.TensorProto.EXTERNAL
    tensor = onnx.TensorProto(dims=array.shape, data_type=kind, data_location=external)
    file.write(bytes(-file.tell() % 64))
    for key, value in {
        "location": _DATA_FILE,
        "offset": file.tell(),
        "length": array.nbytes,
    }.items():
        tensor.external_data.add(key=key, value=str(value))
    file.write(np.ascontiguousarray(array).data)
    return tensor


def _quantize(model: onnx.ModelProto, stored: dict[str, onnx.TensorProto]) -> None:
    model.opset_import.add(domain=_MICROSOFT, version=1)
    transposed = {x.output[0]: x.input[0] for x in model.graph.node if x.op_type == "Transpose"}
    for node in list(model.graph.node):
        sources = (transposed.get(name, name) for name in node.input)
        if (name := next((x for x in sources if f"{x}.codes" in stored), None)) is None:
            continue
        codes, *others = (f"{name}.{part}" for part in ("codes", "scales", "zeros"))
        columns, blocks, _ = stored[codes].dims
        form: dict[str, Any] = {"domain": _MICROSOFT, "bits": 4, "block_size": BLOCK}
        if node.op_type == "MatMul":
            inputs = [node.input[0], codes, *others]
            form |= {"K": blocks * BLOCK, "N": columns}
            node.CopyFrom(helper.make_node("MatMulNBits", inputs, node.output, **form))
        elif node.op_type == "Gather":
            rows = stored[f"{name}.rows"] = onnx.TensorProto()
            rows.CopyFrom(stored[codes])
            rows.dims[:] = columns, blocks * BLOCK // 2
            inputs = [f"{name}.rows", node.input[1], *others]
            node.CopyFrom(helper.make_node("GatherBlockQuantized", inputs, node.output, **form))
        else:
            model.graph.node.remove(node)


def _save(
    model: onnx.ModelProto, stored: dict[str, onnx.TensorProto], case: DecodeCase, precision: str
) -> None:
    graph = model.graph
    for weight in [x for x in graph.input if x.name in stored]:
        graph.input.remove(weight)
    del graph.initializer[:]
    for name in sorted(stored.keys() & {name for node in graph.node for name in node.input}):
        stored[name].name = name
        graph.initializer.append(stored[name])
    case.onnx(precision).write_bytes(model.SerializeToString())
