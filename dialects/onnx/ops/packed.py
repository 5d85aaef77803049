"""DequantizePacked, for the block formats of GGUF files that need no large codebook."""

from __future__ import annotations

import math
from collections.abc import Callable

from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.operator import require
from dotfuse.dialects.onnx.node import Ints, Node, Tensor, one_of
from dotfuse.dialects.onnx.registry import converter
from dotfuse.dialects.onnx.tensors import element_type

_IQ4_LEVELS = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]


class _Blocks:
    """Reads the fields of every block, in the order in which they lie."""

    def __init__(self, node: Node, blocks: Tensor) -> None:
        self.node, self._blocks, self._read = node, blocks, 0

    def bytes(self, count: int) -> Tensor:
        self._read += count
        return self.node.part(self._blocks, 1, self._read - count, count)

    def half(self) -> Tensor:
        node = self.node
        low, high = (node.convert(self.bytes(1), DType.U16) for _ in range(2))
        return node.widen(node("bit_cast", node.add(low, node.mul(high, 256)), target_type="f16"))

    def fields(self, bits: int, run: int, runs: int = 1) -> Tensor:
        """Each run of bytes holds that many numbers in its lowest bits, then as many above."""
        node, stored = self.node, self.node.regroup(self.bytes(run * runs), 1, 1, [runs, 1, run])
        shifts = node.constant([[shift] for shift in range(0, 8, bits)], DType.U8)
        shifted = node.elementwise("shift_right", stored, shifts)
        return node.regroup(node.elementwise("bitwise_and", shifted, 2**bits - 1), 1, 3)

    def signed(self, count: int) -> Tensor:
        return self.node.convert(self.bytes(count), DType.I8)

    def scaled(self, codes: Tensor, scales: Tensor, zero: int = 0) -> Tensor:
        """Each of a block's scales serves an equal share of its numbers."""
        node, groups = self.node, scales.shape.lens[1]
        codes = node.regroup(codes, 1, 1, [groups, codes.shape.lens[1] // groups])
        zeros = [node.constant(zero, codes.shape.dtype)] if zero else []
        return node.elementwise("dequantizelinear", codes, node.unsqueeze(scales, 2), *zeros)

    def shifted(self, codes: Tensor, scales: Tensor, offsets: Tensor) -> Tensor:
        return self.node.add(self.scaled(codes, scales), self.node.unsqueeze(offsets, 2))

    def nibbles(self) -> Tensor:
        return self.node.convert(self.fields(4, 16), DType.U4)

    def five_bits(self) -> Tensor:
        return self.node.add(self.node.mul(self.fields(1, 1, 4), 16), self.fields(4, 16))

    def times(self, factor: Tensor, integers: Tensor) -> Tensor:
        return self.node.mul(factor, self.node.convert(integers, DType.F32))


def _q4_0(read: _Blocks) -> Tensor:
    scale = read.half()
    return read.scaled(read.nibbles(), scale, 8)


def _q4_1(read: _Blocks) -> Tensor:
    scale, offset = read.half(), read.half()
    return read.shifted(read.nibbles(), scale, offset)


def _q5_0(read: _Blocks) -> Tensor:
    scale = read.half()
    return read.scaled(read.five_bits(), scale, 16)


def _q5_1(read: _Blocks) -> Tensor:
    scale, offset = read.half(), read.half()
    return read.shifted(read.five_bits(), scale, offset)


def _q8_0(read: _Blocks) -> Tensor:
    scale = read.half()
    return read.scaled(read.signed(32), scale)


def _iq4_nl(read: _Blocks) -> Tensor:
    scale, levels = read.half(), read.node.constant(_IQ4_LEVELS, DType.I8)
    return read.scaled(read.node.take(levels, 0, read.fields(4, 16)), scale)


def _mxfp4(read: _Blocks) -> Tensor:
    node = read.node
    scale = node.widen(node("bit_cast", read.bytes(1), target_type=DType.F8E8M0))
    return read.scaled(node("bit_cast", read.nibbles(), target_type=DType.F4E2M1), scale)


def _q2_k(read: _Blocks) -> Tensor:
    (scales, offsets), codes = read.node.split(read.fields(4, 16), 1, 2), read.fields(2, 32, 2)
    scales, offsets = read.times(read.half(), scales), read.times(read.half(), offsets)
    return read.shifted(codes, scales, read.node("neg", offsets))


def _six_bit_parameters(read: _Blocks) -> tuple[Tensor, Tensor]:
    """Eight scales and offsets. The last four of each keep their top bits above the first four."""
    node, factors = read.node, (read.half(), read.half())
    firsts, lasts = (read.bytes(4), read.bytes(4)), node.split(read.fields(4, 4), 1, 2)
    found = []
    for factor, first, last in zip(factors, firsts, lasts, strict=True):
        last = node.add(last, node.mul(node.elementwise("shift_right", first, 6), 16))
        integers = node.concat([node.elementwise("bitwise_and", first, 63), last], 1)
        found.append(read.times(factor, integers))
    return found[0], node("neg", found[1])


def _q4_k(read: _Blocks) -> Tensor:
    parameters = _six_bit_parameters(read)
    return read.shifted(read.node.convert(read.fields(4, 32, 4), DType.U4), *parameters)


def _q5_k(read: _Blocks) -> Tensor:
    parameters, high = _six_bit_parameters(read), read.node.mul(read.fields(1, 32), 16)
    return read.shifted(read.node.add(high, read.fields(4, 32, 4)), *parameters)


def _q6_k(read: _Blocks) -> Tensor:
    codes = read.node.add(read.fields(4, 64, 2), read.node.mul(read.fields(2, 32, 2), 16))
    scales = read.signed(16)
    return read.scaled(codes, read.times(read.half(), scales), 32)


FORMATS: dict[str, tuple[int, int, Callable[[_Blocks], Tensor]]] = {
    "gguf:q4_0": (32, 18, _q4_0),
    "gguf:q4_1": (32, 20, _q4_1),
    "gguf:q5_0": (32, 22, _q5_0),
    "gguf:q5_1": (32, 24, _q5_1),
    "gguf:q8_0": (32, 34, _q8_0),
    "gguf:iq4_nl": (32, 18, _iq4_nl),
    "gguf:mxfp4": (32, 17, _mxfp4),
    "gguf:q2_k": (256, 84, _q2_k),
    "gguf:q4_k": (256, 144, _q4_k),
    "gguf:q5_k": (256, 176, _q5_k),
    "gguf:q6_k": (256, 210, _q6_k),
}
"""The numbers and the bytes in a block of each, and its decoder."""


@converter("DequantizePacked", note=", ".join(name.removeprefix("gguf:") for name in FORMATS))
def dequantize_packed(
    node: Node, x: Tensor, *, format: str, shape: Ints, output_dtype: int = 1
) -> Tensor:
    one_of("format", format, *FORMATS)
    numbers, size, decode = FORMATS[format]
    require(x.shape.dtype is DType.U8, "the input must be bytes")
    require(shape and shape[-1] % numbers == 0, f"the last length must be a multiple of {numbers}")
    count = math.prod(shape) // numbers
    blocks = node.reshape(node.conform(x, [count * size]), [count, size])
    return node.convert(
        node.reshape(decode(_Blocks(node, blocks)), shape), element_type(output_dtype)
    )
