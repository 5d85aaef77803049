"""Instructions that move values between lanes. DPP, which is a modifier, is in dpp.py."""

import re

import numpy as np

from tests.amd import Fault
from tests.amd.registers import reader, write_words
from tests.amd.table import builder, define


def _lane_numbers(lanes):
    return np.arange(lanes.shape[1])[None]


def _from_lanes(values, sources):
    sources = np.broadcast_to(sources, (len(values), sources.shape[1]))
    return np.take_along_axis(values, sources.astype(np.intp) % values.shape[1], axis=1)


def _count_below(first):
    """Counts the bits of a mask, whose first is for lane `first`, that belong to lower lanes."""

    def count(mask, start, lanes):
        below = (1 << (_lane_numbers(lanes) - first).clip(0, 32)) - 1
        return np.bitwise_count(mask & below) + start

    return count


define("v_mbcnt_lo_u32_b32", "u32 <- u32 u32 exec", _count_below(0))
define("v_mbcnt_hi_u32_b32", "u32 <- u32 u32 exec", _count_below(32))
define("v_readlane_b32", "b32 <- b32 u32", _from_lanes)
define(
    "v_readfirstlane_b32", "b32 <- b32 exec", lambda x, on: _from_lanes(x, on.argmax(1)[:, None])
)
define("v_permlane64_b32", "b32 <- b32", lambda x: _from_lanes(x, _lane_numbers(x) ^ 32))


@builder("v_writelane_b32")
def _write_lane(instruction):
    value, lane = (reader(x, "u32") for x in instruction.operands[1:])

    def run(waves):
        chosen = waves.active & (_lane_numbers(waves.lanes) == lane(waves) % instruction.lanes)
        write_words(waves, instruction.operands[0], [value(waves)], chosen)

    return run


def _gather(result, source, choose):
    """A lane that is off gives zero."""
    read = reader(source, "b32")
    return lambda waves: write_words(
        waves, result, [_from_lanes(read(waves) * waves.lanes, choose(waves))], waves.where
    )


@builder("ds_bpermute_b32")
def _permute_backwards(instruction):
    """RDNA reaches only the 32 lanes of the same half."""
    result, address, source = instruction.operands
    offset, read = instruction.modifiers.pop("offset", 0), reader(address, "u32")
    reach, lane = 63 if instruction.generation == 9 else 31, np.arange(instruction.lanes)
    return _gather(
        result, source, lambda waves: (read(waves) + offset) >> 2 & reach | lane & ~reach
    )


@builder("ds_swizzle_b32")
def _swizzle(instruction):
    lane = np.arange(instruction.lanes)[None]
    match re.findall(r"\w+", str(instruction.modifiers.pop("offset", 0))):
        case ["swizzle", "SWAP", size]:
            sources = lane ^ int(size)
        case ["swizzle", "REVERSE", size]:
            sources = lane ^ int(size) - 1
        case ["swizzle", "BROADCAST", size, chosen]:
            sources = lane & -int(size) | int(chosen)
        case ["swizzle", "QUAD_PERM", *order]:
            sources = lane & ~3 | np.array(order, int)[lane & 3]
        case ["swizzle", "BITMASK_PERM", letters]:  # Each bit is 0, 1, preserved or inverted.
            kept, flipped = (
                int("".join("01"[x in some] for x in letters), 2) for some in ("pi", "1i")
            )
            sources = lane & (kept | 32) ^ flipped
        case _:
            raise Fault("the emulator does not know this swizzle")
    return _gather(*instruction.operands, lambda waves: sources)


@builder("v_permlane(x?)16_b32")
def _permute_rows(instruction, crosses):
    """Each lane has four bits that choose a lane of its own row, or with `x` of the other one."""
    value, low, high = (reader(x, "u32") for x in instruction.operands[1:])
    reads_inactive, reads_zero = map(bool, instruction.modifiers.pop("op_sel", [0, 0])[:2])
    lane = np.arange(instruction.lanes)

    def run(waves):
        choices = (high(waves).astype(np.int64) << 32 | low(waves)) >> 4 * (lane & 15) & 15
        sources = lane & ~15 ^ 16 * bool(crosses) | choices
        has_source = _from_lanes(waves.lanes, sources) | reads_inactive
        moved = _from_lanes(value(waves), sources) * has_source
        write_words(
            waves, instruction.operands[0], [moved], waves.lanes & (has_source | reads_zero)
        )

    return run


@builder("v_permlane(16|32)_swap_b32")
def _swap_rows(instruction, size):
    """The first register's odd rows change places with the second one's even rows."""
    lane, reads = np.arange(instruction.lanes), [reader(x, "b32") for x in instruction.operands]
    is_odd, other = lane & int(size) > 0, lane ^ int(size)

    def run(waves):
        a, b = (read(waves) for read in reads)
        swapped = np.where(is_odd, b[:, other], a), np.where(is_odd, b, a[:, other])
        for register, values in zip(instruction.operands, swapped, strict=True):
            write_words(waves, register, [values], waves.where)

    return run
