"""The vector unit's moves and integer instructions."""

from dataclasses import replace
from operator import add, and_, invert, mul, or_, sub, xor

import numpy as np

from tests.amd.instructions import bits
from tests.amd.instructions.bits import shift_left, shift_right, wide
from tests.amd.table import build, builder, define, together

SMALL = "i16 u16 i32 u32"


def _select(a, b, mask):
    return np.where(mask, b, a)


def _swapped(compute):
    return lambda a, b, *rest: compute(b, a, *rest)


def _product24(a, b):
    return wide(a << 8 >> 8) * (b << 8 >> 8)


def _wide_multiply_add(a, b, c):
    total = wide(a) * b + c
    return total, (total < c) != (wide(a) * b < 0)


def _join(high, low):
    return wide(high) << 32 | low


def _permute(high, low, selectors):
    """Selectors 0 to 7 are bytes, 8 to 11 the signs of halves, 12 is zero and the rest are ones."""
    pool, result = _join(high, low), 0
    for shift in range(0, 32, 8):
        choice = selectors >> shift & 255
        byte = pool >> 8 * choice & 255
        if (choice > 7).any():
            sign = pool >> 16 * (choice - 8) + 15 & 1
            byte = byte | np.where(choice > 12, 1, sign) * 255
        result = result | byte << shift
    return result


define("v_mov_T v_accvgpr_read_T v_accvgpr_write_T v_accvgpr_mov_T", "T <- T", bits.same, T="b32")
define("v_mov_T", "T <- T", bits.same, T="b16 b64")
define("v_cndmask_T", "T <- T T mask", _select, T="b16 b32")
define("v_dual_cndmask_b32", "b32 <- b32 b32 vcc", _select)
define("v_cvt_u32_u16", "u32 <- u16", bits.same)
define("v_cvt_i32_i16", "i32 <- i16", bits.same)
define("v_cvt_pk_u16_u32", "u32 <- u32 u32", lambda a, b: a.clip(0, 65535) | b.clip(0, 65535) << 16)
define(
    "v_cvt_pk_i16_i32",
    "i32 <- i32 i32",
    lambda a, b: a.clip(-32768, 32767) & 65535 | b.clip(-32768, 32767) << 16,
)

define("v_add_T", "T <- T T", add, T=SMALL)
define("v_sub_T", "T <- T T", sub, T=SMALL)
define("v_subrev_T", "T <- T T", _swapped(sub), T=SMALL)
define("v_add3_u32", "u32 <- u32 u32 u32", lambda a, b, c: a + b + c)
for plain, chained, compute in (
    ("add", "addc", bits.add_with_carry),
    ("sub", "subb", bits.subtract_with_borrow),
    ("subrev", "subbrev", _swapped(bits.subtract_with_borrow)),
):
    define(f"v_{plain}_co_u32", "u32 mask <- u32 u32", compute)
    define(f"v_{chained}_co_u32 v_{plain}_co_ci_u32", "u32 mask <- u32 u32 mask", compute)
define("v_mul_lo_T", "T <- T T", mul, T="u16 u32")
define("v_mul_hi_T", "T <- T T", bits.high_product, T="i32 u32")
define("v_mad_T v_mad_legacy_T", "T <- T T T", lambda a, b, c: a * b + c, T="i16 u16")
for s in "iu":
    define(f"v_mul_T_{s}24", "T <- T T", _product24, T=f"{s}32")
    define(f"v_mul_hi_T_{s}24", "T <- T T", lambda a, b: _product24(a, b) >> 32, T=f"{s}32")
    define(f"v_mad_T_{s}24", "T <- T T T", lambda a, b, c: _product24(a, b) + c, T=f"{s}32")
    define(f"v_mad_{s}32_T", f"{s}32 <- T T {s}32", lambda a, b, c: wide(a) * b + c, T=f"{s}16")
    names = f"v_mad_T_{s}32 v_mad_co_T_{s}32"
    define(names, f"T mask <- {s}32 {s}32 T", _wide_multiply_add, T=f"{s}64")
define("v_sad_u32", "u32 <- u32 u32 u32", lambda a, b, c: np.where(a > b, a - b, b - a) + c)


def define_extremes(least, most, types, names=("min", "max")):
    """The minimum and the maximum, and the instructions that combine them."""
    low, high = names
    define(f"v_{low}_T", "T <- T T", least, T=types)
    define(f"v_{high}_T", "T <- T T", most, T=types)
    for name, (first, second) in {
        f"{low}3": (least, least),
        f"{high}3": (most, most),
        low + high: (least, most),
        high + low: (most, least),
    }.items():
        define(
            f"v_{name}_T", "T <- T T T", lambda a, b, c, f=first, g=second: g(f(a, b), c), T=types
        )


define_extremes(np.minimum, np.maximum, SMALL)
define(
    "v_med3_T", "T <- T T T", lambda a, b, c: c.clip(np.minimum(a, b), np.maximum(a, b)), T=SMALL
)

define("v_and_T", "T <- T T", and_, T="b16 b32")
define("v_or_T", "T <- T T", or_, T="b16 b32")
define("v_xor_T", "T <- T T", xor, T="b16 b32")
define("v_not_T", "T <- T", invert, T="b16 b32")
define("v_xnor_b32", "b32 <- b32 b32", lambda a, b: ~(a ^ b))
define("v_lshlrev_T", "T <- u16 T", _swapped(shift_left), T="b16 b32 b64")
define("v_lshrrev_T", "T <- u16 T", _swapped(shift_right), T="b16 b32 b64")
define("v_ashrrev_T", "T <- u16 T", _swapped(shift_right), T="i16 i32 i64")
define("v_lshl_add_u64", "u64 <- u64 u32 u64", lambda a, n, c: shift_left(a, n & 7) + c)
define("v_bfe_T", "T <- T u32 u32", lambda x, at, n: bits.field(x, at, n & 31), T="i32 u32")
for name, compute in {
    "or3_b32": lambda a, b, c: a | b | c,
    "xor3_b32": lambda a, b, c: a ^ b ^ c,
    "and_or_b32": lambda a, b, c: a & b | c,
    "xad_u32": lambda a, b, c: (a ^ b) + c,
    "lshl_or_b32": lambda a, n, c: shift_left(a, n) | c,
    "lshl_add_u32": lambda a, n, c: shift_left(a, n) + c,
    "add_lshl_u32": lambda a, b, n: shift_left(a + b, n),
    "bfi_b32": lambda mask, a, b: mask & a | ~mask & b,
    "alignbit_b32": lambda a, b, n: _join(a, b) >> (n & 31),
    "alignbyte_b32": lambda a, b, n: _join(a, b) >> 8 * (n & 3),
    "perm_b32": _permute,
}.items():
    define(f"v_{name}", "u32 <- u32 u32 u32", compute)
define("v_bfm_b32", "b32 <- b32 b32", bits.ones)
define("v_bfrev_b32", "b32 <- b32", bits.reverse)
define("v_bcnt_u32_b32", "u32 <- u32 u32", lambda a, b: np.bitwise_count(a) + b)
define("v_ffbh_u32 v_clz_i32_u32", "i32 <- u32", bits.leading_zeros)
define("v_ffbh_i32 v_cls_i32", "i32 <- i32", bits.leading_signs)
define("v_ffbl_b32 v_ctz_i32_b32", "i32 <- u32", bits.trailing_zeros)

for name, compare in bits.COMPARISONS.items():
    define(f"v_cmp_{name}_T", "mask <- T T", compare, T=f"{SMALL} i64 u64")
    define(f"v_cmpx_{name}_T", "exec <- T T", compare, T=f"{SMALL} i64 u64")


@builder(r"v_dual_(\w+)")
def _half_of_a_pair(instruction, name):
    return build(replace(instruction, name=f"v_{name}"))


@builder("v_swap_(b16|b32)")
def _swap(instruction, kind):
    orders = (instruction.operands, instruction.operands[::-1])
    return together(
        *(build(replace(instruction, name=f"v_mov_{kind}", operands=x)) for x in orders)
    )
