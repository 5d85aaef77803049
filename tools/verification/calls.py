"""Checking a stateful program over a run of calls, each side with a state of its own."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from dotfuse.dialects.dims.binding import SizeError
from dotfuse.dialects.errors import DotfuseError, InputError
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.ties import carried_by
from dotfuse.dialects.program import Program
from dotfuse.dialects.state import State
from dotfuse.pipelines.compiler import compile
from dotfuse.pipelines.evaluated import Evaluated, HostState
from dotfuse.pipelines.quantization import quantize
from dotfuse.runtime.executable import Executable
from dotfuse.tools.onnxruntime_peer import ONNXRUNTIME
from dotfuse.tools.steps import Step, Steps, describe_functions
from dotfuse.tools.verification.checker import Checker
from dotfuse.tools.verification.judges import Against, expected_outputs
from dotfuse.tools.verification.results import Check

_LATER_COUNTS = (1, 1, 1, 3)


@dataclass(frozen=True)
class Run:
    checks: tuple[Check, ...]
    """One for each call that was made. The run stops at the first that fails."""
    arguments: Mapping[str, Array]
    """The inputs of the last call that was made, including the reference's state."""
    notes: tuple[str, ...]


def stateless(program: Program, *, gives_state: bool) -> Program:
    """A copy that takes the state as ordinary inputs."""
    copy = program.copy()
    main = copy.get_main_module()
    hidden = () if gives_state else {tensor.output for tensor in carried_by(main)}
    kept = {
        name: x
        for name, x in zip(main.result_names, main.results, strict=True)
        if name not in hidden
    }
    main.add_return(list(kept.values()), list(kept))
    return copy


def check_calls(
    checker: Checker,
    program: Program,
    given: Mapping[str, Any],
    compiled: Executable | None,
    against: Against | None,
    seed: int,
) -> Run:
    if against not in (None, ONNXRUNTIME):
        raise InputError(
            "saved outputs are of one call, and a state is checked over several; leave out "
            "--state, or give --against onnxruntime"
        )

    @functools.cache
    def quantized() -> Program:
        copy = program.copy()
        if report := str(quantize(copy, checker.precision, checker.target)):
            checker.progress(report)
        return copy

    def at_precision() -> Program:
        return stateless(quantized(), gives_state=False)

    functions = compiled.signature.specializations if compiled else describe_functions(program)
    steps = Steps(functions, given, seed)
    built: Executable | Evaluated = compiled or compile(
        quantized(), checker.target, cache=checker.cache, progress=checker.progress
    )
    shown, whole = stateless(program, gives_state=False), stateless(program, gives_state=True)
    if (names := built.get_output_names()) != (right := shown.get_output_names()):
        problem = f"its outputs are {', '.join(names)}, and should be {', '.join(right)}"
        return Run((Check("the file", error=problem),), {}, ())
    ours, theirs = built.new_state(steps.capacity), Evaluated(program).new_state(steps.capacity)
    assert isinstance(theirs, HostState)
    checks: list[Check] = []
    notes: list[str] = []
    for label, inputs in _calls(steps, (ours, theirs), notes):
        checker.progress(f"checking {label}")
        arguments = theirs.arguments(program, inputs)
        want = theirs.keep(
            program,
            arguments,
            checker.reference(whole, arguments)
            if against is None
            else expected_outputs(against, whole, arguments),
        )
        try:
            got = built.run(inputs, state=ours)
        except DotfuseError as error:
            checks.append(checker.failure(label, error))
            break
        checks.append(checker.compare(label, shown, arguments, got, want, at_precision))
        if ours.length != theirs.length:
            problem = f"the state holds {ours.length} positions, and should hold {theirs.length}"
            checks[-1] = replace(checks[-1], error=problem)
        if not checks[-1].passed:
            break
    return Run(tuple(checks), arguments, tuple(notes))


def _calls(
    steps: Steps, states: tuple[State, ...], notes: list[str]
) -> Iterator[tuple[str, dict[str, Array]]]:
    """A prompt, single steps, several at once, a step after a truncation, and one after a reset."""
    held = number = 0

    def labelled(step: Step, when: str = "") -> tuple[str, dict[str, Array]]:
        nonlocal held, number
        held, number = held + step.added, number + 1
        adds = f", which takes the state from {held - step.added} to {held}" if steps.past else ""
        return f"call {number}{when}{adds}", step.inputs

    yield labelled(steps.first())
    try:
        for count in _LATER_COUNTS:
            yield labelled(steps.after(held, count, number))
    except SizeError as error:
        notes.append(f"Later calls were skipped: {error}")
    if steps.past and held > 1 and states[-1]._can_be_cut:
        held //= 2
        for state in states:
            state.truncate(held)
        yield labelled(steps.after(held, 1, number), ", after a truncation")
    for state in states:
        state.reset()
    held = 0
    yield labelled(steps.after(0, 2, number), ", after a reset")
