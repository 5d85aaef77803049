"""Branches, barriers, and the instructions that only bear on timing."""

import numpy as np

from tests.amd import Fault
from tests.amd.decoding import EXEC, SCC, VCC
from tests.amd.registers import reader, writer
from tests.amd.table import builder


@builder(
    r"s_(?:nop|clause|delay_alu|waitcnt\w*|wait_\w+|setprio|sleep|barrier_signal"
    r"|set_inst_prefetch_distance|inst_prefetch)|buffer_(?:gl[01]_inv|inv|wbl2|invl2|wbinvl1\w*)"
    r"|global_(?:inv|wb)|v_nop"
)
def _timing(instruction):
    instruction.modifiers.clear()
    return lambda waves: None


@builder("s_sendmsg")
def _message(instruction):
    instruction.modifiers.pop("sendmsg(MSG_DEALLOC_VGPRS)", None)
    return lambda waves: None


@builder("s_setreg_imm32_b32|s_denorm_mode")
def _subnormals(instruction):
    """A kernel that flushes f32 keeps subnormals while it divides."""
    mode = instruction.operands[0].number
    if mode == 0 and instruction.modifiers.pop("hwreg(HW_REG_MODE, 2, 2)", False):
        return lambda waves: None  # It asks f16 to round to even, as it already does.
    if instruction.name != "s_denorm_mode":
        mode |= 12 * instruction.modifiers.pop("hwreg(HW_REG_MODE, 4, 2)", 0)
    if mode not in (12, 15):
        raise Fault("the emulator lacks this mode")

    def run(waves):
        if not waves.active.all():
            raise Fault("the emulator has one mode for all waves")
        waves.flushes = mode == 12

    return run


@builder("s_barrier|s_barrier_wait")
def _barrier(instruction):
    return lambda waves: waves.wait()


@builder("s_endpgm")
def _end(instruction):
    return lambda waves: waves.end()


@builder("s_trap|s_code_end")
def _trap(instruction):
    raise Fault("the kernel trapped")


@builder("s_branch|s_cbranch_(scc|vcc|exec)(0|1|z|nz)")
def _branch(instruction, condition, value):
    distance = 4 * ((instruction.operands[0].number + 0x8000) % 0x10000 - 0x8000)
    if not condition:
        return lambda waves: waves.jump(waves.next + distance)
    first, words = {"scc": SCC, "vcc": VCC, "exec": EXEC}[condition], instruction.lanes // 32
    return lambda waves: waves.jump(
        waves.next + distance, waves.s[first : first + words].any(axis=0) == (value in ("1", "nz"))
    )


@builder("s_(get|set|swap)pc_b64")
def _call(instruction, kind):
    save, target = writer(instruction.operands[0], "u64"), reader(instruction.operands[-1], "i64")

    def run(waves):
        address = target(waves)
        if kind != "set":
            save(waves, np.full((1, 1), waves.next), True)
        return kind != "get" and waves.jump(address)

    return run
