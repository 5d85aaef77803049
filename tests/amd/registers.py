"""Reading and writing operands, of a type such as `f16` or `u64`, or `mask`: a bool a lane."""

import numpy as np

from tests.amd import Fault
from tests.amd.decoding import EXEC

_PARTS = {"l": (0, 16), "h": (16, 16), "WORD_0": (0, 16), "WORD_1": (16, 16), "DWORD": (0, 32)}
_PARTS |= {f"BYTE_{i}": (8 * i, 8) for i in range(4)}


def dtype_of(kind):
    return np.dtype(f"{kind[0].replace('b', 'u')}{int(kind[1:]) // 8}")


def bits_of(values):
    return values.view(f"u{values.itemsize}")


def lanes_of(words):
    """A bool for each lane, from the one or two scalar registers of a mask."""
    joined = np.concatenate(words, axis=1) if len(words) > 1 else words[0]
    return np.unpackbits(joined.view(np.uint8), axis=1, bitorder="little").view(bool)


def words_of(lanes):
    return np.packbits(lanes, axis=1, bitorder="little").view(np.uint32).T[..., None]


def reader(operand, kind, shuffle=None):
    """A function from waves to an operand's values. They may be a view of its register."""
    if kind == "mask":
        return _mask_reader(operand)
    read = _number_reader(operand, kind, shuffle)
    return (lambda waves: _flushed(waves, read(waves))) if kind == "f32" else read


def _flushed(waves, values):
    return values * (abs(values) >= np.finfo(np.float32).tiny) if waves.flushes else values


def _number_reader(operand, kind, shuffle):
    dtype = dtype_of(kind)
    fetch = _fetcher(operand, dtype)
    if not (shuffle or operand.part or operand.absolute or operand.negated or dtype.itemsize < 4):
        return lambda waves: fetch(waves).view(dtype)
    sign = 1 << 8 * dtype.itemsize - 1
    start, width = _PARTS[operand.part or "DWORD"]

    def read(waves):
        bits = shuffle(waves, fetch(waves)) if shuffle else fetch(waves)
        if width < 32:
            bits = (bits >> start).astype(f"{'i' if operand.sign_extended else 'u'}{width // 8}")
        bits = bits.astype(f"u{dtype.itemsize}", copy=False)
        bits = bits & sign - 1 if operand.absolute else bits
        return (bits ^ sign if operand.negated else bits).view(dtype)

    return read


def _fetcher(operand, dtype):
    file, first = operand.file, operand.first
    if file in ("number", "null"):
        constant = _constant(operand.number, dtype)
        return lambda waves: constant
    _check_width(operand, dtype)
    if dtype.itemsize < 8:
        return lambda waves: waves.files[file][first]
    return lambda waves: (
        waves.files[file][first + 1].astype(np.uint64) << 32 | waves.files[file][first]
    )


def _check_width(operand, dtype):
    if operand.count != max(dtype.itemsize // 4, 1):
        raise Fault(f"{operand.count} registers were given for one {dtype}")


def _constant(number, dtype):
    """An integer stands for its bits, and a literal for a double is the upper half of them."""
    size = max(dtype.itemsize, 4)
    if isinstance(number, float):
        bits = bits_of(np.full((1, 1), number, dtype if dtype.kind == "f" else f"f{size}"))
        return bits.astype(f"u{size}")
    if dtype == np.float64 and 64 < number < 2**32:
        number <<= 32
    elif dtype == np.int64 and 2**31 <= number < 2**32:
        number -= 2**32
    return np.full((1, 1), number % (1 << 8 * size), f"u{size}")


def _mask_reader(operand):
    if operand.file == "s":
        return lambda waves: lanes_of(waves.s[operand.first : operand.first + operand.count])
    lanes = np.array([[operand.number >> lane & 1 for lane in range(64)]], bool)
    return lambda waves: lanes[:, : waves.shape[1]]


def writer(operand, kind):
    """A function of waves, values, and the lanes to write. Values are rounded or wrapped to fit."""
    if operand.file == "null":
        return lambda waves, values, where: None
    if kind == "mask":
        return lambda waves, values, where: write_words(
            waves, operand, words_of(values & where & waves.lanes)
        )
    dtype = dtype_of(kind)
    _check_width(operand, dtype)
    start, width = _PARTS[operand.part or "DWORD"]
    field = (1 << width) - 1 << start

    def write(waves, values, where):
        values = values.astype(dtype, copy=False)
        bits = bits_of(_flushed(waves, values) if kind == "f32" else values)
        if dtype.itemsize == 8:
            return write_words(
                waves, operand, [bits.astype("u4"), (bits >> 32).astype("u4")], where
            )
        if width < 32:
            bits = bits.astype(np.uint32) << start & field
            if not operand.padded:
                bits = bits | waves.files[operand.file][operand.first] & (field ^ 0xFFFFFFFF)
        return write_words(waves, operand, [bits], where)

    return write


def read_words(waves, operand):
    """The registers of an operand, as an array of [wave, lane, word]."""
    registers = waves.files[operand.file][operand.first : operand.first + operand.count]
    return np.ascontiguousarray(registers.transpose(1, 2, 0))


def write_words(waves, operand, words, where=True):
    """Scalar registers are written for the active waves, whatever the lanes."""
    registers, is_scalar = waves.files[operand.file], operand.file == "s"
    for index, word in enumerate(words, operand.first):
        np.copyto(registers[index], word, where=waves.active if is_scalar else where)
    if is_scalar and operand.first in (EXEC, EXEC + 1):
        waves.update_lanes()
