"""DPP: modifiers by which an instruction takes its first source from another lane."""

import numpy as np

from tests.amd import Fault

# The lane that lane `i` reads, or -1 for none. A row has 16 lanes.
_PATTERNS = {
    "quad_perm": lambda i, order: i & ~3 | np.array(order)[i & 3],
    "row_shl": lambda i, n: np.where(i % 16 + n < 16, i + n, -1),
    "row_shr": lambda i, n: np.where(i % 16 >= n, i - n, -1),
    "row_ror": lambda i, n: i & ~15 | (i - n) & 15,
    "row_mirror": lambda i, _: i ^ 15,
    "row_half_mirror": lambda i, _: i ^ 7,
    "row_xmask": lambda i, n: i ^ n,
    "row_share": lambda i, n: i & ~15 | n,
    "row_newbcast": lambda i, n: i & ~15 | n,
    "row_bcast": lambda i, n: (i & ~n) - 1,
    "wave_shl": lambda i, _: np.where(i < 63, i + 1, -1),
    "wave_shr": lambda i, _: i - 1,
    "wave_rol": lambda i, _: (i + 1) % 64,
    "wave_ror": lambda i, _: (i - 1) % 64,
    "dpp8": lambda i, order: i & ~7 | np.array(order)[i & 7],
}


class Dpp:
    """A lane whose source is absent or off is not written, or with `bound_ctrl` reads zero."""

    def __init__(self, instruction):
        modifiers, lane = instruction.modifiers, np.arange(instruction.lanes)
        if not (name := next((name for name in modifiers if name in _PATTERNS), None)):
            raise Fault("the emulator does not know this DPP pattern")
        self.sources = _PATTERNS[name](lane, modifiers.pop(name))
        rows, banks = modifiers.pop("row_mask", 15), modifiers.pop("bank_mask", 15)
        self.enabled = (rows >> lane // 16 & banks >> lane // 4 % 4 & 1).astype(bool)
        self.reads_zero = modifiers.pop("bound_ctrl", None) is not None or name == "dpp8"
        self.reads_inactive = bool(modifiers.pop("fi", 0))

    def _has_source(self, waves):
        return (self.sources >= 0) & (waves.lanes[:, self.sources] | self.reads_inactive)

    def __call__(self, waves, bits):
        return bits.take(self.sources, axis=1) * self._has_source(waves)

    def written(self, waves):
        return waves.lanes & self.enabled & (self.reads_zero or self._has_source(waves))
