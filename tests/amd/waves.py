"""Launching a kernel. Many waves take each step together, as the rows of numpy arrays."""

import math

import numpy as np

from tests.amd import Fault
from tests.amd.decoding import EXEC, SCC, TTMP
from tests.amd.memory import Slices
from tests.amd.registers import lanes_of, words_of

_LANES_AT_ONCE = 16384
_UNSET = 0x7FF7FFFF
"""What a register holds at first: NaN in every float type, and an address that is out of range."""
_KEEPS_SUBNORMALS, _FLUSHES_F32 = 0xF0, 0xC0
"""The float modes that are known. Both round to even."""
_PRELOAD_PROLOGUE_BYTES = 256
_READY, _WAITING, _ENDED = range(3)


def launch(kernel, arena, arguments, grid, block, dynamic_lds):
    _check(kernel, block, lds := kernel.lds + dynamic_lds)
    _fill_hidden_arguments(kernel, arena, arguments, grid, block, dynamic_lds)
    workgroups, waves = math.prod(grid), -(-math.prod(block) // kernel.lanes)
    # Half of a workgroup's waves reach a barrier before the others start for it. In lockstep, a
    # kernel that lacks a barrier would still be right.
    halves = np.array_split(np.arange(waves), 2 if lds and waves > 1 else 1)
    batch = max(1, _LANES_AT_ONCE // (len(halves[0]) * kernel.lanes))
    for first in range(0, workgroups, batch):
        ids = np.unravel_index(np.arange(first, min(first + batch, workgroups)), grid, order="F")
        shared = Slices("LDS", len(ids[0]), lds)
        running = [Waves(kernel, arena, shared, arguments, ids, block, half) for half in halves]
        while running := [half for half in running if half.run_to_barrier()]:
            pass


def _check(kernel, block, lds):
    required = kernel.metadata.get(".reqd_workgroup_size", block)
    if tuple(required) != block or math.prod(block) > kernel.metadata[".max_flat_workgroup_size"]:
        raise Fault(f"{kernel.name} was not compiled for workgroups of {block}")
    if lds > (160 if kernel.chip == "gfx950" else 64) << 10:
        raise Fault(f"{kernel.name} asks for {lds} bytes of LDS")
    if kernel.float_mode not in (_KEEPS_SUBNORMALS, _FLUSHES_F32):
        raise Fault(f"{kernel.name} asks for a float mode that the emulator lacks")


def _fill_hidden_arguments(kernel, arena, address, grid, block, dynamic_lds):
    """The others are services of the runtime, and stay null."""
    values = {"hidden_grid_dims": 3, "hidden_dynamic_lds_size": dynamic_lds}
    for axis, count, size in zip("xyz", grid, block, strict=True):
        values |= {f"hidden_block_count_{axis}": count, f"hidden_group_size_{axis}": size}
    for argument in kernel.arguments:
        if value := values.get(argument[".value_kind"]):
            size = argument[".size"]
            arena.at(address + argument[".offset"], size)[:] = list(value.to_bytes(size, "little"))


class Waves:
    """Some waves of each of some workgroups.

    A vector register is an array of [wave, lane], and a scalar register one of [wave, 1].
    The waves at the lowest address are `active`, so those that took different branches meet again.
    """

    def __init__(self, kernel, arena, lds, arguments, workgroup_ids, block, members):
        self.kernel, self.arena, self.lds = kernel, arena, lds
        self.flushes = kernel.float_mode == _FLUSHES_F32
        workgroup, member = np.divmod(np.arange(len(workgroup_ids[0]) * len(members)), len(members))
        self.workgroup, member = workgroup[:, None], members[member][:, None]
        self.shape = (len(member), kernel.lanes)
        self.scratch = Slices("scratch memory", math.prod(self.shape), kernel.scratch)
        self.addresses = np.full(member.shape, kernel.entry)
        self.states = np.full(member.shape, _READY)
        self._allocate_registers()
        self._pass_arguments(arguments)
        self._pass_ids([ids[self.workgroup] for ids in workgroup_ids], block, member)

    def _allocate_registers(self):
        kernel = self.kernel
        has_accumulators = kernel.generation == 9 and kernel.chip != "gfx908"
        count = ((kernel.rsrc1 & 63) + 1) * (8 if has_accumulators or kernel.lanes == 32 else 4)
        split = ((kernel.rsrc3 & 63) + 1) * 4 if has_accumulators else count
        count *= 2 if kernel.chip == "gfx908" else 1  # Its accumulators are a file of their own.
        vectors = np.full((count, *self.shape), _UNSET, np.uint32)
        self.s = np.full((SCC + 1, self.shape[0], 1), _UNSET, np.uint32)
        self.s[SCC] = 0
        self.files = {"s": self.s, "v": vectors[:split], "a": vectors[split:]}

    def _pass_arguments(self, address):
        kernel, words = self.kernel, []
        # The scratch buffer, the packet, the queue, the arguments, the dispatch's number, the base
        # of scratch memory and its size. A kernel that goes by any but the arguments has a fault.
        for bit, count in enumerate((4, 2, 2, 2, 2, 2, 1)):
            if kernel.properties >> bit & 1:
                words += [address & 0xFFFFFFFF, address >> 32] if bit == 3 else [_UNSET] * count
        if count := kernel.preload & 127:
            words += list(self.arena.at(address + 4 * (kernel.preload >> 7), 4 * count).view("u4"))
            self.addresses += _PRELOAD_PROLOGUE_BYTES
        self.s[: len(words)] = np.array(words, np.uint32)[:, None, None]

    def _pass_ids(self, workgroup_ids, block, member):
        kernel, s = self.kernel, self.s
        if kernel.generation >= 12:
            x, y, z = workgroup_ids
            s[TTMP + 7], s[TTMP + 8], s[TTMP + 9] = y | z << 16, member << 25, x
        else:
            wanted = [ids for axis, ids in enumerate(workgroup_ids) if kernel.rsrc2 >> 7 + axis & 1]
            for register, ids in enumerate(wanted, kernel.rsrc2 >> 1 & 31):
                s[register] = ids
        thread = member * kernel.lanes + np.arange(kernel.lanes)
        x, y, z = thread % block[0], thread // block[0] % block[1], thread // block[0] // block[1]
        is_packed = kernel.generation != 10 and kernel.chip != "gfx908"
        for register, ids in enumerate([x | y << 10 | z << 20] if is_packed else [x, y, z]):
            self.files["v"][register] = ids
        s[EXEC : EXEC + 2] = 0
        s[EXEC : EXEC + kernel.lanes // 32] = words_of(thread < math.prod(block))

    def update_lanes(self):
        """Follows a change of EXEC. `where` is `lanes` in the form that numpy is fastest with."""
        self.lanes = lanes_of(self.s[EXEC : EXEC + self.kernel.lanes // 32]) & self.active
        self.where = True if self.lanes.all() else self.lanes

    def run_to_barrier(self):
        """Runs until each wave has ended or is at a barrier. Tells whether any is at one."""
        self.states[self.states == _WAITING] = _READY
        while (ready := self.states == _READY).any():
            address = int(self.addresses[ready].min())
            self.active = ready & (self.addresses == address)
            self.update_lanes()
            self._run(address, int(self.addresses[ready & ~self.active].min(initial=2**62)))
        return (self.states == _WAITING).any()

    def _run(self, address, meeting):
        """Runs the active waves until they branch, or meet others. A step that decides where they
        go on sets `addresses` or `states`, and returns True."""
        kernel = self.kernel
        try:
            while address < meeting:
                step, self.next = kernel.steps.get(address) or kernel.decode(address)
                if step(self):
                    return
                address = self.next
        except Exception as error:
            place = f"{kernel.name}+{address - kernel.entry:#x} on {kernel.chip}"
            error.add_note(f"  at {place}: {kernel.text_at(address)[0]}")
            raise
        self.addresses[self.active] = address

    def jump(self, target, taken=True):
        np.copyto(self.addresses, np.where(taken, target, self.next), where=self.active)
        return True

    def wait(self):
        self.states[self.active] = _WAITING
        return self.jump(self.next)

    def end(self):
        self.states[self.active] = _ENDED
        return True
