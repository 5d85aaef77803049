"""The PTX instructions that MLIR's portable dialects do not reach."""

from __future__ import annotations

from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import arith, memref

from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.dims import ceil_div, is_open, surely, typical
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.lowering.kernels import vectors
from dotfuse.lowering.kernels.buffers import WORD, Buffer
from dotfuse.lowering.kernels.emitter import Values, assembly
from dotfuse.lowering.kernels.index import Guard, Index
from dotfuse.lowering.kernels.shared import Shared
from dotfuse.lowering.number import Number

_LEAST_PREFETCH = 4096
_HOT_BYTES = 4096
"""So small a buffer lies in a few slices of the device's cache, for which all workgroups would
queue. It is copied through each multiprocessor's own cache."""
TYPE_NAMES = {
    DType.F16: "f16",
    DType.BF16: "bf16",
    DType.F32: "f32",
    DType.F8E4M3FN: "e4m3",
    DType.F8E5M2: "e5m2",
    DType.I8: "s8",
    DType.U8: "u8",
    DType.I32: "s32",
}


def register_class(dtype: DType) -> str:
    return "f" if dtype.is_float else "r"


def registers(first: int, count: int) -> str:
    """A brace list of consecutive assembly operands."""
    return "{" + ",".join(f"${first + i}" for i in range(count)) + "}"


def shared_address(shared: Shared, byte: Index) -> ir.Value:
    """The 32-bit address of a byte. Callers add constants in the instruction, where it is free."""
    kernel = shared.kernel

    def base() -> ir.Value:
        pointer = memref.extract_aligned_pointer_as_index(shared.memory)
        return arith.index_cast(kernel.integer, pointer)

    start = kernel.once(shared, base)
    return kernel.once((shared, byte), lambda: arith.addi(start, kernel.number(byte)))


def copy_async(
    shared: Shared,
    byte: Index,
    buffer: Buffer,
    source: Index,
    conditions: Sequence[Guard],
    size: int = WORD,
) -> None:
    """Starts copying the piece of that size and number, or zeros unless the conditions hold."""
    kernel, i64 = shared.kernel, ir.IntegerType.get_signless(64)
    base = kernel.once(buffer, lambda: memref.extract_aligned_pointer_as_index(buffer.scalars()))
    scale = kernel.subscript(Index(size))
    skip = 0 if is_open(source.offset) else source.offset
    address = arith.addi(base, arith.muli(kernel.subscript(source - skip), scale))
    operands = [shared_address(shared, byte - byte.offset), arith.index_cast(i64, address)]
    cache = "ca" if size < WORD or surely(buffer.bytes <= _HOT_BYTES) else "cg"
    text = f"cp.async.{cache}.shared.global [$0+{byte.offset}], [$1+{skip * size}], {size}"
    if not conditions:
        assembly(f"{text};", ["r", "l"], operands)
        return
    read = arith.select(kernel.holds(conditions), kernel.constant(size), kernel.constant(0))
    assembly(f"{text}, $2;", ["r", "l", "r"], [*operands, read])


def prefetch(buffer: Buffer, word: Index) -> None:
    """Draws a word into the second-level cache, which is right even while it is being written."""
    kernel = buffer.kernel
    base = kernel.once(buffer, lambda: memref.extract_aligned_pointer_as_index(buffer.scalars()))
    address = arith.addi(base, arith.muli(kernel.subscript(word), kernel.subscript(Index(WORD))))
    operand = arith.index_cast(ir.IntegerType.get_signless(64), address)
    assembly("prefetch.global.L2 [$0];", ["l"], [operand])


def prefetch_constant(buffer: Buffer, most: int) -> None:
    """Has the first workgroups draw a buffer of up to `most` bytes into the second-level cache.

    It happens before all else in the kernel, so no wait for the kernel before holds it up.
    """
    subspan, kernel = next(iter(buffer.subspans.values())), buffer.kernel
    size = buffer.bytes // WORD * WORD
    if not 0 < size <= most:
        return
    workgroups = max(1, min(typical(kernel.grid[0]), kernel.device.compute_units))
    share = min(size, max(ceil_div(size, workgroups * WORD) * WORD, _LEAST_PREFETCH))
    text = f"""{{ .reg .pred p; .reg .b32 thread, first; .reg .b64 address;
        mov.u32 thread, %tid.x; mov.u32 first, %ctaid.x; setp.eq.u32 p, thread, 0;
        setp.lt.and.u32 p, first, {ceil_div(size, share)}, p;
        mul.lo.u32 first, first, {share}; min.u32 first, first, {size - share};
        cvt.u64.u32 address, first; add.u64 address, address, $0;
        @p cp.async.bulk.prefetch.L2.global [address], {share}; }}"""
    with ir.InsertionPoint.after(subspan):
        pointer = memref.extract_aligned_pointer_as_index(subspan.result)
        assembly(text, ["l"], [arith.index_cast(ir.IntegerType.get_signless(64), pointer)])


def commit_copies() -> None:
    assembly("cp.async.commit_group;")


def await_copies(still_pending: int) -> None:
    assembly(f"cp.async.wait_group {still_pending};")


def publish_copies(device: Device) -> None:
    """Makes this thread's writes to shared memory visible to wgmma, which reads by another path."""
    if device.can(Ability.WARPGROUP_MATRICES):
        assembly("fence.proxy.async.shared::cta;")


def init_barrier(shared: Shared, byte: Index, arrivals: int) -> None:
    """Makes 8 bytes a barrier whose phase ends whenever so many threads have arrived."""
    assembly(f"mbarrier.init.shared.b64 [$0], {arrivals};", ["r"], [shared_address(shared, byte)])


def arrive(shared: Shared, barrier: Index) -> None:
    assembly("mbarrier.arrive.shared.b64 _, [$0];", ["r"], [shared_address(shared, barrier)])


def arrive_after_copies(shared: Shared, barrier: Index, *, and_stores: bool) -> None:
    """Arrives once this thread's copies so far are done. It does not wait for them."""
    text = f"cp.async.mbarrier.arrive{'' if and_stores else '.noinc'}.shared.b64 [$0];"
    assembly(text, ["r"], [shared_address(shared, barrier)])
    if and_stores:
        arrive(shared, barrier)


def await_barrier(shared: Shared, barrier: Index, parity: Index) -> None:
    """Until the latest phase of that parity is over. At first, an odd one counts as over."""
    assembly(
        "{ .reg .pred over; again: mbarrier.try_wait.parity.shared.b64 over, [$0], $1; "
        "@!over bra again; }",
        ["r", "r"],
        [shared_address(shared, barrier), shared.kernel.number(parity)],
    )


def expect_bytes(shared: Shared, byte: Index, count: Index) -> None:
    """Makes a barrier whose first phase ends when the cluster has sent it so many bytes."""
    init_barrier(shared, byte, 1)
    assembly(
        "mbarrier.arrive.expect_tx.shared.b64 _, [$0], $1; fence.mbarrier_init.release.cluster;",
        ["r", "r"],
        [shared_address(shared, byte), shared.kernel.number(count)],
    )


def arrive_in_cluster() -> None:
    assembly("barrier.cluster.arrive.relaxed.aligned;")


def await_cluster() -> None:
    assembly("barrier.cluster.wait.aligned;")


def send(shared: Shared, quad: ir.Value, rank: int, word: Index, barrier: Index) -> None:
    """Stores a word in one of the cluster's workgroups, and counts it at a barrier there."""
    kernel, quad = shared.kernel, vectors.reinterpret(quad, ir.IntegerType.get_signless(32))

    def there(byte: Index) -> ir.Value:
        text, here = f"mapa.shared::cluster.u32 $0, $1, {rank};", shared_address(shared, byte)
        return assembly(text, ["=r", "r"], [here], [kernel.integer], pure=True)[0]

    assembly(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 "
        f"[$0+{word.offset * WORD}], {registers(2, 4)}, [$1];",
        ["r"] * 6,
        [there((word - word.offset) * WORD), there(barrier)]
        + [vectors.lane_of(quad, lane) for lane in range(4)],
    )


def uniform(number: Number) -> Number:
    """One that a whole warp shares. `ptxas` makes better code once it can see so."""
    text = "shfl.sync.idx.b32 $0, $1, 0, 31, 0xffffffff;"
    return Number(assembly(text, ["=r", "r"], [number.value], [number.value.type])[0])


def load_matrices(shared: Shared, word: Index, *, transposed: bool) -> Values:
    """Four 8x8 matrices of 16 bits, whose 32 lines the 32 lanes point to."""
    address = shared_address(shared, (word - word.offset) * WORD)
    return assembly(
        f"ldmatrix.sync.aligned.m8n8.x4{'.trans' if transposed else ''}.shared.b16 "
        f"{registers(0, 4)}, [$4+{word.offset * WORD}];",
        ["=r"] * 4 + ["r"],
        [address],
        [shared.kernel.integer] * 4,
    )


def load_floats(shared: Shared, byte: Index, count: int) -> Values:
    """One f32, or two that are aligned as a pair."""
    kind, results = (".v2", registers(0, 2)) if count == 2 else ("", "$0")
    return assembly(
        f"ld.shared{kind}.f32 {results}, [${count}+{byte.offset}];",
        [*["=f"] * count, "r"],
        [shared_address(shared, byte - byte.offset)],
        [ir.F32Type.get()] * count,
    )


def store_pair(shared: Shared, byte: Index, pair: Sequence[ir.Value], dtype: DType) -> None:
    assembly(
        f"st.shared.v2.{TYPE_NAMES[dtype]} [$0+{byte.offset}], {{$1,$2}};",
        ["r", *[register_class(dtype)] * 2],
        [shared_address(shared, byte - byte.offset), *pair],
    )


def pack_pair(low: ir.Value, high: ir.Value, dtype: DType) -> ir.Value:
    """Two f32, rounded into the halves of one register."""
    text = f"cvt.rn.{TYPE_NAMES[dtype]}x2.f32 $0, $2, $1;"
    return assembly(
        text, ["=r", "f", "f"], [low, high], [ir.IntegerType.get_signless(32)], pure=True
    )[0]


def float_function(instruction: str, operands: Sequence[ir.Value]) -> ir.Value:
    """An instruction such as `ex2.approx`, on f32 scalars."""
    text = f"{instruction}.f32 {registers(0, 1 + len(operands))[1:-1]};"
    constraints = ["=f", *["f"] * len(operands)]
    return assembly(text, constraints, operands, [operands[0].type], pure=True)[0]
