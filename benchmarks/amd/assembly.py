"""What the assembly of an AMD kernel says of its speed."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import dotfuse as df
from dotfuse.dialects.files import scratch_folder
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ops.linear import Contraction
from dotfuse.dialects.ops.networks import Attention

_MATRIX = re.compile(r"v_(?:mfma|wmma|smfmac|swmmac)_[a-z]\d+_(\d+)x(\d+)x(\d+)(?:_(\d+)b)?")
_MULTIPLY_ADDS = {"v_fma": 1, "v_fmac": 1, "v_fma_mix": 1, "v_dual_fmac": 2, "v_pk_fma": 2}
_FRAGMENT = 16**3
_LOADS = ("buffer_load", "global_load")
_UNSEEN = ("s_waitcnt", "s_wait_", "s_nop", "s_delay_alu", "s_clause")
"""They only wait, or advise the scheduler."""


@dataclass(frozen=True)
class _Unit:
    """What the workgroups on one compute unit share. On RDNA it is a pair of them."""

    registers: int
    """For each lane of one of its four SIMDs."""
    granule: int
    waves: int
    memory: int
    lanes: int


_UNITS = {
    "gfx908": _Unit(256, 4, 10, 64 << 10, 64),
    "gfx950": _Unit(512, 8, 8, 160 << 10, 64),
    "gfx9": _Unit(512, 8, 8, 64 << 10, 64),
    "gfx10": _Unit(1024, 16, 16, 128 << 10, 32),
    "gfx1": _Unit(1536, 24, 16, 128 << 10, 32),
}


@dataclass(frozen=True)
class Kernel:
    has_matrices: bool
    spills: int
    occupancy: float
    """The waves for which a SIMD has registers and workgroup memory."""
    others: float
    """In the main loop, the other instructions for each 16x16x16 product."""

    def __str__(self) -> str:
        kind = "matrix" if self.has_matrices else "vector"
        return f"{kind} {self.occupancy:4.1f} waves {self.others:6.2f} others"


def kernels_of_roots(program: df.Program, arch: str) -> dict[Instruction, Kernel]:
    """For each dot, convolution and attention of the fused program."""
    from dotfuse.pipelines.iree.build import Build
    from dotfuse.pipelines.iree.dumps import ASSEMBLY_FLAGS
    from dotfuse.pipelines.lowered import mlir_ops

    with scratch_folder() as folder:
        build = Build(lowered := df.lower(program, arch=arch), folder)
        build.generate_code(*ASSEMBLY_FLAGS)
        kernels = read_kernels("".join(x.read_text() for x in folder.glob("asm/*.rocmasm")), arch)
    assert build.planned is not None
    records = build.planned.signature.specializations[0].mlir_ops
    return {
        root: kernel
        for op, record in zip(mlir_ops(lowered.program), records, strict=True)
        for root in op.modules[0]
        if isinstance(root.op, Contraction | Attention)
        and (kernel := main_kernel(kernels[name] for name in record.dispatches))
    }


def main_kernel(kernels: Iterable[Kernel]) -> Kernel | None:
    """The one that is most given to multiplying."""
    return min(kernels, key=lambda kernel: kernel.others, default=None)


def read_kernels(assembly: str, arch: str) -> dict[str, Kernel]:
    unit = next(unit for prefix, unit in _UNITS.items() if arch.startswith(prefix))
    code = dict(re.findall(r"^(\w+):\n(.*?)\.amdhsa_kernel", assembly, re.M | re.S))
    kernels = {}
    for notes in re.findall(r"\.group_segment_fixed_size:.*?\.wavefront_size", assembly, re.S):
        fields = dict(re.findall(r"\.(\w+): +(\w+)$", notes, re.M))
        waves = math.ceil(int(fields["max_flat_workgroup_size"]) / unit.lanes)
        registers = math.ceil(max(int(fields["vgpr_count"]), 1) / unit.granule) * unit.granule
        workgroups = min(
            4 * min(unit.registers // registers, unit.waves) // waves,
            unit.memory // max(int(fields["group_segment_fixed_size"]), 1),
        )
        kernels[fields["name"]] = Kernel(
            bool(_MATRIX.search(code[fields["name"]])),
            int(fields["vgpr_spill_count"]),
            workgroups * waves / 4,
            _others_in_main_loop(code[fields["name"]], unit.lanes),
        )
    return kernels


def _others_in_main_loop(code: str, lanes: int) -> float:
    """That is the loop that multiplies most. A kernel with none is one step of such a loop, from
    its first load to its last product."""
    lines = [line.strip() for line in code.splitlines()]
    has_matrices = any(map(_MATRIX.match, lines))

    def work(line: str) -> float:
        if found := _MATRIX.match(line):
            return math.prod(int(n or 1) for n in found.groups()) / _FRAGMENT
        name = line.partition("_f32")[0]
        return 0 if has_matrices else _MULTIPLY_ADDS.get(name, 0) * lanes / _FRAGMENT

    places = [place for place, line in enumerate(lines) if work(line)] or [0]
    start = next((place for place, line in enumerate(lines) if line.startswith(_LOADS)), 0)
    unrolled = lines[start : places[-1] + 1]
    loops = [loop for loop in _loops(lines) if any(map(work, loop))]
    loop = max(loops, key=lambda x: (sum(map(work, x)), len(x)), default=unrolled)
    others = [x for x in loop if re.match(r"[a-z]+_", x) and not x.startswith(_UNSEEN)]
    total = sum(map(work, loop))
    return sum(not work(line) for line in others) / total if total else math.inf


def _loops(lines: list[str]) -> Iterator[list[str]]:
    labels = {line.rstrip(":"): place for place, line in enumerate(lines) if line.endswith(":")}
    for place, line in enumerate(lines):
        if "branch" in line and (start := labels.get(line.split()[-1], place)) < place:
            yield lines[start : place + 1]
