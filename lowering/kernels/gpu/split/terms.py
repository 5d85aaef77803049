"""Writing an f32 as a sum of narrower terms, and which products of those terms matter."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from iree.compiler import ir

from dotfuse.dialects.device import Ability, Device, F32Products
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.lowering.kernels import ptx
from dotfuse.lowering.kernels.emitter import Values, assembly
from dotfuse.lowering.number import Number

_UPPER_HALF, _HALF_A_PLACE = 0xFFFF0000, 0x8000


@dataclass(frozen=True)
class Terms(ABC):
    count: int
    serves: F32Products

    dtype: ClassVar[DType]
    """What a tile of them holds."""
    scale: ClassVar[float] = 1
    """The terms add up to this times the number."""

    @property
    def is_exact(self) -> bool:
        return self.serves == "split"

    def pairs(self) -> Iterator[list[tuple[int, int]]]:
        """The terms of A and B to multiply, in groups of one magnitude, from the smallest up."""
        for order in reversed(range(self.count)):
            yield [(a, order - a) for a in range(order + 1)]

    @abstractmethod
    def registers(self, device: Device, values: Sequence[ir.Value]) -> Values:
        """For as many f32 scalars as there are terms in 32 bits, an i32 of each of their terms."""


class Bf16Terms(Terms):
    """Three hold all 24 bits of an f32, and two hold 16."""

    dtype = DType.BF16
    scale = 2.0**24
    """It makes every term of the least subnormal f32 a normal number. What it makes overflow is
    computed again."""

    def registers(self, device: Device, values: Sequence[ir.Value]) -> Values:
        """The first term is rounded, so that what is left has either sign. The others are cut."""
        rest, packed = [Number(value) * self.scale for value in values], []
        for number in range(self.count):
            bits = [x.bits() for x in rest]
            if number == 0 and device.can(Ability.PTX):
                pair = Number(ptx.pack_pair(rest[0].value, rest[1].value, DType.BF16))
                bits = [pair << 16, pair]
            else:
                bits = [x + _HALF_A_PLACE for x in bits] if number == 0 else bits
                pair = _upper_halves(device, *bits)
            packed.append(pair.value)
            if number + 1 < self.count:
                taken = ((x & _UPPER_HALF).bitcast(ir.F32Type.get()) for x in bits)
                rest = [x - term for x, term in zip(rest, taken, strict=True)]
        return packed


def _upper_halves(device: Device, low: Number, high: Number) -> Number:
    if not device.can(Ability.PTX):
        return high & _UPPER_HALF | low.unsigned >> 16
    text, operands = "prmt.b32 $0, $1, $2, 0x7632;", [low.value, high.value]
    return Number(assembly(text, ["=r", "r", "r"], operands, [low.element], pure=True)[0])


class Tf32Term(Terms):
    """Tensor cores would cut an f32 to 11 bits, which shrinks every result. This rounds it."""

    dtype = DType.F32

    def registers(self, device: Device, values: Sequence[ir.Value]) -> Values:
        mode = "rn" if device.can(Ability.WARPGROUP_MATRICES) else "rna"
        i32 = ir.IntegerType.get_signless(32)
        return assembly(f"cvt.{mode}.tf32.f32 $0, $1;", ["=r", "f"], values, [i32], pure=True)


THREE_BF16, TWO_BF16, ONE_TF32 = Bf16Terms(3, "split"), Bf16Terms(2, "tf32"), Tf32Term(1, "tf32")
