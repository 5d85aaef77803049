"""CDNA's MFMA and RDNA's WMMA. They use every lane, whatever EXEC says.

Lane l holds row l mod M of A and column l mod N of B, and the groups of M lanes share out the
depth. It holds column l mod N of the sums, in rows that `_sum_rows` gives.
"""

import ml_dtypes
import numpy as np

from tests.amd import Fault
from tests.amd.instructions.floats import FP8, FP8_OF_GFX942
from tests.amd.registers import dtype_of, read_words, reader, write_words
from tests.amd.table import builder

_ELEMENTS = {
    "f16": np.float16,
    "f32": np.float32,
    "f64": np.float64,
    "i8": np.int8,
    "iu8": np.uint8,
}
_ELEMENTS |= {"bf16": ml_dtypes.bfloat16, "bf16_1k": ml_dtypes.bfloat16}


def _sum_rows(instruction, total, side, count):
    """The row of each of a lane's `count` sums. The rows of later blocks follow the first's."""
    group, i = np.arange(instruction.lanes)[:, None] // side, np.arange(count)
    groups = instruction.lanes // side
    run = 1 if total == "f64" or instruction.generation == 11 else 4 if groups * side == 64 else 8
    return (i // run * groups + group) * run + i % run


def _element_types(instruction, names):
    fp8 = FP8_OF_GFX942 if instruction.chip == "gfx942" else FP8
    if names == "iu8":
        return [np.int8 if x else np.uint8 for x in instruction.modifiers.pop("neg_lo", [0, 0])[:2]]
    if names in _ELEMENTS:
        return [_ELEMENTS[names]] * 2
    if set(names.split("_")) <= set(fp8):
        return [fp8[name] for name in names.split("_")]
    raise Fault(f"the emulator does not know matrices of {names}")


def _values(waves, operand, dtype, count):
    """[wave, lane, count]. A constant stands for every value."""
    if operand.file != "number":
        return read_words(waves, operand).view(dtype)
    constant = reader(operand, f"{np.dtype(dtype).kind}{8 * np.dtype(dtype).itemsize}")(waves)
    return np.broadcast_to(constant[..., None], (*waves.shape, count))


def _spread(values, indices):
    """A sparse operand has two values of every four, and two bits for the place of each."""
    position = np.arange(values.shape[-1])
    places = position // 2 * 4 + (indices[..., None] >> 2 * position & 3)
    dense = np.zeros((*values.shape[:-1], 2 * len(position)))
    np.put_along_axis(dense, places, values, axis=-1)
    return dense


@builder(r"v_(mfma|smfmac|wmma)_(f32|f64|i32)_(\d+)x\d+x(\d+)(?:_\d+b)?_?(\w+)")
def _multiply(instruction, unit, total, side, depth, elements):
    (result, *factors, last), side, depth = instruction.operands, int(side), int(depth)
    dtypes, dtype = _element_types(instruction, elements), dtype_of(total)
    count = 4 * result.count // dtype.itemsize
    blocks = count * instruction.lanes // side**2
    rows, columns = _sum_rows(instruction, total, side, count), np.arange(instruction.lanes) % side
    is_sparse = unit == "smfmac"
    if is_sparse and depth * side > 1024 // np.dtype(dtypes[0]).itemsize:
        raise Fault("the emulator does not know the layout of gfx950's sparse operands")
    index_set = instruction.modifiers.pop("abid", 0) if is_sparse else 0

    def matrix(values):
        """[wave, block, row, depth]."""
        if instruction.generation == 11:
            values, copy = np.split(values, 2, axis=1)
            if not np.array_equal(values, copy, equal_nan=True):
                raise Fault("the two halves of the wave hold different operands")
        grouped = values.reshape(len(values), -1, blocks, side, values.shape[-1])
        return grouped.transpose(0, 2, 3, 1, 4).reshape(len(values), blocks, side, depth)

    def run(waves):
        a, b = (
            _values(waves, x, t, depth * side * blocks // instruction.lanes).astype(np.float64)
            for x, t in zip(factors, dtypes, strict=True)
        )
        if is_sparse:
            a = _spread(a, reader(last, "u32")(waves) >> 2 * a.shape[-1] * index_set)
        a, b = (np.where(waves.active[..., None], x, 0) for x in (a, b))
        product = (matrix(a) @ matrix(b).swapaxes(2, 3)).reshape(len(a), -1, side)
        sums = product[:, rows, columns[:, None]]
        sums = sums + _values(waves, result if is_sparse else last, dtype, count)
        sums = (sums.astype(np.int64) if total == "i32" else sums).astype(dtype, order="C")
        write_words(waves, result, sums.view("u4").transpose(2, 0, 1), waves.active)

    return run
