"""The kernel that computes every element of its results independently."""

from __future__ import annotations

import math

from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.ops.linear import Contraction
from dotfuse.dialects.ops.reductions import Reduce
from dotfuse.dialects.ops.windows import Pooling
from dotfuse.lowering.kernels.cpu.maps import emit_lines
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.emitter import Unschedulable, Values, is_emulated
from dotfuse.lowering.kernels.index import Index, lane_index

_SMALL_BODY = 24


def native_lanes(device: Device) -> int:
    """How many f32 a thread handles at once. SPIR-V has no vector longer than 4."""
    if not device.can(Ability.HOST_CODE):
        return 4
    return 16 if "avx512f" in device.features else 8 if "avx" in device.features else 4


def workgroup_threads(device: Device) -> int:
    return min(32 if is_emulated(device) else 256, device.max_workgroup_threads)


def emit_map(elements: Elements) -> None:
    kernel, module = elements.kernel, elements.module
    counts = {result.shape.elements for result in module.results}
    if len(counts) > 1:
        raise Unschedulable("the results differ in size")
    (count,) = counts
    if kernel.on_cpu:
        emit_lines(elements, count, native_lanes(kernel.device))
        return
    lanes = math.gcd(count, native_lanes(kernel.device))
    total = count // lanes

    def compute(numbers: list[Index]) -> Values:
        positions = (number.confined(total) * lanes + lane_index(lanes) for number in numbers)
        elements.write([store for at in positions for store in elements.stores(at, count, {})])
        return []

    threads = workgroup_threads(kernel.device)
    # Two vectors a thread keep enough bytes in flight, where a loop does not already.
    plain = not any(isinstance(found.op, Contraction | Pooling | Reduce) for found in module)
    busy = total >= 16 * threads * kernel.device.compute_units
    share = kernel.unroll(2) if plain and busy and len(module) <= _SMALL_BODY else 1
    workgroup, thread = kernel.launch(-(-total // (threads * share)), threads)
    compute([(workgroup * share + step) * threads + thread for step in range(share)])
