"""Writing results in place: merging a buffer into the one that its last reader writes.

That removes the copies into a branch's results and a loop's state, and lets a kernel that stores
each element once, from that element alone, overwrite its operand.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict

from dotfuse.dialects.dims import maximum
from dotfuse.pipelines.planning.draft import Buffer, Draft, Task, in_order, spans_of


def share_buffers(draft: Draft) -> None:
    timeline = list(in_order(draft.steps))
    times: dict[Buffer, list[int]] = defaultdict(list)
    for time, (step, _) in enumerate(timeline):
        for buffer in dict.fromkeys(span.buffer for span in spans_of(step)):
            times[buffer].append(time)

    def can_merge(source: Buffer, target: Buffer, now: int) -> bool:
        """Whether the target's old content is finished with by the time the source is written."""
        born, (task, scope) = times[source][0], timeline[now]
        if not (source.is_temporary and source.scope is scope and times[source][-1] == now):
            return False
        assert isinstance(task, Task)
        if any(span.buffer is target for span in task.reads):
            return False
        first, stop = (bisect_left(times[target], time) for time in (born, now))
        meanwhile, producer = times[target][first:stop], timeline[born][0]
        if meanwhile == [born] and isinstance(producer, Task):
            return _can_overwrite(producer, target) and producer.writes[0].buffer is source
        return not meanwhile

    # From the end, so that a chain of values follows its last one into a loop's state or a result.
    for now, (task, _) in reversed(list(enumerate(timeline))):
        if not (isinstance(task, Task) and task.overwritable):
            continue
        target = task.writes[0].buffer
        for source in (task.reads[position].buffer for position in sorted(task.overwritable)):
            if _can_overwrite(task, source) and can_merge(source, target, now):
                source.merged_into, target.size = target, maximum(target.size, source.size)
                times[target] = sorted({*times[target], *times.pop(source)})
                break
    for steps in {id(steps): steps for _, steps in timeline}.values():
        steps[:] = [step for step in steps if not _is_idle(step)]


def _can_overwrite(task: Task, buffer: Buffer) -> bool:
    """Whether the task stays right if its write lands on a buffer that it reads."""
    reading = [position for position, span in enumerate(task.reads) if span.buffer is buffer]
    return (
        len(task.writes) == 1
        and task.writes[0].is_whole
        and bool(reading)
        and all(i in task.overwritable and task.reads[i].is_whole for i in reading)
    )


def _is_idle(step: object) -> bool:
    """Whether it copies bytes onto themselves."""
    if not (isinstance(step, Task) and step.is_copy):
        return False
    source, target = step.spans
    return source.buffer is target.buffer and source.offset == target.offset
