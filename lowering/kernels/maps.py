"""The kernel that computes every element of its results independently."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.dims import ceil_div, common_factor, typical
from dotfuse.dialects.ir.builtins import Return
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ops.elementwise import Elementwise
from dotfuse.dialects.ops.linear import Contraction
from dotfuse.dialects.ops.reductions import Reduce
from dotfuse.dialects.ops.views import Reshape, Transpose
from dotfuse.dialects.ops.windows import Pooling
from dotfuse.lowering.kernels import views
from dotfuse.lowering.kernels.cpu.maps import emit_lines
from dotfuse.lowering.kernels.cpu.scratch import assume_within
from dotfuse.lowering.kernels.cpu.tasks import each_task
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.emitter import Kernel, Unschedulable, Values
from dotfuse.lowering.kernels.index import Index, guards, lane_index, unflatten

_SMALL_BODY = 24
_TURNED_TILE = 16
_CPU_STEPS_PER_TASK = 8192


def native_lanes(device: Device) -> int:
    """How many f32 a thread handles at once. SPIR-V has no vector longer than 4."""
    if not device.can(Ability.HOST_CODE):
        return 4
    return 16 if "avx512f" in device.features else 8 if "avx" in device.features else 4


def workgroup_threads(device: Device) -> int:
    """A power of two."""
    return min(
        32 if device.can(Ability.EMULATED) else 256,
        1 << device.max_workgroup_threads.bit_length() - 1,
    )


@contextmanager
def each_item(kernel: Kernel, count: int, steps: int = 1) -> Iterator[Index]:
    """Launches the kernel, and runs what is emitted inside for each of some independent items.

    On a GPU an item has a thread. A CPU's task takes as many as are worth waking a core for, given
    about how many `steps` each is.
    """
    if kernel.on_cpu:
        share = max(1, _CPU_STEPS_PER_TASK // max(typical(steps), 1))
        with each_task(kernel, -(-count // share)) as task:
            stop = kernel.numeric(task * share + share).minimum(kernel.numeric(count))
            with kernel.counting(kernel.number(task * share), stop.value, count) as item:
                yield item
        return
    threads = workgroup_threads(kernel.device)
    workgroup, thread = kernel.launch(-(-count // threads), threads)
    with kernel.when(guards(item := workgroup * threads + thread, count)):
        yield assume_within(kernel, item, count)


def emit_map(elements: Elements) -> None:
    kernel, module = elements.kernel, elements.module
    counts = {result.shape.elements for result in module.results}
    if len(counts) > 1:
        raise Unschedulable("the results differ in size")
    (count,) = counts
    if kernel.on_cpu:
        elements.bindings.overwritable = _read_in_step(module)
        emit_lines(elements, count, native_lanes(kernel.device))
        return
    if turned := _turned_input(module):
        _emit_turning(elements, *turned)
        return
    lanes = common_factor(count, native_lanes(kernel.device))
    total = count // lanes

    def compute(numbers: list[Index]) -> Values:
        positions = (number.confined(total) * lanes + lane_index(lanes) for number in numbers)
        elements.write([store for at in positions for store in elements.stores(at, count, {})])
        return []

    threads = workgroup_threads(kernel.device)
    # Two vectors a thread keep enough bytes in flight, where a loop does not already.
    plain = not any(isinstance(found.op, Contraction | Pooling | Reduce) for found in module)
    busy = typical(total) >= 16 * threads * kernel.device.compute_units
    share = kernel.unroll(2) if plain and busy and len(module) <= _SMALL_BODY else 1
    workgroup, thread = kernel.launch(-(-total // (threads * share)), threads)
    # A surplus thread stores the last element again, which in place would change it twice.
    if math.prod(kernel.grid) * threads * share == total:
        elements.bindings.overwritable = _read_in_step(module)
    compute([(workgroup * share + step) * threads + thread for step in range(share)])


def _turned_input(module: Module) -> tuple[Instruction, int] | None:
    """A value that every result transposes, and its axis that they all have innermost."""
    for source in (found.inputs[0] for found in module if isinstance(found.op, Transpose)):
        axis, *others = {views.innermost_axis(result, source) for result in module.results}
        if axis is not None and not others:
            length, *inner = map(typical, source.shape.lens[axis:])
            return (source, axis) if min(length, math.prod(inner)) >= _TURNED_TILE else None
    return None


def _emit_turning(elements: Elements, source: Instruction, axis: int) -> None:
    """Neighbouring threads cover a small tile, so that both loads and stores fill their sectors."""
    kernel, lens, result = elements.kernel, source.shape.lens, elements.module.results[0]
    lanes = common_factor(lens[axis], native_lanes(kernel.device))
    across, count = _TURNED_TILE // lanes, lens[axis] // lanes
    items = (*lens[:axis], ceil_div(count, across), *lens[axis + 1 :], across)
    with each_item(kernel, math.prod(items)) as item:
        *at, vector = unflatten(item, items)
        at[axis] = (at[axis] * across + vector).confined(count) * lanes + lane_index(lanes)
        position = views.position_in(result, source, tuple(at))
        assert position is not None
        places = elements.follow({source: tuple(at)})
        elements.write(elements.stores(position, result.shape.elements, places))


def _read_in_step(module: Module) -> list[Instruction]:
    """The parameters that reach the only result element for element, and are as large as it."""
    result, *others = module.results
    in_step: set[Instruction] = set()
    for value in reversed(module):
        if all(
            isinstance(user.op, Return)
            or (user in in_step and isinstance(user.op, Elementwise | Reshape))
            for user in value.users
        ):
            in_step.add(value)
    size = result.shape.bytes, result.shape.elements
    alike = (x for x in module.bound_parameters if (x.shape.bytes, x.shape.elements) == size)
    return [] if others else [parameter for parameter in alike if parameter in in_step]
