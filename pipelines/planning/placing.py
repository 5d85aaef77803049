"""Writing a draft out as a plan, once its buffers and the weights have places."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby

from dotfuse.pipelines.planning.blocks import Blocks, aligned
from dotfuse.pipelines.planning.draft import Branch, Draft, Loop, Span, Steps, Task, Together
from dotfuse.runtime import plan
from dotfuse.runtime.plan import (
    Assign,
    Check,
    Command,
    Constant,
    Invoke,
    Measure,
    Place,
    Plan,
    Run,
    Stage,
    Step,
    Write,
)

EMBEDDED_NAME = "weights"


@dataclass(frozen=True)
class WeightLayout:
    """By its key, the constant that holds each weight, and the weight's offset in it."""

    places: Mapping[str, tuple[Constant, int]]

    @staticmethod
    def embedded(sizes: Mapping[str, int]) -> WeightLayout:
        """All in one member of the `.vmfb`."""
        *offsets, total = accumulate(map(aligned, sizes.values()), initial=0)
        member = Constant(f"{EMBEDDED_NAME}.bin", 0, total)
        return WeightLayout({key: (member, at) for key, at in zip(sizes, offsets, strict=True)})

    @staticmethod
    def external(sizes: Mapping[str, int]) -> WeightLayout:
        """Each a parameter of the `.irpa`."""
        return WeightLayout({key: (Constant(key, 0, n, True), 0) for key, n in sizes.items()})


def placed(draft: Draft, steps: Steps[Together], blocks: Blocks, weights: WeightLayout) -> Plan:
    placer = _Placer(draft, blocks, weights)
    written, results = tuple(placer.steps(steps)), tuple(map(placer.place, draft.results))
    return Plan(tuple(blocks.sizes), results, written, tuple(placer.constants), bool(draft.dims))


class _Placer:
    def __init__(self, draft: Draft, blocks: Blocks, weights: WeightLayout) -> None:
        self.constants: dict[Constant, int] = {}
        self._weights, self._first_constant = weights, len(draft.inputs) + len(blocks.sizes)
        self._places = {buffer: Place(slot) for slot, buffer in enumerate(draft.inputs)}
        for buffer, (block, offset) in blocks.places.items():
            self._places[buffer] = Place(len(draft.inputs) + block, offset)

    def place(self, span: Span) -> Place:
        buffer = span.buffer
        if buffer.weight is None:
            return self._places[buffer].moved(span.offset)
        constant, offset = self._weights.places[buffer.weight]
        number = self.constants.setdefault(constant, len(self.constants))
        return Place(self._first_constant + number, offset + span.offset)

    def steps(self, steps: Steps[Together]) -> Iterator[Step]:
        for are_stages, run in groupby(map(self._step, steps), lambda x: isinstance(x, Stage)):
            if are_stages:
                yield Run(tuple(stage for stage in run if isinstance(stage, Stage)))
            else:
                yield from (step for step in run if not isinstance(step, Stage))

    def _step(self, step: Together | Branch[Together] | Loop[Together]) -> Step | Stage:
        match step:
            case Branch(flag, if_true, if_false):
                bodies = tuple(self.steps(if_true)), tuple(self.steps(if_false))
                return plan.Branch(self.place(flag), *bodies)
            case Loop(limit, body):
                inner = tuple(self.steps(body))
                if isinstance(limit, Span):
                    return plan.Loop(self.place(limit), inner)
                return plan.Repeat(limit, inner)
            case (Task(Check() | Assign() as own),):
                return own
            case (Task(Write() as write) as task,):
                return replace(write, target=self.place(task.writes[0]))
            case (Task(Measure() as measure) as task,):
                return replace(measure, counts=self.place(task.reads[0]))
            case (Task(Invoke() as call) as task,):
                return plan.relocated(call, list(map(self.place, task.spans)).__getitem__)
        return Stage.of([command for task in step for command in self._commands(task)])

    def _commands(self, task: Task) -> list[Command]:
        assert isinstance(task.commands, Sequence)
        places = list(map(self.place, task.spans))
        return [plan.relocated(command, places.__getitem__) for command in task.commands]
