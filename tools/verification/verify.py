"""`dotfuse.verify`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, get_args

from dotfuse.dialects.dims.binding import SizeError
from dotfuse.dialects.errors import InputError
from dotfuse.dialects.files import PathLike
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.protocols import Target
from dotfuse.dialects.ir.ties import carried_by
from dotfuse.dialects.program import Program
from dotfuse.dialects.state import keep_state
from dotfuse.pipelines.quantization import Precision, quantize
from dotfuse.pipelines.targets import get_target, uses_tf32
from dotfuse.runtime.executable import Executable, load
from dotfuse.tools.sizes import narrowed, pinned_to
from dotfuse.tools.verification.calls import Run, check_calls, stateless
from dotfuse.tools.verification.checker import Checker
from dotfuse.tools.verification.functions import Function, functions_for
from dotfuse.tools.verification.judges import Against, judge_name
from dotfuse.tools.verification.reference import first_overflow
from dotfuse.tools.verification.results import Check, Fault, Verification
from dotfuse.tools.verification.search import Search
from dotfuse.tools.verification.tolerances import Tolerances, default_tolerances
from dotfuse.tools.verification.trials import Trials

Mode = Literal["whole", "per_instruction", "reduce", "bisect"]


def verify(
    program: Program,
    target: str | Target | None = None,
    inputs: Mapping[str, Any] | None = None,
    *,
    mode: Mode = "whole",
    precision: Precision | None = None,
    compiled: Executable | PathLike | None = None,
    against: Against | None = None,
    rms_tol: float | None = None,
    rel_tol: float | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    ref_use_double: bool = False,
    seed: int = 0,
    cache: bool = True,
    progress: Callable[[str], None] = lambda phase: None,
    **options: Any,
) -> Verification:
    """Checks that a target computes what the numpy reference does, and returns the findings.

    A mismatch raises nothing. In the result, `passed` says whether every check did, `outputs` has
    the errors of each output, and `fault` says where a failure shows. Print it for a summary.

    - `target`, `cache`, `progress` and `options` are as for `compile`.
    - `inputs` maps names to arrays. Those that you leave out are generated from `seed`.
    - `mode` may be `bisect`, `reduce` or `per_instruction`. Each also checks parts of the program,
      to find the instruction at which a failure starts.
    - `precision` is a `Precision` that is applied on the target, and not on the reference. It also
      sets how much error is allowed.
    - `compiled` is an `Executable`, or the path of a `.vmfb`, to check in place of a new compile.
    - `against` takes the expected outputs from somewhere other than the reference. It is
      `"onnxruntime"`, a file of saved outputs, or a dict of them.
    - `rel_tol` and `rms_tol` limit the relative error and the root mean square error of each
      output. `atol` and `rtol` limit the error of each element to `atol + rtol * abs(expected)`.
    - `ref_use_double` runs the reference in f64.

    A program with open dimensions is compiled once, and checked at several sizes of each one that
    the given inputs do not decide. A program that keeps a state is checked over a run of calls
    instead. A search is made at the first size, or in the first call, that fails.
    """
    precision = precision if precision is not None else Precision()
    _check_request(program, mode, precision, compiled)
    if against is not None and ref_use_double:
        raise InputError("--against takes the place of the reference; leave out --ref-use-double")
    executable = compiled if isinstance(compiled, Executable | None) else load(compiled)
    if executable is not None:
        target = get_target("ref")
    elif target is None or isinstance(target, str):
        target = get_target(target, **options)
    elif options:
        raise InputError(f"give {', '.join(options)} to get_target when you make the target")
    defaults = default_tolerances(program, precision, tf32=uses_tf32(executable or target))
    tolerances = _tolerances(defaults, rms=rms_tol, relative=rel_tol, atol=atol, rtol=rtol)
    checker = Checker(target, tolerances, precision, ref_use_double, cache, progress)
    program = _with_ties_of(executable, program)
    if carried_by(program.get_main_module()):
        run = check_calls(checker, program, inputs or {}, executable, against, seed)
        result = _explained(checker, program, run, executable, mode)
    else:
        trials = Trials(program, inputs or {}, against, seed, progress)
        if executable is None:
            result = _verify(checker, program, trials, mode)
        else:
            result = _verify_compiled(checker, program, trials, executable)
        if program.dims:
            notes = (*trials.notes, *result.notes)
            result = replace(result, sizes=tuple(trials.checks), notes=notes)
    return result if against is None else replace(result, against=judge_name(against))


def _with_ties_of(executable: Executable | None, program: Program) -> Program:
    """A file says which tensors it carries."""
    if executable is None:
        return program
    if carried := executable.signature.specializations[0].state:
        keep_state(program := program.copy(), {x.output: x.name for x in carried})
    elif carried_by(program.get_main_module()):
        raise InputError(
            f"{executable!r} keeps no state; compile it with --state, or leave that out"
        )
    return program


def _explained(
    checker: Checker, program: Program, run: Run, executable: Executable | None, mode: Mode
) -> Verification:
    """A search repeats the call that failed with no state, on the tensors of the reference's."""
    target = checker.target.name if executable is None else executable.signature.target
    telling = run.checks[0] if run.checks[-1].passed else run.checks[-1]
    result = Verification(target, checker.tolerances, (telling,), None, run.notes, calls=run.checks)
    if executable is not None or (telling.passed and mode in ("whole", "bisect")):
        return result
    if mode == "whole":
        advice = "To find where it starts, use --bisect (in Python, mode='bisect')."
        return replace(result, notes=(*run.notes, advice))
    plain = stateless(program, gives_state=True)
    alone = _verify(checker, plain, Trials(plain, run.arguments, None, 0, checker.progress), mode)
    notes = alone.notes
    if alone.passed and not telling.passed:
        notes += (
            "That call passes alone, on the reference's state. So an earlier call stored something "
            "wrong, errors add up over the calls, or the fault is in how the state is kept.",
        )
    checks = (telling, *alone.checks[1:])
    return replace(result, checks=checks, fault=alone.fault, notes=(*run.notes, *notes))


def _verify(checker: Checker, original: Program, trials: Trials, mode: Mode) -> Verification:
    program = narrowed(original)
    twins = dict(zip(program.get_main_module(), original.get_main_module(), strict=True))
    for position, instruction in enumerate(twins):  # So that it can be found after the passes.
        instruction.origin = instruction.origin or (f"@{position}",)
    first, quantized = trials.first_inputs(program, {}), program.copy()
    if report := str(quantize(quantized, checker.precision, checker.target)):
        checker.progress(report)
    build = functools.cache(
        partial(checker.build, quantized, cache=checker.cache, progress=checker.progress)
    )
    judge = partial(checker.whole, program, build, lambda: quantized)
    trials.check(first, judge, catch=mode != "whole")
    if program.dims and not trials.telling.wholes[0].error:
        built = build()
        functions = functions_for(built, program) if isinstance(built, Executable) else []
        served, grids = (functions[0].program, functions[0].grids) if functions else (program, [])
        trials.check_other_sizes(served, first, grids, judge)
    inputs, wholes = trials.telling.inputs, trials.telling.wholes

    # Parts are compared with the reference, so they can explain only a difference from that.
    search, fails = Search(checker, program, inputs), wholes[-1].differs
    ways = {
        "per_instruction": search.per_instruction,
        "reduce": search.reduce,
        "bisect": search.bisect,
    }
    fault = None
    if mode != "whole" and (finding := ways[mode](fails)):
        culprit, reproducer = finding
        fault = Fault(twins[culprit], checker.holders(quantized, culprit.origin), reproducer)
    elif mode == "whole":
        if wrong := _first_wrong_result(program, wholes[0]):
            fault = Fault(twins[wrong], checker.holders(quantized, wrong.origin))
        if fails:
            search.notes.append("To find where it starts, use --bisect (in Python, mode='bisect').")
    notes = (*_overflow(quantized, inputs, wholes[0]), *_blame(wholes), *search.notes)
    checks = (wholes[0], *search.checks)
    return Verification(checker.target.name, checker.tolerances, checks, fault, notes)


def _verify_compiled(
    checker: Checker, program: Program, trials: Trials, executable: Executable
) -> Verification:
    calls = _first_calls(functions_for(executable, program), trials)
    samples = checker.precision.calibration

    @functools.cache  # The calibration samples may be an iterator.
    def quantized() -> Program:
        return checker.quantized(program, [calls[0][1]] if samples is None else samples)

    for function, first in calls:
        judge = partial(checker.file, function, quantized)
        trials.check(first, judge, catch=False)
        if function.program.dims and not trials.checks[-1].error:
            trials.check_other_sizes(function.program, first, function.grids, judge)
    inputs, wholes, fault = trials.telling.inputs, trials.telling.wholes, None
    if wrong := _first_wrong_result(program, wholes[0]):
        groups = executable._entries.select(inputs).specialization.mlir_ops
        fault = Fault(wrong, tuple(op.name for op in groups if set(op.origin) & set(wrong.origin)))
    target = executable.signature.target
    return Verification(target, checker.tolerances, (wholes[0],), fault, _blame(wholes))


def _first_calls(
    functions: Sequence[Function], trials: Trials
) -> list[tuple[Function, dict[str, Array]]]:
    """The functions that take the given inputs, each with a whole set of inputs."""
    calls, refusals = [], []
    for function in functions:
        try:
            calls.append((function, trials.first_inputs(function.program, function.typical)))
        except SizeError as error:
            refusals.append(error)
    if not calls:
        raise refusals[0]
    return calls


def _blame(wholes: Sequence[Check]) -> tuple[str, ...]:
    """Whose fault a difference from outside outputs is, by the check against the reference."""
    if len(wholes) == 1:
        return ()
    if wholes[1].differs:
        return (
            "It differs from the reference too, so suspect the compiled code or its precision.",
        )
    return (
        "It agrees with the reference. So the model was imported wrongly, or the expected outputs "
        "are wrong or are for other inputs.",
    )


def _first_wrong_result(program: Program, whole: Check) -> Instruction | None:
    results = program.get_main_module().results
    wrong = (i for i, output in enumerate(whole.outputs) if output.differs)
    return next((results[min(i, len(results) - 1)] for i in wrong), None)  # A tuple gives several.


def _overflow(quantized: Program, inputs: Mapping[str, Any], whole: Check) -> list[str]:
    suspicious = not whole.passed or any(output.warnings for output in whole.outputs)
    has_f16 = any(found.shape.dtype is DType.F16 for found in quantized.get_main_module())
    if suspicious and has_f16 and (where := first_overflow(pinned_to(quantized, inputs), inputs)):
        return [f"{where}. Keep it in f32 with --keep-float, or set --max-error."]
    return []


def _check_request(program: Program, mode: str, precision: Precision, compiled: object) -> None:
    if not isinstance(program, Program) or program.is_compiled():
        raise InputError("verify takes a Program that is not compiled; parse_onnx reads one")
    if mode not in get_args(Mode):
        raise InputError(f"unknown mode {mode!r}; use one of {', '.join(get_args(Mode))}")
    if mode != "whole" and compiled is not None:
        raise InputError(
            "a compiled file can only be checked whole; leave out --compiled to search"
        )
    if mode != "whole" and precision.max_error is not None:
        raise InputError(
            "--max-error chooses precisions for the whole program, so its parts cannot be checked "
            "alone; save the result with `dotfuse read -o FILE.dfp`, and verify that"
        )


def _tolerances(defaults: Tolerances, **given: float | None) -> Tolerances:
    chosen: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if not all(value >= 0 for value in chosen.values()):
        raise InputError("a tolerance must be a number that is not negative")
    return replace(defaults, **chosen, elementwise=bool({"atol", "rtol"} & chosen.keys()))
