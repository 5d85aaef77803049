"""Following a plan with numpy, and refusing one whose commands could race."""

from itertools import combinations

import numpy as np

from dotfuse.dialects.ir.evaluate import call
from dotfuse.pipelines.planning.file import make_plan
from dotfuse.pipelines.planning.graph import Translation, draft_of
from dotfuse.pipelines.planning.placing import WeightLayout
from dotfuse.runtime.plan import Branch, Copy, Loop


def plan_of(lowered, largest_block=1 << 30):
    """For scheduled kernels alone, which need no run of IREE."""
    assembly = lowered.assembly
    files = {name: "" for code in assembly.code.values() for name in code.kernels}
    draft = draft_of("main", lowered.mains["main"], assembly, Translation(files))
    return make_plan(draft, WeightLayout.external(assembly.weights.sizes), largest_block)


def simulate(lowered, plan, inputs):
    jobs = {code.kernels[0]: code.job for code in lowered.assembly.code.values()}
    constants = [b"".join(lowered.assembly.weights.chunks(x.name)) for x in plan.constants]
    slots = [np.frombuffer(array.tobytes(), np.uint8) for array in inputs.values()]  # Read-only.
    slots += [np.full(size, 0xA5, np.uint8) for size in plan.blocks]
    slots += [np.frombuffer(data, np.uint8) for data in constants]

    def at(place, size):
        assert place.offset + size <= len(slots[place.slot])
        return slots[place.slot][place.offset : place.offset + size]

    def tensor(memory, shape):
        return memory.view(shape.dtype.numpy).reshape(shape.lens)

    def run(command):
        """Gives what it read and what it wrote."""
        if isinstance(command, Copy):
            source, target = (at(place, command.size) for place in command.places)
            assert not np.shares_memory(source, target)
            target[:] = source
            return [source], [target]
        job, memory = jobs[command.kernel], list(map(at, command.buffers, command.sizes))
        (launch,) = job.launches
        reads, writes = memory[: len(launch.reads)], memory[len(launch.reads) :]
        shapes = [parameter.shape for parameter in job.module.bound_parameters]
        operands = [np.zeros(shape.lens, shape.dtype.numpy) for shape in shapes]
        for position, (source, read) in enumerate(zip(launch.reads, reads, strict=True)):
            operands[source.position] = _unpacked(read, source, shapes[source.position])
            for write in writes:
                in_place = position in launch.overwritable and read.ctypes.data == write.ctypes.data
                assert in_place or not np.shares_memory(read, write)
        for write, found in zip(writes, launch.writes, strict=True):
            tensor(write, found.shape)[...] = call(job.module, operands)[job.results.index(found)]
        return reads, writes

    def follow(steps):
        for step in steps:
            if isinstance(step, Branch):
                follow(step.if_true if at(step.flag, 1)[0] else step.if_false)
            elif isinstance(step, Loop):
                while at(step.flag, 1)[0]:
                    follow(step.body)
            else:
                for stage in step.stages:
                    _assert_independent(list(map(run, stage.commands)))

    follow(plan.steps)
    shapes = lowered.program.get_output_shapes()
    return [tensor(at(p, s.bytes), s) for p, s in zip(plan.results, shapes, strict=True)]


def _unpacked(memory, source, shape):
    """A copy of an operand. Repacking only moves and pads, which numbering the elements shows."""
    stored = memory.view(shape.dtype.numpy)
    if source.repack is None:
        return stored.reshape(shape.lens).copy()
    numbers = np.arange(1, shape.elements + 1, dtype=stored.dtype).reshape(shape.lens)
    places, operand = source.repack(numbers).ravel(), np.empty(shape.elements, stored.dtype)
    operand[places[places > 0] - 1] = stored[places > 0]
    return operand.reshape(shape.lens)


def _assert_independent(accesses):
    for pair in combinations(accesses, 2):
        for (_, writes), (reads, others) in (pair, pair[::-1]):
            assert not any(np.shares_memory(a, b) for a in writes for b in (*reads, *others))
