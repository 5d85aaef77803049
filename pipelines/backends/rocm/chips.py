"""AMD's chips, by family."""

from __future__ import annotations

from dataclasses import dataclass

from dotfuse.dialects.device import Ability, Device, MatrixShape
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.pipelines.backends.gpu import card, matrices

_F16, _BF16, _F32, _I8 = DType.F16, DType.BF16, DType.F32, DType.I8
_FP8, _FP8_FNUZ = (DType.F8E4M3FN, DType.F8E5M2), (DType.F8E4M3FNUZ, DType.F8E5M2FNUZ)


@dataclass(frozen=True)
class Family:
    chips: dict[str, int]
    """By its name, the compute units of a typical card. On RDNA, HIP counts a pair as one."""
    subgroup: int
    shapes: list[MatrixShape]
    abilities: tuple[Ability, ...]
    kibibytes: int = 64

    def card(self, arch: str) -> Device:
        units, memory = self.chips[arch], self.kibibytes
        return card(
            "rocm", arch, self.shapes, units=units, subgroup=self.subgroup, kibibytes=memory
        )


_CDNA = matrices(16, _F16, _BF16, _I8) + matrices(4, _F32)
_CDNA3 = matrices(16, _F16, _BF16) + matrices(32, _I8) + matrices(4, _F32)
_RDNA3 = matrices(16, _F16, _BF16, _I8)
_MFMA, _WMMA, _TWINS = (Ability.MFMA,), (Ability.WMMA,), (Ability.WMMA, Ability.TWIN_TEAMS)
_ALL = (
    Family({"gfx908": 120}, 64, [x for x in _CDNA if x.operand is not _BF16], _MFMA),
    Family({"gfx90a": 104}, 64, _CDNA, _MFMA),
    Family({"gfx942": 304}, 64, _CDNA3 + matrices(32, *_FP8_FNUZ), _MFMA),
    Family({"gfx950": 256}, 64, _CDNA3 + matrices(32, *_FP8), _MFMA, kibibytes=160),
    Family({"gfx1010": 20, "gfx1011": 18, "gfx1012": 11, "gfx1013": 12}, 32, [], ()),
    Family({"gfx1030": 40, "gfx1031": 20, "gfx1032": 16, "gfx1034": 8}, 32, [], ()),
    Family({"gfx1033": 4, "gfx1035": 6, "gfx1036": 1}, 32, [], ()),
    Family({"gfx1100": 48, "gfx1101": 30, "gfx1102": 16}, 32, _RDNA3, _TWINS),
    Family({"gfx1103": 6, "gfx1150": 8, "gfx1151": 20}, 32, _RDNA3, _TWINS),
    Family({"gfx1200": 16, "gfx1201": 32}, 32, _RDNA3 + matrices(16, *_FP8), _WMMA),
    Family({"gfx1250": 256}, 32, matrices(32, _F16, _BF16) + matrices(64, _I8), _WMMA),
)
FAMILIES = {arch: family for family in _ALL for arch in family.chips}
