"""The kernel that is the loop of each thread in a team. `runtime/cpu/team.py` lays out its memory.

Member 0 leads. It deals each stage's workgroups out in equal ranges, so that a member meets the
same part of a tensor in each kernel, and finds it in its own cache. A member takes from the front
of its range, and then from the back of the others. Nobody waits for a member that has claimed
nothing, so one that is asleep or has no core only costs its share of the work.

A claim also keeps its stage from ending. So a member reads the stage only after it has claimed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from iree.compiler import ir
from iree.compiler.dialects import llvm, scf

from dotfuse.dialects.device import Device
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.shape import Shape
from dotfuse.lowering.kernels.bindings import Bindings, Tensor
from dotfuse.lowering.kernels.cpu.scratch import Scratch, address_in
from dotfuse.lowering.kernels.emitter import Kernel, assembly
from dotfuse.lowering.kernels.index import Index
from dotfuse.lowering.number import Number
from dotfuse.lowering.tensors import nested_ops
from dotfuse.pipelines.iree.edits import children, symbol_of, variants_of
from dotfuse.runtime.cpu.team import LINE, TEAM_KERNEL, Field, Word
from dotfuse.runtime.opening import MAX_THREADS

_WORD, _HALF = 8, 32
_LAUNCH = Field.END * _WORD
_FUTEX_WAIT, _FUTEX_WAKE = 128, 129
_FLUSHING_X86, _FLUSHING_ARM = 0x8040, 1 << 24
"""The bits of MXCSR and of FPCR that treat subnormal numbers as zero, as IREE's threads do."""
_CALL = "llvm.dotfuse.call"
"""Stands for a call through a pointer, which IREE refuses in a kernel that it is to translate."""
_ORDERED = llvm.AtomicOrdering.seq_cst


def add_team_kernel(module: ir.Module, device: Device) -> None:
    """Edits a module at the end of the phase `flow`."""
    with ir.InsertionPoint.at_block_begin(module.body):
        kernel = Kernel(TEAM_KERNEL, device)
    memory = Tensor(Shape(DType.I64, [Word.RANGES + MAX_THREADS * LINE]))
    bindings = Bindings(kernel, {}, [memory], (), {})
    with ir.InsertionPoint(kernel.entry):
        member, _ = kernel.launch(MAX_THREADS)
        team = address_in(kernel, bindings.results[0].scalars(), Index())
        _Member(kernel, team, kernel.numeric(member)).emit()
    bindings.finish()


def restore_calls(module: ir.Module) -> None:
    """Edits a module at the end of the phase `executable-targets`."""
    for variant in variants_of(module):
        (inner,) = (op for op in children(variant) if op.name == "builtin.module")
        for function in children(inner):
            if function.name == "llvm.func" and symbol_of(function) == TEAM_KERNEL:
                for op in nested_ops(function):
                    if op.name == "llvm.call_intrinsic" and op.attributes["intrin"].value == _CALL:
                        with ir.InsertionPoint(op):
                            llvm.CallOp(None, list(op.operands), [], [])
                        op.erase()


class _Member:
    def __init__(self, kernel: Kernel, team: Number, number: Number) -> None:
        self.kernel, self.team, self.number = kernel, team, number
        self.is_arm = "neon" in kernel.device.features
        self.zero, self.members = team.like(0), _load(self._word(Word.MEMBERS))
        self.spins, self.yields = _load(self._word(Word.SPINS)), _load(self._word(Word.YIELDS))
        self.workgroup = Scratch(kernel, DType.I64, [Field.END]).address(Index())
        """IREE's state of a workgroup, whose first word is its number."""

    def emit(self) -> None:
        callers = self._float_mode()
        self._set_float_mode(callers | (_FLUSHING_ARM if self.is_arm else _FLUSHING_X86))
        leads = self.number.equals(0)
        with self.kernel.when(leads):
            stop = _load(self._word(Word.STOP))
            _repeat(lambda stage: self._lead(stage, stop), _load(self._word(Word.FIRST)))
        with self.kernel.when(~leads):
            _repeat(self._serve, self.zero)
        self._set_float_mode(callers)

    def _lead(self, stage: Number, stop: Number) -> Sequence[Number]:
        """Runs one stage, and moves on to the next."""

        def add(launch: Number, total: Number) -> Sequence[Number]:
            goes_on = _load(launch + Field.ENDS_STAGE * _WORD).equals(0)
            return goes_on, launch + _LAUNCH, total + _workgroups(launch)

        def deal(member: Number) -> Sequence[Number]:
            first, end = ((total * (member + i) + self.members - 1) / self.members for i in (0, 1))
            with self.kernel.when(first < end):
                _store(self._range(member), end << _HALF | first)
            return member + 1 < self.members, member + 1

        def wait(tries: Number) -> Sequence[Number]:
            is_running = _load(self._word(Word.UNFINISHED)).differs(0)
            with self.kernel.when(is_running):
                self._relax(tries)
            return is_running, tries + 1

        following, total = _repeat(add, stage, self.zero)
        _store(self._word(Word.STAGE), stage)
        _store(self._word(Word.UNFINISHED), total)
        _repeat(deal, self.zero)
        with self.kernel.when(total > 1):
            llvm.fence(_ORDERED)
            with self.kernel.when(_load(self._word(Word.IS_ASLEEP)).differs(0)):
                _store(self._word(Word.IS_ASLEEP), self.zero)
                self._futex(_FUTEX_WAKE, MAX_THREADS)
        self._work(self.members.minimum(1).where(total > 1, self.members))
        _repeat(wait, self.zero)
        return following < stop, following

    def _serve(self, tries: Number) -> Sequence[Number]:
        has_work, is_tired = self._has_work(), tries > self.spins + self.yields
        with self.kernel.when(has_work):
            self._work(self.members)
        with self.kernel.when(~has_work):
            self._relax(tries)
            with self.kernel.when(is_tired):
                _store(self._word(Word.IS_ASLEEP), self.zero + 1)
                llvm.fence(_ORDERED)
                with self.kernel.when(~self._has_work()):
                    self._futex(_FUTEX_WAIT, 1)
        return self.zero.equals(0), (tries + 1).where(has_work | is_tired, 0)

    def _has_work(self) -> Number:
        first, end = _halves(_load(self._range(self.number)))
        return first < end

    def _work(self, ranges: Number) -> None:
        """Empties that many ranges, starting with its own."""

        def take(step: Number, done: Number) -> Sequence[Number]:
            owner, is_own = self.number + step, step.equals(0)
            place = self._range(owner.where(owner >= self.members, owner - self.members))
            first, end = _halves(seen := _load(place))

            def claim() -> Sequence[Number]:
                rest = (seen - (1 << _HALF)).where(is_own, seen + 1)
                with self.kernel.when(won := _exchange(place, seen, rest)):
                    self._run((end - 1).where(is_own, first), ~is_own | (first + 1).equals(end))
                return [done.where(won, done + 1)]

            (done,) = self.kernel.changed_if(first < end, [done], claim)
            step = (step + 1).where(first < end, step)
            return step < ranges, step, done

        _, done = _repeat(take, self.zero, self.zero)
        with self.kernel.when(done > 0):
            unfinished = _pointer(self._word(Word.UNFINISHED))
            llvm.AtomicRMWOp(llvm.AtomicBinOp.sub, unfinished, done.value, _ORDERED)

    def _run(self, position: Number, is_last: Number) -> None:
        """The workgroup at that position among those of all the stage's launches.

        Its second coordinate tells it whether this member's range ends with it.
        """

        def skip(launch: Number, rest: Number) -> Sequence[Number]:
            is_later = rest >= (count := _workgroups(launch))
            return (
                is_later,
                launch.where(is_later, launch + _LAUNCH),
                rest.where(is_later, rest - count),
            )

        launch, workgroup = _repeat(skip, _load(self._word(Word.STAGE)), position)
        _store(self.workgroup, is_last.to_integer(64) << _HALF | workgroup)
        function = _load(launch + Field.FUNCTION * _WORD)
        _call(function, self.team, launch + Field.STATE * _WORD, self.workgroup)

    def _relax(self, tries: Number) -> None:
        assembly("isb" if self.is_arm else "pause")
        with self.kernel.when(tries > self.spins):
            _call(_load(self._word(Word.YIELD)))

    def _futex(self, operation: int, value: int) -> None:
        function, number = _load(self._word(Word.SYSCALL)), _load(self._word(Word.FUTEX))
        arguments = map(self.zero.like, (operation, value, 0))
        _call(function, number, self._word(Word.IS_ASLEEP), *arguments)

    def _float_mode(self) -> Number:
        if self.is_arm:
            return Number(*assembly("mrs $0, fpcr", ["=r"], results=[self.kernel.integer]))
        _store(self.workgroup, self.zero)
        assembly("stmxcsr ($0)", ["r"], [self.workgroup.value])
        return _load(self.workgroup)

    def _set_float_mode(self, mode: Number) -> None:
        if self.is_arm:
            assembly("msr fpcr, $0", ["r"], [mode.value])
        else:
            _store(self.workgroup, mode)
            assembly("ldmxcsr ($0)", ["r"], [self.workgroup.value])

    def _word(self, word: Word) -> Number:
        return self.team + word * _WORD

    def _range(self, member: Number) -> Number:
        return self._word(Word.RANGES) + member * (LINE * _WORD)


def _workgroups(launch: Number) -> Number:
    return _halves(_load(launch + Field.WORKGROUPS * _WORD))[1]


def _halves(word: Number) -> tuple[Number, Number]:
    return word & (1 << _HALF) - 1, word >> _HALF


def _repeat(body: Callable[..., Sequence[Number]], *carried: Number) -> list[Number]:
    """`again, *carried = body(*carried)`, until `again` is false."""
    types = [number.value.type for number in carried]
    loop = scf.WhileOp(types, [number.value for number in carried])
    with ir.InsertionPoint(block := loop.before.blocks.append(*types)):
        again, *changed = body(*map(Number, block.arguments))
        scf.ConditionOp(again.value, [number.value for number in changed])
    with ir.InsertionPoint(block := loop.after.blocks.append(*types)):
        scf.YieldOp(list(block.arguments))
    return list(map(Number, loop.results))


def _pointer(address: Number) -> ir.Value:
    return llvm.inttoptr(llvm.PointerType.get(), address.value)


def _load(address: Number) -> Number:
    acquire = llvm.AtomicOrdering.acquire
    return Number(llvm.load(address.element, _pointer(address), alignment=_WORD, ordering=acquire))


def _store(address: Number, word: Number) -> None:
    release = llvm.AtomicOrdering.release
    llvm.store(word.value, _pointer(address), alignment=_WORD, ordering=release)


def _exchange(address: Number, old: Number, new: Number) -> Number:
    """Stores `new` if the word is still `old`, and gives whether it did."""
    outcome = llvm.AtomicCmpXchgOp(_pointer(address), old.value, new.value, _ORDERED, _ORDERED)
    return Number(llvm.extractvalue(ir.IntegerType.get_signless(1), outcome.result, [1]))


def _call(function: Number, *arguments: Number) -> None:
    operands = [_pointer(function), *(number.value for number in arguments)]
    llvm.call_intrinsic(None, _CALL, operands, [], [])
