"""A plan's slots, as the file's functions see them."""

from __future__ import annotations

from collections.abc import Mapping

from dotfuse.dialects.dims import maximum
from dotfuse.pipelines.iree.host.text import Function
from dotfuse.runtime.plan import Constant, Plan
from dotfuse.runtime.signature import Specialization


class Slots:
    def __init__(
        self, entry: Specialization, plan: Plan, names: Mapping[Constant, str], *, is_loaded: bool
    ) -> None:
        self.entry, self.plan = entry, plan
        self.is_loaded = is_loaded
        """Whether its kernels are there on every device that loads the file."""
        state = [maximum(x.before.bytes, x.after.bytes) for x in entry.state]
        self.sizes = [x.shape.bytes for x in entry.inputs] + state + list(plan.blocks)
        """The bytes of each slot that a call supplies. The rest are constants, in globals."""
        self._globals = [names[constant] for constant in plan.constants or ()]

    def is_constant(self, slot: int) -> bool:
        return slot >= len(self.sizes)

    def load_constant(self, function: Function, slot: int) -> str:
        name = self._globals[slot - len(self.sizes)]
        return function.value(f"util.global.load immutable {name} : !hal.buffer")
