"""The emulator itself, on a few lines of assembly: its faults, and cases that are easily wrong."""

import tempfile
from types import SimpleNamespace

import numpy as np
import pytest

from tests.amd import Fault
from tests.amd.memory import MAX_ALLOCATIONS, Arena
from tests.amd.objects import Kernel
from tests.amd.waves import launch

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

LANE = np.arange(64)
START, BYTES = 32 * MAX_ALLOCATIONS, 1024
ALL_ROWS = "row_mask:0xf bank_mask:0xf"


def run(lines, chip="gfx942", threads=64, data=()):
    """Gives v1 of each thread. v0 is the thread's number and v9 four times that, and s[0:1] points
    to an allocation that starts with `data`. A branch counts in lines."""
    ending = ["global_store_dword v9, v1, s[0:1]", "s_endpgm"]
    lines = ["v_lshlrev_b32_e32 v9, 2, v0", *lines.split(";"), *ending]
    metadata = {".name": "test", ".max_flat_workgroup_size": 1024}
    registers = {"rsrc1": 0xF0 << 12 | 3, "rsrc2": 0, "rsrc3": 3, "preload": 0}
    properties = 1 << 3 | (chip != "gfx942") << 10
    kernel = Kernel(
        SimpleNamespace(chip=chip), metadata, 512, 16, 0, properties=properties, **registers
    )
    kernel.text_at = lambda address: (lines[address // 4].strip(), 4)
    with tempfile.TemporaryFile() as file:
        file.truncate(START + BYTES)
        np.memmap(file, np.int64)[[1, 2, 2 + MAX_ALLOCATIONS]] = 1, START, START + BYTES
        memory = (arena := Arena(file.fileno())).at(START, BYTES).view(np.int32)
        memory[: len(data)] = data
        launch(kernel, arena, START, (1, 1, 1), (threads, 1, 1), 0)
        return memory[:threads].copy()


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("v_cubeid_f32 v1, v0, v0, v0", "does not know v_cubeid_f32"),
        ("v_add_f32_e64 v1, v0, v0 mul:2", "the modifier mul"),
        ("v_add_f32_e64 v1, v0, v0 op_sel:[1,0,0]", "the modifier op_sel"),
        ("ds_read_b32 v1, v9 gds", "the modifier gds"),
        ("global_load_dword v1, v9, s[0:1] offset:769", "at offset 1021 are outside"),
        ("global_store_dword v9, v1, s[0:1] offset:-4", "outside an allocation"),
        ("ds_write_b32 v9, v0 offset:260", "outside the 512 of LDS"),
        ("scratch_load_dwordx2 v[2:3], off, off offset:12", "outside the 16 of scratch"),
    ],
)
def test_a_fault_names_its_cause_and_its_instruction(lines, message):
    with pytest.raises(Fault, match=message) as caught:
        run(lines)
    assert caught.value.__notes__ == [f"  at test+0x4 on gfx942: {lines}"]


def test_a_missing_barrier_shows():
    exchange = "ds_write_b32 v9, v0; {}; v_xor_b32_e32 v2, 256, v9; ds_read_b32 v1, v2"
    assert list(run(exchange.format("s_barrier"), threads=128)) == list(np.arange(128) ^ 64)
    assert list(run(exchange.format("s_nop 0"), threads=128)[:64]) == [-1] * 64


def test_waves_loop_for_different_counts_and_meet_again():
    lines = """v_readfirstlane_b32 s2, v0; v_mov_b32_e32 v1, 0;
        v_add_u32_e32 v1, 3, v1; s_sub_i32 s2, s2, 64; s_cmp_ge_i32 s2, 0; s_cbranch_scc1 65532;
        v_add_u32_e32 v1, s2, v1"""
    assert list(run(lines, threads=256)[::64]) == [3 - 64, 6 - 64, 9 - 64, 12 - 64]


CASES = {
    "DPP onto its source": (
        f"v_mov_b32_e32 v1, v0; v_mov_b32_dpp v1, v1 row_shr:1 {ALL_ROWS}",
        np.where(LANE % 16, LANE - 1, LANE),
    ),
    "DPP beyond a row": (
        f"v_mov_b32_dpp v1, v0 row_shl:2 {ALL_ROWS} bound_ctrl:1",
        np.where(LANE % 16 < 14, LANE + 2, 0),
    ),
    "row_bcast": (
        """v_mov_b32_e32 v1, 0; v_add_u32_dpp v1, v0, v1 row_bcast:15 row_mask:0xa bank_mask:0xf;
        v_add_u32_dpp v1, v0, v1 row_bcast:31 row_mask:0xc bank_mask:0xf""",
        np.repeat([0, 15, 31, 47 + 31], 16),
    ),
    "swizzle": ('ds_swizzle_b32 v1, v0 offset:swizzle(BITMASK_PERM,"01pip")', LANE & 39 ^ 10),
    "bpermute": ("ds_bpermute_b32 v1, v9, v0 offset:12", (LANE + 3) % 64),
    "lane count": ("v_mbcnt_lo_u32_b32 v1, -1, 0; v_mbcnt_hi_u32_b32 v1, -1, v1", LANE),
    "scratch is each lane's own": (
        "scratch_store_dword off, v0, off offset:8; scratch_load_dword v1, off, off offset:8",
        LANE,
    ),
    "a half keeps the other": (
        "ds_write_b32 v9, v0; v_mov_b32_e32 v1, 7; ds_read_u16_d16_hi v1, v9",
        LANE << 16 | 7,
    ),
    "a legacy half clears the other": ("v_mad_legacy_u16 v1, v0, 5, v0", 6 * LANE),
    "atomics take turns": (
        """v_and_b32_e32 v2, 4, v9; v_mov_b32_e32 v3, 5;
        global_atomic_add v1, v2, v3, s[0:1] offset:512 sc0""",
        LANE // 2 * 5,
    ),
    "one swap succeeds": (
        """v_mov_b32_e32 v4, 0; v_add_u32_e32 v2, 9, v0; v_mov_b32_e32 v3, 0;
        global_atomic_cmpswap v1, v4, v[2:3], s[0:1] offset:512 sc0""",
        np.where(LANE, 9, 0),
    ),
    "atomics in LDS": (
        "v_mov_b32_e32 v2, 0; ds_max_i32 v2, v0; ds_add_rtn_u32 v1, v2, v0",
        63 + LANE * (LANE - 1) // 2,
    ),
    "each word of a buffer is checked": (
        """s_mov_b32 s2, 40; s_mov_b32 s3, 0x27000;
        buffer_load_dwordx2 v[2:3], v9, s[0:3], 0 offen; v_add_u32_e32 v1, v2, v3""",
        np.where(LANE < 9, 2 * LANE + 1, 9 * (LANE == 9)),
    ),
    "a constant accumulator": (
        """v_mov_b32_e32 v2, 2.0; v_mfma_f32_16x16x4_f32 a[0:3], v2, v2, 1.0;
        v_accvgpr_read_b32 v1, a3; v_cvt_i32_f32_e32 v1, v1""",
        np.full(64, 4 * 2 * 2 + 1),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_result(name):
    lines, expected = CASES[name]
    assert list(run(lines, data=LANE)) == list(expected)


def test_both_of_a_pair_read_before_either_writes():
    lines = """v_mov_b32_e32 v2, 100; v_mov_b32_e32 v1, v0;
        v_dual_mov_b32 v1, v2 :: v_dual_mov_b32 v2, v1; v_sub_nc_u32_e32 v1, v1, v2"""
    assert list(run(lines, "gfx1100")) == list(100 - LANE)


def test_rdna3_needs_the_same_matrices_in_both_halves_of_a_wave():
    with pytest.raises(Fault, match="different operands"):
        run("v_wmma_f32_16x16x16_f16 v[16:23], v[0:7], v[0:7], 0", "gfx1100")
