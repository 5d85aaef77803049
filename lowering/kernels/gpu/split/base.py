"""What the main loops on terms share: when they serve, and the repair of sums that overflow."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import reduce
from typing import ClassVar

from iree.compiler import ir
from iree.compiler.dialects import arith
from iree.compiler.dialects import math as math_ops

from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.lowering.kernels.emitter import Values
from dotfuse.lowering.kernels.gpu.split.terms import Terms
from dotfuse.lowering.kernels.gpu.staging import Loader
from dotfuse.lowering.kernels.gpu.units.base import Fragment, Unit
from dotfuse.lowering.kernels.index import Index, guards
from dotfuse.lowering.number import Number

_FEW_TO_ADD = 16
"""So many steps' sums are added up before they join the total of a repair, for its accuracy."""


class Split(Unit):
    """It streams its own tiles, since it has work to do between loading and multiplying them.

    A tile of terms holds the first terms of all its depth, then the second terms, and so on.
    """

    terms: ClassVar[Terms]
    least_depth = 32

    @classmethod
    def serves(cls, device: Device, a: DType, b: DType) -> bool:
        pays = device.can(Ability.QUICK_MATRICES if cls.terms.is_exact else Ability.TF32)
        return pays and a is b is DType.F32 and device.f32_products == cls.terms.serves

    @staticmethod
    def orientations(fragment: Fragment, is_b: bool) -> tuple[bool, ...]:
        """Weights lie as thin dots read them, so that a file holds them once."""
        return (False, True) if is_b else (True,)

    @abstractmethod
    def walk(self, loaders: Sequence[Loader], steps: int) -> Values:
        """The sums of all the steps, of which there is at least one."""

    def _finished(
        self,
        scalars: Values,
        place: Callable[[Index], tuple[Index, Index]],
        loaders: Sequence[Loader],
        steps: int,
    ) -> Values:
        """A thread's sums without the terms' scale. `place` gives each one's row and column.

        An infinite operand leaves NaN in its lower terms, and the scale makes huge sums overflow.
        So a sum that is not finite is computed again, in plain f32.
        """
        kernel, sums = self.kernel, [Number(x) * self.terms.scale**-2 for x in scalars]

        def repair(number: Index, values: Values) -> Values:
            chosen = [kernel.numeric(number).equals(i) for i in range(len(values))]
            old = Number(values[0])
            for is_this, value in zip(chosen[1:], values[1:], strict=True):
                old = old.where(is_this, Number(value))
            (new,) = kernel.changed_if(
                ~_is_finite(old), [old], lambda: [self._plain_sum(place(number), loaders, steps)]
            )
            return [Number(x).where(at, new).value for x, at in zip(values, chosen, strict=True)]

        values = [x.value for x in sums]
        is_sound = _is_finite(Number(reduce(arith.addf, values)))
        types = [value.type for value in values]
        return kernel.choose(
            ~is_sound, types, lambda: self._rolled(len(values), repair, values), values.copy
        )

    def _plain_sum(self, place: Sequence[Index], loaders: Sequence[Loader], steps: int) -> Number:
        """Over this group's share of the depth. It stops at NaN, so that NaN costs little."""
        kernel, zero = self.kernel, Number(arith.constant(ir.F32Type.get(), 0.0))

        def factor(loader: Loader, within: Index, step: Index, depth: Index) -> ir.Value:
            operand, (top, first) = loader.operand, loader.corner(step)
            k = first + self.first_k + depth
            within = loader.row_of(within) if loader.row_of else within
            at = operand.place(loader.batch, (top + within).confined(operand.rows), k)
            return loader.elements.value_or(operand.value, at, 0, *guards(k, operand.depth))

        def one_step(number: Number, total: Number, recent: Number) -> list[Number]:
            step = kernel.index_of(number, steps)

            def add_product(depth: Index, sums: Values) -> Values:
                a, b = (factor(*pair, step, depth) for pair in zip(loaders, place, strict=True))
                return [math_ops.fma(a, b, sums[0])]

            recent += Number(self._rolled(self.tiling.group_k, add_product, [zero.value])[0])
            joins = (number & _FEW_TO_ADD - 1).equals(0)
            return [number + 1, total.where(joins, total + recent), recent.where(joins, 0)]

        def goes_on(number: Number, total: Number, recent: Number) -> Number:
            return (number < kernel.numeric(steps)) & ~(total + recent).is_nan()

        _, total, recent = kernel.as_long_as(goes_on, one_step, [kernel.numeric(0), zero, zero])
        return total + recent

    def _rolled(self, count: int, body: Callable[[Index, Values], Values], start: Values) -> Values:
        values = self.kernel.loop(count, body, start)
        if self.kernel.device.can(Ability.PTX):
            self.kernel.keep_rolled(values)
        return values


def _is_finite(x: Number) -> Number:
    return abs(x) < math.inf
