"""The PTX instructions that MLIR's portable dialects do not reach."""

from __future__ import annotations

from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import arith, memref

from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.dims import is_open
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.lowering.kernels.buffers import WORD, Buffer
from dotfuse.lowering.kernels.emitter import Values, assembly
from dotfuse.lowering.kernels.index import Guard, Index
from dotfuse.lowering.kernels.shared import Shared

TYPE_NAMES = {
    DType.F16: "f16",
    DType.BF16: "bf16",
    DType.F32: "f32",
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
    cache = "cg" if size == WORD else "ca"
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


def commit_copies() -> None:
    assembly("cp.async.commit_group;")


def await_copies(still_pending: int) -> None:
    assembly(f"cp.async.wait_group {still_pending};")


def publish_copies(device: Device) -> None:
    """Makes this thread's writes to shared memory visible to wgmma, which reads by another path."""
    if device.can(Ability.WARPGROUP_MATRICES):
        assembly("fence.proxy.async.shared::cta;")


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
    return assembly(text, ["=f", *["f"] * len(operands)], operands, [operands[0].type], pure=True)[
        0
    ]
