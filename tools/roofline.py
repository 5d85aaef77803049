"""How near each kernel comes to the best that dotfuse's own kernels reach on the same device."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.generate import generate_inputs
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.program import Program
from dotfuse.dialects.seeded import generate_argument
from dotfuse.pipelines.compiler import compile
from dotfuse.pipelines.targets import DeviceTarget, get_target
from dotfuse.runtime import timing
from dotfuse.runtime.executable import Executable
from dotfuse.runtime.signature import MlirOpRecord
from dotfuse.tools.profile import OpTime

_MOVED_BYTES = tuple(1 << power for power in (8, 16, 20, 24, 27))
"""Read and written by each probe of the memory. The last is more than any cache holds."""
_PROBE_SECONDS = 0.5
_LEAST_SHARE, _LEAST_REACH = 0.03, 1 / 3


@dataclass(frozen=True)
class Roof:
    """What one API reaches on one device."""

    moving: dict[int, float]
    """The seconds of a kernel that only reads and writes, by its bytes. The first is a launch."""
    operations_per_second: dict[DType, float]
    """The rate of a large dot, for each type of operand."""

    @staticmethod
    def measure(executable: Executable, ops: Sequence[MlirOpRecord]) -> Roof:
        """Compiles and times probes for the types and sizes that these `mlir_op`s have."""
        way = executable.signature.devices[0].f32_products
        target = get_target(device=executable.device, tf32=way == "tf32", plain_f32=way == "plain")
        assert isinstance(target, DeviceTarget)
        most = max(op.bytes for op in ops)
        sizes = _MOVED_BYTES[: 1 + sum(size < most for size in _MOVED_BYTES)]
        dtypes = [x for x in DType if any(op.multiplies is x for op in ops)]
        side = _side_of_dot(target.device)
        program = _probes(sizes, dtypes, side)
        probes = compile(program, target)._placed(executable.device, executable._threads)
        kernels = timing.kernel_times(probes, generate_inputs(program), _PROBE_SECONDS)
        by_kernel = {kernel.name: kernel.seconds for kernel in kernels}
        seconds: defaultdict[str, float] = defaultdict(float)
        for op in probes.signature.specializations[0].mlir_ops:
            seconds[op.origin[0]] += sum(by_kernel[name] for name in op.dispatches)
        rates = {dtype: 2 * side**3 / seconds[str(dtype)] for dtype in dtypes}
        return Roof({size: seconds[str(size)] for size in sizes}, rates)

    @property
    def launch(self) -> float:
        return next(iter(self.moving.values()))

    def seconds_to_move(self, size: int) -> float:
        """Smaller tensors stay in caches, here as in the timing of a kernel."""
        sizes, seconds = list(self.moving), list(self.moving.values())
        return float(np.interp(size, sizes, seconds)) * max(1, size / sizes[-1])

    def seconds_to_multiply(self, op: MlirOpRecord) -> float:
        if op.multiplies is None:
            return 0
        return self.launch + op.operations / self.operations_per_second[op.multiplies]


@dataclass(frozen=True)
class Standing:
    """The `mlir_op`s that share some kernels, beside their roofline."""

    op: MlirOpRecord
    """The first of them."""
    count: int
    """How often a call runs any of them."""
    seconds: float
    """The time of one of those runs."""
    share: float
    """Their share, together, of the time of all `mlir_op`s."""
    roofline: float
    """The seconds that one would take at the device's best."""
    limit: str
    """What decides that: `launch`, `memory` or `arithmetic`."""

    @property
    def reach(self) -> float:
        return self.roofline / self.seconds

    @property
    def is_slow(self) -> bool:
        return self.share >= _LEAST_SHARE and self.reach < _LEAST_REACH


def standings(ops: Sequence[OpTime], roof: Roof) -> list[Standing]:
    """The costliest first."""
    groups: defaultdict[tuple[str, ...], list[OpTime]] = defaultdict(list)
    for timed in ops:
        groups[timed.op.dispatches].append(timed)
    total, found = sum(timed.seconds for timed in ops), []
    for group in groups.values():
        op, seconds = group[0].op, sum(timed.seconds for timed in group)
        moving, multiplying = roof.seconds_to_move(op.bytes), roof.seconds_to_multiply(op)
        roofline = max(moving, multiplying)
        limit = "memory" if moving >= multiplying else "arithmetic"
        limit = "launch" if roofline < 2 * roof.launch else limit
        runs = sum(timed.runs for timed in group)
        found.append(Standing(op, round(runs), seconds / runs, seconds / total, roofline, limit))
    return sorted(found, key=lambda standing: -standing.share)


def _side_of_dot(device: Device) -> int:
    """Enough to fill the device, for some milliseconds at most."""
    if device.can(Ability.EMULATED):
        return 128
    return 768 if device.can(Ability.HOST_CODE) else 4096


def _probes(sizes: Sequence[int], dtypes: Sequence[DType], side: int) -> Program:
    """Each result is one `mlir_op`, whose origin is its size or its type."""
    program, results = Program(), []
    build = Builder(program.get_main_module())
    for size in sizes:
        build.origin = (str(size),)
        x = build.module.add_parameter(f"x{size}", Shape(DType.F32, [size // 8]))
        results.append(build("neg", x))
    for dtype in dtypes:
        build.origin, shape = (str(dtype),), Shape(dtype, [side, side])
        x = build.module.add_parameter(f"x{dtype}", shape)
        weights = build.literal(generate_argument(shape))
        results.append(build("quant_dot" if dtype.size == 1 else "dot", x, weights))
    build.module.add_return(results)
    return program
