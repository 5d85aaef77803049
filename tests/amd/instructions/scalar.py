"""The scalar unit's integer instructions. Its float ones are with the vector unit's."""

from operator import add, and_, invert, mul, or_, sub, xor

import numpy as np

from tests.amd.instructions import bits
from tests.amd.table import define


def _tested(compute):
    """SCC tells whether the result is not zero."""
    return lambda *values: (result := compute(*values), result != 0)


def _overflowing(compute):
    return lambda a, b: (exact := compute(bits.wide(a), b), exact != exact.astype(np.int32))


def _saving_exec(compute):
    return lambda x, lanes: (lanes.copy(), result := compute(x, lanes), result != 0)


def _shift_and_add(count):
    return lambda a, b: (total := (bits.wide(a) << count) + b, total >> 32 != 0)


define("s_mov_T", "T <- T", bits.same, T="b32 b64")
define("s_movk_i32", "i32 <- i16", bits.same)
define("s_cselect_T", "T <- T T scc", lambda a, b, scc: np.where(scc, a, b), T="b32 b64")
define("s_cmov_T", "T <- T old scc", lambda a, b, scc: np.where(scc, a, b), T="b32 b64")
define("s_sext_i32_T", "i32 <- T", bits.same, T="i8 i16")

define("s_add_u32 s_add_co_u32", "u32 scc <- u32 u32", bits.add_with_carry)
define("s_addc_u32 s_add_co_ci_u32", "u32 scc <- u32 u32 scc", bits.add_with_carry)
define("s_sub_u32 s_sub_co_u32", "u32 scc <- u32 u32", bits.subtract_with_borrow)
define("s_subb_u32 s_sub_co_ci_u32", "u32 scc <- u32 u32 scc", bits.subtract_with_borrow)
define("s_add_i32 s_add_co_i32", "i32 scc <- i32 i32", _overflowing(add))
define("s_sub_i32 s_sub_co_i32", "i32 scc <- i32 i32", _overflowing(sub))
define("s_addk_i32 s_addk_co_i32", "i32 scc <- old i16", _overflowing(add))
define("s_add_u64", "u64 <- u64 u64", add)
define("s_sub_u64", "u64 <- u64 u64", sub)
define("s_mul_T", "T <- T T", mul, T="i32 u64")
define("s_mulk_i32", "i32 <- old i16", mul)
define("s_mul_hi_T", "T <- T T", bits.high_product, T="i32 u32")
define("s_min_T", "T scc <- T T", lambda a, b: (np.minimum(a, b), a < b), T="i32 u32")
define("s_max_T", "T scc <- T T", lambda a, b: (np.maximum(a, b), a > b), T="i32 u32")
define("s_abs_i32", "i32 scc <- i32", _tested(abs))
define("s_absdiff_i32", "i32 scc <- i32 i32", _tested(lambda a, b: abs(a - b)))
for count in range(1, 5):
    define(f"s_lshl{count}_add_u32", "u32 scc <- u32 u32", _shift_and_add(count))

for names, compute in {
    "and": and_,
    "or": or_,
    "xor": xor,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
    "andn2 and_not1": lambda a, b: a & ~b,
    "orn2 or_not1": lambda a, b: a | ~b,
    "andn1 and_not0": lambda a, b: ~a & b,
}.items():
    for name in names.split():
        define(f"s_{name}_T", "T scc <- T T", _tested(compute), T="b32 b64")
        define(f"s_{name}_saveexec_b32", "b32 exec32 scc <- b32 exec32", _saving_exec(compute))
        define(f"s_{name}_saveexec_b64", "b64 exec64 scc <- b64 exec64", _saving_exec(compute))
define("s_not_T", "T scc <- T", _tested(invert), T="b32 b64")
define("s_lshl_T", "T scc <- T u32", _tested(bits.shift_left), T="b32 b64")
define("s_lshr_T", "T scc <- T u32", _tested(bits.shift_right), T="b32 b64")
define("s_ashr_T", "T scc <- T u32", _tested(bits.shift_right), T="i32 i64")
_extract = _tested(lambda x, place: bits.field(x, place, place >> 16 & 127))
define("s_bfe_T", "T scc <- T u32", _extract, T="u32 i32 u64 i64")
define("s_bfm_b32", "b32 <- b32 b32", bits.ones)
define("s_brev_T", "T <- T", bits.reverse, T="b32 b64")
define("s_bcnt1_i32_T", "i32 scc <- T", _tested(np.bitwise_count), T="b32 b64")
define("s_ff1_i32_T s_ctz_i32_T", "i32 <- T", bits.trailing_zeros, T="b32 b64")
define("s_flbit_i32_T s_clz_i32_T", "i32 <- T", bits.leading_zeros, T="b32 b64 u32 u64")
define("s_flbit_i32 s_cls_i32", "i32 <- i32", bits.leading_signs)
define("s_bitset0_b32", "b32 <- old u32", lambda x, bit: x & ~(1 << (bit & 31)))
define("s_bitset1_b32", "b32 <- old u32", lambda x, bit: x | 1 << (bit & 31))
define("s_pack_ll_b32_b16", "b32 <- b32 b32", lambda a, b: a & 0xFFFF | b << 16)
define("s_pack_lh_b32_b16", "b32 <- b32 b32", lambda a, b: a & 0xFFFF | b & 0xFFFF0000)
define("s_pack_hl_b32_b16", "b32 <- b32 b32", lambda a, b: a >> 16 | b << 16)
define("s_pack_hh_b32_b16", "b32 <- b32 b32", lambda a, b: a >> 16 | b & 0xFFFF0000)

for name, compare in {**bits.COMPARISONS, "lg": np.not_equal}.items():
    define(f"s_cmp_{name}_T", "scc <- T T", compare, T="i32 u32 u64")
    define(f"s_cmpk_{name}_i32", "scc <- i32 i16", compare)
    define(f"s_cmpk_{name}_u32", "scc <- u32 u16", compare)
define("s_bitcmp0_T", "scc <- T u32", lambda x, bit: ~bits.shift_right(x, bit) & 1, T="b32 b64")
define("s_bitcmp1_T", "scc <- T u32", lambda x, bit: bits.shift_right(x, bit) & 1, T="b32 b64")
