"""Gathering tasks that may run together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import groupby

from dotfuse.pipelines.planning.draft import Branch, Buffer, Loop, Steps, Task, Together


def one_at_a_time(steps: Steps[Task]) -> Steps[Together]:
    return _regrouped(steps, lambda tasks: [(task,) for task in tasks])


def in_stages(steps: Steps[Task]) -> Steps[Together]:
    """Each task runs as late as its dependents allow, which keeps its result's life short."""
    return _regrouped(steps, _as_late_as_possible)


def _regrouped(
    steps: Steps[Task], group: Callable[[Sequence[Task]], list[Together]]
) -> Steps[Together]:
    regrouped: Steps[Together] = []
    for are_commands, run in groupby(steps, _is_commands):
        if are_commands:
            regrouped += group([task for task in run if isinstance(task, Task)])
            continue
        for step in run:
            match step:
                case Branch(flag, if_true, if_false):
                    bodies = _regrouped(if_true, group), _regrouped(if_false, group)
                    regrouped.append(Branch(flag, *bodies))
                case Loop(limit, body):
                    regrouped.append(Loop(limit, _regrouped(body, group)))
                case Task():
                    regrouped.append((step,))
    return regrouped


def _is_commands(step: object) -> bool:
    return isinstance(step, Task) and isinstance(step.commands, Sequence)


def _as_late_as_possible(tasks: Sequence[Task]) -> list[Together]:
    """Stages are counted from the end, and the last is 1."""
    written: dict[Buffer, int] = defaultdict(int)
    touched: dict[Buffer, int] = defaultdict(int)
    stages: dict[int, list[Task]] = defaultdict(list)
    for task in reversed(tasks):
        later = [written[span.buffer] for span in task.reads]
        later += [touched[span.buffer] for span in task.writes]
        stage = max(later, default=0) + 1
        stages[stage].append(task)
        for span in task.spans:
            touched[span.buffer] = max(touched[span.buffer], stage)
        for span in task.writes:
            written[span.buffer] = stage
    return [tuple(reversed(stages[stage])) for stage in sorted(stages, reverse=True)]
