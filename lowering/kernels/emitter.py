"""Emitting one kernel function: its indices, loops and branches, and the export around it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any, TypeAlias, TypeVar

from iree.compiler import ir
from iree.compiler.dialects import arith, builtin, func, gpu, hal, llvm, memref, scf

from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.dims import (
    MAX_LENGTH,
    Dim,
    Open,
    ceil_div,
    highest,
    is_open,
    lowest,
    maximum,
    possibly,
    surely,
)
from dotfuse.dialects.dims.lengths import terms_of
from dotfuse.dialects.dims.requirements import implies
from dotfuse.lowering.kernels.index import Atom, Derived, Guard, Index, Variable
from dotfuse.lowering.lengths import Lengths
from dotfuse.lowering.number import Number

Values: TypeAlias = list[ir.Value]
Condition: TypeAlias = Sequence[Guard] | Number
"""Guards that must all hold, or a bool that the kernel computed."""
T = TypeVar("T")

MAX_GRID_AXIS = 65535
_FEW_DIMS = 4
_INSTRUCTIONS = {"//": arith.divui, "%": arith.remui, "^": arith.xori}


class Unschedulable(Exception):
    """The generator has no kernel for this `mlir_op`, so it takes the portable route."""


class Kernel:
    """A function under construction, inside a `hal.executable.source` of its own.

    IREE translates it as written. Unlike a `stream.executable`, this wrapper starts every binding
    at offset 0.
    """

    def __init__(
        self, name: str, device: Device, *, long_indices: bool = False, live: Sequence[str] = ()
    ) -> None:
        self.name = name
        self.device = device
        self.on_cpu = device.can(Ability.HOST_CODE)
        self.starts_early = device.can(Ability.EARLY_START)
        """Whether it may be launched before the previous kernel ends. See `await_inputs`."""
        self.prefetched_bytes = 1 << 16
        """If it starts early, constants up to this size are drawn into the cache as it does."""
        self.pairs_halves = False
        """Whether to load and store a word at once where two vectors are its halves.

        SPIR-V has no vector of eight f16, so a thread that owns a word computes it as two.
        """
        self.threads = 1
        self.integer = ir.IntegerType.get_signless(64 if self.on_cpu or long_indices else 32)
        self.source = hal.ExecutableSourceOp(name)
        with ir.InsertionPoint(self.source.regions[0].blocks.append()):
            self._inner = builtin.ModuleOp()
            hal.ExecutableSourceEndOp()
        with ir.InsertionPoint(self._inner.body):
            self._function = func.FuncOp(name, ([], []))
        self.entry = self._function.add_entry_block()
        self.grid = (1, 1, 1)
        self.only_if: Sequence[object] = ()
        """Comparisons of open lengths that hold whenever it runs."""
        self.dims: dict[int, ir.OpView] = {}
        """The dimensions and long sums that it takes as constants, each with its load."""
        self.live = live
        """The names of those whose sizes it loads from a buffer instead, in that buffer's order."""
        self.live_sizes: Callable[[], ir.Value]
        self._lengths = {
            width: Lengths(
                ir.IntegerType.get_signless(width),
                partial(self._size_of, width),
                partial(self._long_sum, width),
            )
            for width in (32, 64)
        }
        self._prologue_end: ir.Value | None = None
        self._known: dict[Hashable, Any] = {}

    def launch(
        self, workgroups: int, threads: int = 1, *, wait: bool = True
    ) -> tuple[Index, Index]:
        """Sets the size of the dispatch, and gives the numbers of this workgroup and thread.

        A grid too long for one axis is folded onto two; its surplus repeats the last workgroup.

        Unless it is to `wait` here, the kernel must call `await_inputs`. One that does wait has
        nothing to prepare and is often brief, so it lets the next kernel start even before that.
        """
        is_one_row = self.device.can(Ability.LONG_GRIDS) or surely(workgroups <= MAX_GRID_AXIS)
        rows = 1 if is_one_row else ceil_div(workgroups, MAX_GRID_AXIS)
        columns = ceil_div(workgroups, rows)
        self.grid, self.threads = (columns, rows, 1), threads
        x, y = (
            self._counter(hal.InterfaceWorkgroupIDOp(axis).result, self.grid[axis])
            for axis in (0, 1)
        )
        if is_open(rows):  # The grid's width costs a division, unless the device is asked for it.
            width = Number(arith.index_cast(self.integer, hal.InterfaceWorkgroupCountOp(0).result))
            folded = self.numeric(y) * width + self.numeric(x)
            workgroup = self.index_of(folded.minimum(self.numeric(workgroups - 1)), workgroups)
        else:
            workgroup = (y * columns + x).confined(workgroups)
        thread = Index() if threads == 1 else self._counter(gpu.thread_id(gpu.Dimension.x), threads)
        if wait and self.starts_early:
            self.once(
                "inputs", lambda: assembly("griddepcontrol.launch_dependents; griddepcontrol.wait;")
            )
        return workgroup, thread

    def await_inputs(self) -> None:
        """Until this, a kernel may read only constants. After it, the next one may start."""
        if self.starts_early:
            self.once(
                "inputs", lambda: assembly("griddepcontrol.wait; griddepcontrol.launch_dependents;")
            )

    def finish(self, layout: ir.Attribute) -> None:
        for load in self.dims.values():
            load.attributes["layout"] = layout
        with ir.InsertionPoint(self.entry):
            func.ReturnOp([])
        size = (
            f"workgroup_size = [{self.threads}, 1, 1] subgroup_size = {self.device.subgroup_size}"
        )
        self._function.attributes["translation_info"] = ir.Attribute.parse(
            "#iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline "
            f"{'' if self.on_cpu else size}>"
        )
        index = ir.IndexType.get()
        with ir.InsertionPoint(self._inner):
            export = hal.ExecutableExportOp(self.name, layout, ordinal=ir.IntegerAttr.get(index, 0))
        given = [index] * 3 if is_open(*self.grid) else []  # An open grid is the workload itself.
        count = export.regions[0].blocks.append(ir.Type.parse("!hal.device"), *given)
        with ir.InsertionPoint(count):
            hal.ReturnOp(list(count.arguments)[1:] or [arith.constant(index, n) for n in self.grid])

    def mark(self, attribute: str) -> None:
        self._function.attributes[attribute] = ir.UnitAttr.get()

    def form_clusters(self, workgroups: int) -> None:
        """Has so many neighbours in the grid run together, each able to read the others' memory."""
        self._function.attributes["nvvm.cluster_dim"] = ir.DenseI32ArrayAttr.get([workgroups, 1, 1])

    def start_with_registers(self, count: int) -> None:
        """The most for each thread. Warpgroups can trade registers only if a kernel says so."""
        word = ir.IntegerType.get_signless(32)
        self._function.attributes["nvvm.maxnreg"] = ir.IntegerAttr.get(word, count)

    def once(self, key: Hashable, emit: Callable[[], T]) -> T:
        """What was emitted for the key in this block or one around it, else `emit()`."""
        if key not in self._known:
            self._known[key] = emit()
        known: T = self._known[key]
        return known

    def knows(self, key: Hashable) -> bool:
        """Whether `once` has the key here."""
        return key in self._known

    def is_sure(self, comparison: object) -> bool:
        """Whether a comparison of lengths holds at every size for which it runs."""
        return surely(comparison) or any(implies(known, comparison) for known in self.only_if)

    def is_short(self, length: int) -> bool:
        """Whether 32 bits hold a length of one of the kernel's tensors."""
        return surely(length < 1 << 31) or (is_open(length) and self.integer.width == 32)

    def constant(self, number: int) -> ir.Value:
        """A number or an open length."""
        if isinstance(number, Open):
            return self.length(number, self.integer.width)
        return self.once(number, lambda: arith.constant(self.integer, number))

    def length(self, length: int, width: int) -> ir.Value:
        """A length as an integer of 32 or 64 bits, computed as the kernel starts."""
        with self.prologue():
            return self._lengths[width][length]

    def prologue(self) -> ir.InsertionPoint:
        """After the open lengths that are known so far, and before all else."""
        if self._prologue_end is None:
            with ir.InsertionPoint.at_block_begin(self.entry):
                self._prologue_end = arith.constant(self.integer, 0)
        return ir.InsertionPoint(self._prologue_end.owner)

    def _size_of(self, width: int, dim: int) -> ir.Value:
        word = ir.IntegerType.get_signless(32)
        if isinstance(dim, Dim) and dim.name in self.live:
            position = arith.constant(ir.IndexType.get(), self.live.index(dim.name))
            size = memref.load(self.live_sizes(), [position])
        else:
            if dim not in self.dims:  # The layout is filled in once it is known.
                ordinal = ir.IntegerAttr.get(ir.IndexType.get(), len(self.dims))
                self.dims[dim] = hal.InterfaceConstantLoadOp(word, pipeline_layout([]), ordinal)
            size = self.dims[dim].result
        return size if width == 32 else arith.extui(ir.IntegerType.get_signless(width), size)

    def _long_sum(self, width: int, length: int) -> ir.Value | None:
        """A dispatch has few constants, so the host adds up a sum of many dimensions."""
        if not isinstance(length, Open):
            return None
        unseen = [dim for dim in length.dims if dim not in self.dims]
        if len(length.dims) <= _FEW_DIMS or len(unseen) <= 2:
            return None
        offset = terms_of(length).get((), 0)
        factors = list(terms_of(length - offset).values())
        factor = math.gcd(*factors) * (1 if factors[0] > 0 else -1)
        total = (length - offset) // factor
        if len(factors) == 1 or lowest(total) < 0 or any(dim.name in self.live for dim in unseen):
            return None
        if highest(total) <= MAX_LENGTH:
            value = Number(self._size_of(width, total))
        else:
            high, low = (Number(self._size_of(width, n)) for n in divmod(total, MAX_LENGTH))
            value = high * MAX_LENGTH + low
        return (value * factor + offset).value

    def number(self, index: Index) -> ir.Value:
        """An index that has no lanes, as an integer."""
        return self.once(index, lambda: self._sum(index))

    def numeric(self, index: Index | int) -> Number:
        """An index as a Number, for arithmetic with data. `index_of` converts back."""
        return Number(self.number(Index() + index))

    def index_of(self, number: Number, extent: int) -> Index:
        """An integer that the caller knows to be in `range(extent)`."""
        return Index.of(Variable(extent, number.to_integer(self.integer.width).value))

    def subscript(self, index: Index) -> ir.Value:
        """An index in MLIR's index type. Its constant is added last, to fold into an address."""
        kind = ir.IndexType.get()
        if is_open(index.offset):
            return arith.index_cast(kind, self.number(index))
        if not index.terms:
            return self.once(("subscript", index), lambda: arith.constant(kind, index.offset))
        if index.offset:
            return arith.addi(
                self.subscript(index - index.offset), self.subscript(Index(index.offset))
            )
        return self.once(("subscript", index), lambda: arith.index_cast(kind, self.number(index)))

    def holds(self, conditions: Condition) -> ir.Value:
        """Whether a condition that has no lanes holds."""
        if isinstance(conditions, Number):
            return conditions.value
        tests = (
            arith.cmpi(arith.CmpIPredicate.ult, self.number(g.index), self.constant(g.extent))
            for g in conditions
        )
        return reduce(arith.andi, tests)

    def loop(
        self, count: int, body: Callable[[Index, Values], Values], carried: Sequence[ir.Value] = ()
    ) -> Values:
        """`carried = body(i, carried)` for each i in `range(count)`."""
        if not is_open(count) and count <= 1:
            return body(Index(), list(carried)) if count == 1 else list(carried)
        return self.until(Number(self.constant(count)), count, body, list(carried))

    def until(
        self, count: Number, most: int, body: Callable[[Index, Values], Values], carried: Values
    ) -> Values:
        """`loop`, for a count that the kernel computed. It may be negative."""
        loop = scf.ForOp(self.constant(0), count.value, self.constant(1), carried)
        with self._inside(loop.body):
            step = Index.of(Variable(most, loop.induction_variable))
            scf.YieldOp(body(step, list(loop.inner_iter_args)))
        return list(loop.results)

    def keep_rolled(self, carried: Values) -> None:
        """Forbids LLVM to unroll the loop that these came out of."""
        annotation = ir.Attribute.parse("#llvm.loop_annotation<unroll = <disable = true>>")
        carried[0].owner.attributes["loop_annotation"] = annotation

    @contextmanager
    def counting(self, first: ir.Value, stop: ir.Value, extent: int) -> Iterator[Index]:
        """A loop between two run-time integers, within `range(extent)`."""
        loop = scf.ForOp(first, stop, self.constant(1))
        with self._inside(loop.body):
            yield Index.of(Variable(extent, loop.induction_variable))
            scf.YieldOp([])

    def between(
        self,
        first: Number,
        stop: Number,
        body: Callable[[Number, list[Number]], Sequence[Number]],
        carried: Sequence[Number] = (),
    ) -> list[Number]:
        """`carried = body(i, carried)` for each i from one run-time integer up to another."""
        loop = scf.ForOp(first.value, stop.value, self.constant(1), [x.value for x in carried])
        with self._inside(loop.body):
            changed = body(Number(loop.induction_variable), list(map(Number, loop.inner_iter_args)))
            scf.YieldOp([x.value for x in changed])
        return list(map(Number, loop.results))

    def as_long_as(
        self,
        goes_on: Callable[..., Number],
        body: Callable[..., Sequence[Number]],
        carried: Sequence[Number],
    ) -> list[Number]:
        """`carried = body(*carried)` while `goes_on(*carried)`."""
        types = [x.value.type for x in carried]
        loop = scf.WhileOp(types, [x.value for x in carried])
        with self._inside(test := loop.before.blocks.append(*types)):
            scf.ConditionOp(goes_on(*map(Number, test.arguments)).value, list(test.arguments))
        with self._inside(step := loop.after.blocks.append(*types)):
            scf.YieldOp([x.value for x in body(*map(Number, step.arguments))])
        return list(map(Number, loop.results))

    def changed_if(
        self, condition: Condition, values: Sequence[Number], change: Callable[[], Sequence[Number]]
    ) -> list[Number]:
        """What `change` emits where the condition holds, and the values as they are elsewhere."""
        kept = [x.value for x in values]
        types = [value.type for value in kept]
        chosen = self.choose(condition, types, lambda: [x.value for x in change()], kept.copy)
        return list(map(Number, chosen))

    def unroll(self, copies: int) -> int:
        """How many copies of a loop's body to make, given how many would be fastest."""
        return 1 if self.device.can(Ability.EMULATED) else copies

    def nest(
        self,
        extents: Sequence[int],
        body: Callable[[tuple[Index, ...], Values], Values],
        carried: Sequence[ir.Value] = (),
        unroll: int = 1,
    ) -> Values:
        """Nested loops. The innermost are unrolled while they make at most `unroll` copies."""
        if not is_open(*extents) and math.prod(extents) <= unroll:
            values = list(carried)
            for at in itertools.product(*map(range, extents)):
                values = body(tuple(map(Index, at)), values)
            return values

        def inner(outer: Index, values: Values) -> Values:
            return self.nest(extents[1:], lambda at, v: body((outer, *at), v), values, unroll)

        return self.loop(extents[0], inner, carried)

    @contextmanager
    def when(self, conditions: Condition) -> Iterator[None]:
        if not conditions:
            yield
            return
        with self._inside(scf.IfOp(self.holds(conditions)).then_block):
            yield
            scf.YieldOp([])

    def choose(
        self,
        conditions: Condition,
        types: Sequence[ir.Type],
        if_true: Callable[[], Values],
        if_false: Callable[[], Values],
    ) -> Values:
        if not conditions:
            return if_true()
        branch = scf.IfOp(self.holds(conditions), list(types), has_else=True)
        for block, emit in ((branch.then_block, if_true), (branch.else_block, if_false)):
            with self._inside(block):
                scf.YieldOp(emit())
        return list(branch.results)

    def barrier(self) -> None:
        if self.device.can(Ability.PTX):
            # IREE removes a gpu.barrier whose accesses it cannot see, such as those in assembly.
            assembly("bar.sync 0;")
        else:
            gpu.BarrierOp(address_spaces=ir.Attribute.parse("[#gpu.address_space<workgroup>]"))

    @contextmanager
    def _inside(self, block: ir.Block) -> Iterator[None]:
        around = len(self._known)
        with ir.InsertionPoint(block):
            yield
        while len(self._known) > around:
            self._known.popitem()

    def _counter(self, value: ir.Value, extent: int) -> Index:
        return Index.of(Variable(extent, arith.index_cast(self.integer, value)))

    def _sum(self, index: Index) -> ir.Value:
        """Adds the newest term last, so that the rest is shared and hoisted out of loops."""
        if not index.terms:
            return self.constant(index.offset)
        if index.offset != 0:
            return arith.addi(self.number(index - index.offset), self.constant(index.offset))
        newest = max(index.terms, key=lambda atom: atom.age)
        factor = index.terms[newest]
        if len(index.terms) > 1:
            term = Index(0, {newest: factor})
            older = Index(0, {atom: n for atom, n in index.terms.items() if atom is not newest})
            return arith.addi(self.number(older), self.number(term))
        if factor != 1:
            return arith.muli(self.number(Index(0, {newest: 1})), self.constant(factor))
        return self._atom(newest)

    def _atom(self, atom: Atom) -> ir.Value:
        if isinstance(atom, Variable):
            return atom.value
        assert isinstance(atom, Derived), "a lane has no single value"
        left = self.number(atom.left)
        if atom.operation != "clamp":
            # An empty tensor's lengths may be divided by, though nothing is read at the result.
            right = atom.right if atom.operation == "^" else Index(maximum(atom.right.offset, 1))
            return _INSTRUCTIONS[atom.operation](left, self.number(right))
        if possibly(atom.left.low < 0):
            left = arith.maxsi(left, self.constant(0))
        return arith.minsi(left, self.constant(atom.right.offset - 1))


def pipeline_layout(writable: list[bool], constants: int = 0) -> ir.Attribute:
    """Indirect bindings let IREE record a model's dispatches once, and replay them."""
    flags = ("Indirect" if flag else '"ReadOnly|Indirect"' for flag in writable or [True])
    bindings = ", ".join(f"#hal.pipeline.binding<storage_buffer, {flag}>" for flag in flags)
    return ir.Attribute.parse(
        f"#hal.pipeline.layout<constants = {constants}, bindings = [{bindings}], flags = Indirect>"
    )


def assembly(
    text: str,
    constraints: Sequence[str] = (),
    operands: Sequence[ir.Value] = (),
    results: Sequence[ir.Type] = (),
    *,
    pure: bool = False,
) -> Values:
    """Inline PTX. Unless it is pure, it keeps its order with memory accesses and other such PTX."""
    struct = f"!llvm.struct<({', '.join(map(str, results))})>"
    result = ir.Type.parse(struct) if len(results) > 1 else next(iter(results), None)
    clobbers = [] if pure else ["~{memory}"]
    op = llvm.InlineAsmOp(
        result,
        list(operands),
        text,
        ",".join([*constraints, *clobbers]),
        has_side_effects=not pure,
        convergent=not pure,
    )
    if len(results) <= 1:
        return list(op.results)
    return [llvm.extractvalue(kind, op.result, [i]) for i, kind in enumerate(results)]
