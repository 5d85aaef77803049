"""What the choice of a product's tiling depends on, and its name in a tuning record."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from dotfuse.dialects.dims import ceil_div, divides, is_open, typical
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.ops.elementwise import Elementwise
from dotfuse.lowering.kernels.buffers import WORD
from dotfuse.lowering.kernels.gpu.sliding import Line
from dotfuse.lowering.kernels.problem import Operand, Product
from dotfuse.lowering.kernels.views import Chain


@dataclass(frozen=True)
class Problem:
    """All that the choice of a tiling depends on, besides the device. Lengths are numbers."""

    batch: int
    m: int
    n: int
    k: int
    a: DType
    b: DType
    a_runs: str
    b_runs: str
    """Along which axes whole words are cheap to load: `k` the depth, `r` the rows."""
    windowed: bool
    """Whether A is read through windows that reach into padding."""
    epilogue_bytes: int
    """What the epilogue reads and writes for each element."""
    epilogue_ops: int
    has_open_depth: bool = False
    """Whether a call may take any number of steps."""
    line: Line | None = None
    """Of a convolution whose tiles can slide."""
    lanes: int = 0
    """How many neighbouring results one thread can store at once, if that is 4 or more."""
    partners: int = 0
    """How far apart the columns are that the epilogue needs together, if it needs two."""
    is_copied: bool = True
    """Whether both operands are plain memory, and not computed as they are loaded."""
    is_coarse: bool = False
    """Whether every result is rounded to a float of 16 bits or fewer."""
    has_plain_words: bool = False
    """Whether both operands lie in memory as they are multiplied, in words along the depth."""

    @staticmethod
    def of(product: Product, constants: Collection[Instruction]) -> Problem:
        a, b, root = product.a, product.b, product.root
        module = root.module
        assert module is not None
        after = {root}
        for found in module:
            if after.intersection(found.inputs):
                after.add(found)
        sides = {x for found in after - {root} for x in found.inputs if not x.inputs}
        moved = [x for x in [*sides, *module.results] if x.shape.elements == root.shape.elements]
        widest = max(x.shape.dtype.size for x in module.results)
        batch, m, n, k = (max(typical(length), 1) for length in product.lengths)
        return Problem(
            batch,
            m,
            n,
            k,
            a.dtype,
            b.dtype,
            _runs(a, constants),
            _runs(b, constants),
            windowed=bool(a.padded_axes),
            epilogue_bytes=max(sum(x.shape.dtype.size for x in moved), 2 if product.cut else 0),
            epilogue_ops=sum(_cost_of(found) for found in after - {root}),
            has_open_depth=is_open(a.depth),
            line=Line.of(product),
            is_copied=all(Chain.ending_at(x.value) for x in (a, b)),
            is_coarse=widest <= 2 and all(x.shape.dtype.is_float for x in module.results),
            has_plain_words=all(_has_plain_words(x, constants) for x in (a, b)),
            lanes=next((n for n in (8, 4) if n * widest <= WORD and divides(n, b.rows)), 0),
            partners=product.cut.distance if product.cut and product.cut.sides > 1 else 0,
        )

    def sized(self, product: Product, size_of: Callable[[int], int]) -> Problem:
        """The same with other numbers for its product's open lengths."""
        batch, m, n, k = (max(size_of(length), 1) for length in product.lengths)
        return replace(self, batch=batch, m=m, n=n, k=k)

    def useful_stages(self, wanted: int, depth: int) -> int:
        """No more stages than there can be steps of this depth."""
        return wanted if self.has_open_depth else min(wanted, ceil_div(self.k, depth))

    @property
    def key(self) -> str:
        """Its name in a tuning record."""
        return (
            f"{'windows' if self.windowed else 'dot'} {self.batch}x{self.m}x{self.n}x{self.k} "
            f"{self.a}:{self.a_runs or '-'} {self.b}:{self.b_runs or '-'} "
            f"epilogue {self.epilogue_bytes}B"
        )


def _runs(operand: Operand, constants: Collection[Instruction]) -> str:
    if operand.is_constant(constants):
        return "kr"
    if operand.parts:
        return "k"
    if Chain.ending_at(operand.value) is None:
        return "r" if operand.value.shape.lens[-1] == operand.rows else "k"
    return "k" * operand.is_copyable(along_depth=True) + "r" * operand.is_copyable(
        along_depth=False
    )


def _has_plain_words(operand: Operand, constants: Collection[Instruction]) -> bool:
    parts = operand.parts or [operand]
    return operand.is_constant(constants) or all(x.is_copyable(along_depth=True) for x in parts)


def _cost_of(instruction: Instruction) -> int:
    if not isinstance(instruction.op, Elementwise):
        return 0
    return 10 if instruction.op.has(Trait.TRANSCENDENTAL) else 1
