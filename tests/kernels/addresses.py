"""Following the addresses of any GPU's kernels without that GPU.

It runs a kernel's integer arithmetic for all threads of some workgroups. Floats and vectors are
unknown, and both arms are taken of a branch that depends on them. It fails on an access outside a
buffer or workgroup memory, and on one to a word that a copy in the background may still write.
"""

import math
import operator
import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from iree.compiler import ir

from dotfuse.dialects.dims import Sizes
from dotfuse.lowering.kernels.buffers import WORD

_AT_EACH_END = 6
"""The workgroups that are followed at each end of a grid, and as many again in between."""
_MEMORY_APART = 1 << 40
_COMPARISONS = [operator.eq, operator.ne, *[operator.lt, operator.le, operator.gt, operator.ge] * 2]
_FIRST_UNSIGNED_COMPARISON = 6
_SIGNED = {
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "andi": operator.and_,
    "ori": operator.or_,
    "xori": operator.xor,
    "shli": operator.lshift,
    "shrsi": operator.rshift,
    "floordivsi": operator.floordiv,
    "divsi": lambda a, b: np.sign(a) * np.sign(b) * (abs(a) // abs(b)),
    "minsi": np.minimum,
    "maxsi": np.maximum,
    "select": np.where,
    **dict.fromkeys(["index_cast", "extsi", "trunci"], operator.pos),
}
_UNSIGNED = {
    "divui": operator.floordiv,
    "remui": operator.mod,
    "shrui": operator.rshift,
    "minui": np.minimum,
    "extui": operator.pos,
}
_SHARED_ACCESS = re.compile(r"(ldmatrix|ld\.shared\.v2|ld\.shared|st\.shared).*\[\$(\d+)\+(\d+)\]")
_SHARED_BYTES = {"ldmatrix": WORD, "ld.shared.v2": 8, "ld.shared": 4, "st.shared": 8}
_COPY = re.compile(r"cp\.async\.c.*\[\$0\+(\d+)\], \[\$1\+(-?\d+)\], (\d+)")


def assert_sound_addresses(lowered, sizes=None, integers=lambda binding: 3 * binding):
    """`integers` gives the number that fills a buffer of integers. It lists the launches."""
    sizes, followed = Sizes(sizes), []
    for job in {id(code.job): code.job for code in lowered.assembly.code.values()}.values():
        kernels = {kernel.name: kernel for kernel in job.kernels}
        for launch in (x for x in job.launches if sizes[x.is_on]):
            with np.errstate(divide="ignore"):
                _Threads(kernels[launch.symbol], launch, sizes, integers).run()
            followed.append(launch.symbol)
    return followed


class _Step(NamedTuple):
    name: str
    op: ir.OpView
    operands: list
    results: list
    blocks: list
    """For each region, its arguments and its steps."""


def _steps_of(block):
    return [
        _Step(
            op.operation.name,
            op,
            list(op.operands),
            list(op.results),
            [(list(x.arguments), _steps_of(x)) for region in op.regions for x in region],
        )
        for op in block
        if not op.results or op.regions or _matters(op)
    ]


def _matters(op):
    accesses = op.operation.name in ("memref.load", "llvm.inline_asm")
    return accesses or _width(op.results[0].type) or isinstance(op.results[0].type, ir.MemRefType)


def _width(kind):
    """Of an integer, or else 0."""
    return kind.width if isinstance(kind, ir.IntegerType) else 64 * isinstance(kind, ir.IndexType)


def _bytes_of(kind):
    if isinstance(kind, ir.VectorType):
        return kind.shape[0] * _bytes_of(kind.element_type)
    return kind.width // 8


def _unsigned(x, width):
    return x if width == 64 else x & (1 << width) - 1


def _wrapped(x, width):
    half = 1 << width - 1
    return x if width in (1, 64) else _unsigned(x + half, width) - half


@dataclass(frozen=True)
class _Memory:
    binding: int | None
    """None for workgroup memory."""
    start: int
    size: int


class _Threads:
    """An integer is an array by workgroup and thread, or None if it is unknown."""

    def __init__(self, kernel, launch, sizes, integers):
        self._kernel, self._integers = kernel, integers
        self._grid, self._constants = sizes.of(launch.grid), sizes.of(launch.constants)
        count = math.prod(self._grid)
        spread = np.linspace(0, count - 1, _AT_EACH_END + 2).astype(np.int64)
        ends = [*range(_AT_EACH_END), *range(count - _AT_EACH_END, count)]
        self._workgroups = np.unique(np.clip([*ends, *spread], 0, count - 1))[:, None]
        self._threads = np.arange(kernel.threads)[None]
        self._values, self._pointers = {}, {}
        self._copies = [[]]
        """The groups of copies in flight, each a list of arrays of words. The last is open."""

    def run(self):
        running = np.full((self._workgroups.size, self._threads.size), math.prod(self._grid) > 0)
        self._block(([], _steps_of(self._kernel.entry)), [], running)

    def _block(self, block, given, running):
        """Gives the operands of its last step."""
        arguments, steps = block
        self._values.update(zip(arguments, given, strict=True))
        for step in steps:
            operands = [self._values.get(x) for x in step.operands]
            method = getattr(self, "_" + step.name.replace(".", "_"), self._arithmetic)
            found = method(step, running, *operands)
            found = found if isinstance(found, list) else [found] * len(step.results)
            self._values.update(zip(step.results, found, strict=True))
        return operands

    def _arithmetic(self, step, running, *operands):
        dialect, _, name = step.name.partition(".")
        if dialect != "arith" or any(x is None for x in operands):
            return None
        if name in _UNSIGNED:
            operands = [_unsigned(x, _width(step.operands[0].type)) for x in operands]
        function = _UNSIGNED.get(name) or _SIGNED.get(name)
        return function and _wrapped(function(*operands), _width(step.results[0].type))

    def _arith_constant(self, step, running):
        return np.int64(step.op.attributes["value"].value)

    def _arith_cmpi(self, step, running, a, b):
        predicate = step.op.attributes["predicate"].value
        if a is None or b is None:
            return None
        if predicate >= _FIRST_UNSIGNED_COMPARISON:
            a, b = (np.asarray(x).astype(np.uint64) for x in (a, b))
        return _COMPARISONS[predicate](a, b).astype(np.int64)

    def _gpu_thread_id(self, step, running):
        return self._threads

    def _gpu_shuffle(self, step, running, value, bits, width):
        return [self._from_threads(value, self._threads ^ bits), None]

    def _from_threads(self, value, sources):
        return value if value is None else (value + 0 * self._threads)[:, sources[0]]

    def _hal_interface_workgroup_id(self, step, running):
        return divmod(self._workgroups, max(self._grid[0], 1))[1 - step.op.dimension.value]

    def _hal_interface_workgroup_count(self, step, running):
        return np.int64(self._grid[step.op.dimension.value])

    def _hal_interface_constant_load(self, step, running):
        return np.int64(self._constants[step.op.ordinal.value])

    def _hal_interface_binding_subspan(self, step, running, *length):
        return self._memory(step, step.op.attributes["binding"].value, *length)

    def _memref_alloc(self, step, running):
        return self._memory(step, None)

    def _memory(self, step, binding, length=None):
        kind = step.results[0].type
        size = int(kind.shape[0] if length is None else length) * _bytes_of(kind.element_type)
        start = 0 if binding is None else (binding + 1) * _MEMORY_APART
        return _Memory(binding, start, size)

    def _memref_extract_aligned_pointer_as_index(self, step, running, memory):
        self._pointers[memory.start] = memory
        return np.int64(memory.start)

    def _memref_load(self, step, running, memory, index):
        kind = step.results[0].type
        self._element(step, running, memory, index, kind)
        is_known = memory.binding is not None and _width(kind) >= 32
        return np.int64(self._integers(memory.binding)) if is_known else None

    def _memref_store(self, step, running, value, memory, index):
        self._element(step, running, memory, index, step.operands[0].type)

    def _element(self, step, running, memory, index, kind):
        if index is not None:
            self._access(step, running, memory, index * _bytes_of(kind), _bytes_of(kind))

    def _access(self, step, running, memory, byte, size):
        """Gives the words that it touches, numbered across the workgroups."""
        byte = np.broadcast_to(byte, running.shape)
        stray = byte[running & ((byte < 0) | (byte + size > memory.size) | (byte % size != 0))]
        assert not stray.size, f"{self._kernel.name}: byte {stray[0]} of {memory} in {step.op}"
        words = (self._workgroups * _MEMORY_APART + byte // WORD)[running]
        if memory is self._pointers.get(0) and step.name != "copy":
            in_flight = [x for group in self._copies for x in group]
            is_raced = in_flight and np.isin(words, np.concatenate(in_flight)).any()
            assert not is_raced, f"{self._kernel.name}: a copy is in flight under {step.op}"
        return words

    def _llvm_inline_asm(self, step, running, *operands):
        text = step.op.asm_string.value
        if found := _COPY.match(text):
            self._copy(step._replace(name="copy"), running, *map(int, found.groups()), *operands)
        elif found := _SHARED_ACCESS.match(text):
            byte = operands[int(found[2]) - step.op.constraints.value.count("=")] + int(found[3])
            self._access(step, running, self._pointers[0], byte, _SHARED_BYTES[found[1]])
        elif text.startswith("cp.async.commit_group"):
            self._copies.append([])
        elif found := re.match(r"cp\.async\.wait_group (\d+)", text):
            del self._copies[: -1 - int(found[1])]
        elif text.startswith("cp.async.mbarrier"):  # Barriers in memory are not followed.
            self._copies = [[]]
        elif text.startswith("shfl.sync.idx"):
            return self._from_threads(operands[0], self._threads // 32 * 32)
        return None

    def _copy(self, step, running, ahead, skip, size, target, source, read=1):
        self._copies[-1].append(
            self._access(step, running, self._pointers[0], target + ahead, size)
        )
        reading, source = running & (read != 0), np.broadcast_to(source + skip, running.shape)
        if reading.any():
            start = (source[reading][0] + _MEMORY_APART // 2) // _MEMORY_APART * _MEMORY_APART
            self._access(step, reading, self._pointers[start], source - start, size)

    def _scf_if(self, step, running, condition):
        arms = [running] * 2 if condition is None else [running & (condition == x) for x in (1, 0)]
        found = [self._block(x, [], arms[i]) for i, x in enumerate(step.blocks) if arms[i].any()]
        if len(found) < 2:
            return found[0] if found else None
        return [_either(condition, *pair) for pair in zip(*found, strict=True)]

    def _scf_for(self, step, running, first, stop, stride, *carried):
        assert first is not None and stop is not None, "the length of a loop is unknown"
        carried = list(carried)
        while (inside := running & (first < stop)).any():
            changed = self._block(step.blocks[0], [first, *carried], inside)
            carried = [_either(first < stop, *pair) for pair in zip(changed, carried, strict=True)]
            first = first + stride
        return carried

    def _scf_while(self, step, running, *carried):
        """Only its first trip, since data decides on the others."""
        condition, *carried = self._block(step.blocks[0], carried, running)
        self._block(step.blocks[1], carried, running & (condition is None or condition == 1))


def _either(condition, a, b):
    return None if any(x is None for x in (condition, a, b)) else np.where(condition, a, b)
