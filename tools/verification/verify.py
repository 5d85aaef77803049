"""`dotfuse.verify`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal, get_args

from dotfuse.dialects.errors import InputError
from dotfuse.dialects.files import PathLike
from dotfuse.dialects.generate import generate_inputs
from dotfuse.dialects.ir.arguments import bind_arguments
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.protocols import Target
from dotfuse.dialects.program import Program
from dotfuse.pipelines.quantization import Precision, quantize
from dotfuse.pipelines.targets import get_target
from dotfuse.runtime.executable import Executable, load
from dotfuse.tools.verification.checker import WHOLE, Checker
from dotfuse.tools.verification.compare import Tolerances, default_tolerances
from dotfuse.tools.verification.reference import first_overflow
from dotfuse.tools.verification.results import Check, Fault, Verification
from dotfuse.tools.verification.search import Search

Mode = Literal["whole", "per_instruction", "reduce", "bisect"]


def verify(
    program: Program,
    target: str | Target | None = None,
    inputs: Mapping[str, Any] | None = None,
    *,
    mode: Mode = "whole",
    precision: Precision | None = None,
    compiled: Executable | PathLike | None = None,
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
    """Compares the program on the reference with a copy, at this precision, on a target.

    Inputs that are not given are generated from `seed`. Every mode checks the whole program; the
    other three also check parts of it, to find where a failure starts. `compiled` is checked in
    place of a new compile. `options` are those of `get_target`.
    """
    precision = precision if precision is not None else Precision()
    _check_request(program, mode, precision, compiled)
    arguments = bind_arguments(
        program.get_parameter_shapes(), generate_inputs(program, inputs, seed)
    )
    tolerances = _tolerances(
        program, precision, rms=rms_tol, relative=rel_tol, atol=atol, rtol=rtol
    )
    if compiled is not None:
        executable = compiled if isinstance(compiled, Executable) else load(compiled)
        checker = Checker(get_target("ref"), tolerances, precision, ref_use_double, cache, progress)
        return _verify_compiled(checker, program, arguments, executable)
    if target is None or isinstance(target, str):
        target = get_target(target, **options)
    elif options:
        raise InputError(f"give {', '.join(options)} to get_target when you make the target")
    checker = Checker(target, tolerances, precision, ref_use_double, cache, progress)
    return _verify(checker, program, arguments, mode)


def _verify(
    checker: Checker, original: Program, inputs: Mapping[str, Any], mode: Mode
) -> Verification:
    program = original.copy()
    twins = dict(zip(program.get_main_module(), original.get_main_module(), strict=True))
    for position, instruction in enumerate(twins):  # So that it can be found after the passes.
        instruction.origin = instruction.origin or (f"@{position}",)
    quantized = program.copy()
    if report := str(quantize(quantized, checker.precision, checker.target)):
        checker.progress(report)
    whole = checker.whole(program, quantized, inputs, catch=mode != "whole")

    search, fails = Search(checker, program, inputs), not whole.passed
    ways = {
        "per_instruction": search.per_instruction,
        "reduce": search.reduce,
        "bisect": search.bisect,
    }
    fault = None
    if mode != "whole" and (finding := ways[mode](fails)):
        culprit, reproducer = finding
        fault = Fault(twins[culprit], checker.holders(quantized, culprit.origin), reproducer)
    elif fails and mode == "whole":
        if wrong := _first_wrong_result(program, whole):
            fault = Fault(twins[wrong], checker.holders(quantized, wrong.origin))
        search.notes.append("To find where it starts, use --bisect (in Python, mode='bisect').")
    overflow = _overflow(quantized, inputs, whole)
    checks, notes = (whole, *search.checks), (*overflow, *search.notes)
    return Verification(checker.target.name, checker.tolerances, checks, fault, notes)


def _verify_compiled(
    checker: Checker, program: Program, inputs: Mapping[str, Any], executable: Executable
) -> Verification:
    if executable.get_parameter_shapes().keys() != inputs.keys():
        raise InputError(f"{executable!r} was not compiled from this model: its inputs differ")
    want, got = checker.reference(program, inputs), executable.run(inputs)
    whole, fault = checker.compare(WHOLE, program.get_output_names(), got, want), None
    if wrong := _first_wrong_result(program, whole):
        groups = executable.signature.specializations[0].mlir_ops
        fault = Fault(wrong, tuple(op.name for op in groups if set(op.origin) & set(wrong.origin)))
    return Verification(executable.signature.target, checker.tolerances, (whole,), fault)


def _first_wrong_result(program: Program, whole: Check) -> Instruction | None:
    results = program.get_main_module().results
    wrong = (i for i, output in enumerate(whole.outputs) if not output.passed)
    return next((results[min(i, len(results) - 1)] for i in wrong), None)  # A tuple gives several.


def _overflow(quantized: Program, inputs: Mapping[str, Any], whole: Check) -> list[str]:
    suspicious = not whole.passed or any(output.warnings for output in whole.outputs)
    has_f16 = any(found.shape.dtype is DType.F16 for found in quantized.get_main_module())
    if suspicious and has_f16 and (description := first_overflow(quantized, inputs)):
        return [f"{description}. Keep it in f32 with --keep-float, or set --max-error."]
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


def _tolerances(program: Program, precision: Precision, **given: float | None) -> Tolerances:
    defaults = default_tolerances(program, precision)
    chosen = {name: value for name, value in given.items() if value is not None}
    if not all(value >= 0 for value in chosen.values()):
        raise InputError("a tolerance must be a number that is not negative")
    return replace(defaults, **chosen, elementwise=bool({"atol", "rtol"} & chosen.keys()))
