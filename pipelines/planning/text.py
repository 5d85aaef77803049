"""A plan as text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from dotfuse.dialects.spelling import spell
from dotfuse.runtime.plan import (
    Assign,
    Branch,
    Check,
    Command,
    Copy,
    Fill,
    Invoke,
    Launch,
    Loop,
    Measure,
    Place,
    Plan,
    Repeat,
    Run,
    Step,
    Write,
)
from dotfuse.runtime.signature import Specialization


def format_plan(plan: Plan, entry: Specialization) -> str:
    """The slots, then the steps. `%2+256` is 256 bytes into slot 2, and `&` joins a stage."""
    returned = {place.slot for place in plan.results}
    slots = [f"input {spell(name)}, {shape}" for name, shape in entry.arguments.items()]
    for slot, size in enumerate(plan.blocks, len(slots)):
        slots.append(f"{size} bytes of {'results' if slot in returned else 'temporaries'}")
    slots += [f"{constant.size} bytes of {constant.name}" for constant in plan.constants or ()]
    results = (
        f"{spell(x.name)} {_at(p)}" for x, p in zip(entry.results, plan.results, strict=True)
    )
    lines = [f"%{slot} = {text}" for slot, text in enumerate(slots)]
    return "\n".join(
        [
            f"function {entry.function}",
            *(f"require {needed.condition}" for needed in entry.requirements),
            *lines,
            "",
            *_lines(plan.steps),
            f"return {', '.join(results)}",
            "",
        ]
    )


def _lines(steps: Sequence[Step]) -> Iterator[str]:
    for step in steps:
        match step:
            case Run(stages):
                for stage in stages:
                    for position, command in enumerate(stage.commands):
                        yield ("& " if position else "") + _command(command)
            case Branch(flag, if_true, if_false):
                yield from (f"if {_at(flag)}:", *_body(if_true), "else:", *_body(if_false))
            case Loop(flag, body):
                yield from (f"while {_at(flag)}:", *_body(body))
            case Repeat(trips, body):
                yield from (f"repeat {trips} times:", *_body(body))
            case Check(requirements):
                yield from (f"require {needed.condition}" for needed in requirements)
            case Write(target, words):
                yield f"write {', '.join(map(str, words))} to {_at(target)}"
            case Measure(counts, measured):
                yield f"measure {', '.join(map(str, measured))} at {_at(counts)}"
            case Assign(assigned, lengths):
                yield f"{', '.join(map(str, assigned))} = {', '.join(map(str, lengths))}"
            case Invoke(function, inputs, outputs):
                taken, given = (_at(*(x.place for x in side)) for side in (inputs, outputs))
                yield f"invoke {function}({taken}) -> {given}"


def _body(steps: Sequence[Step]) -> list[str]:
    return [f"    {line}" for line in _lines(steps)]


def _command(command: Command) -> str:
    match command:
        case Launch(_, kernel, grid, buffers):
            return f"launch {kernel}<{', '.join(map(str, grid))}>({_at(*buffers)})"
        case Fill(target, size, pattern):
            return f"fill {size} bytes at {_at(target)} with {pattern:#x}"
        case Copy(source, target, size):
            return f"copy {size} bytes from {_at(source)} to {_at(target)}"


def _at(*places: Place) -> str:
    return ", ".join(f"%{p.slot}" + (f"+{p.offset}" if p.offset else "") for p in places)
