"""Compiling, timing and checking a program for its report."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace

from dotfuse.dialects.errors import DeviceError, InputError
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.protocols import Target
from dotfuse.dialects.program import Program
from dotfuse.pipelines.compiler import lower
from dotfuse.runtime import devices
from dotfuse.runtime.executable import Executable
from dotfuse.tools.cuts import Cut, body
from dotfuse.tools.profile import format_seconds, profile
from dotfuse.tools.report.page import Report, describe
from dotfuse.tools.verification.compare import Comparison, Tolerances, compare, without_masks


def measure(
    title: str,
    original: Program,
    quantized: Program,
    target: Target,
    inputs: Mapping[str, Array],
    *,
    build: Callable[[Program], Executable],
    tolerances: Tolerances,
    seconds: float,
    progress: Callable[[str], None],
) -> Report:
    """For a device that is absent, the report has no times and no errors."""
    progress("lowering to MLIR")
    lowered = lower(quantized, target)
    summary = {"Target": str(target), "mlir_ops": str(len(lowered.modules))}
    report = Report(title, lowered.program, summary, lowered.modules)
    try:
        devices.choose(lowered.settings.devices)
    except (DeviceError, InputError):
        warnings.warn(f"{target} is not here, so the report has no times or errors", stacklevel=2)
        return report
    executable = build(quantized)
    progress("measuring")
    measured = profile(executable, inputs, seconds)
    summary["Latency, data on the device"] = format_seconds(measured.latency.median)
    summary["Host to host"] = format_seconds(measured.host_to_host.median)
    names = original.get_output_names()
    results = zip(names, executable.run(inputs), original.eval(inputs), strict=True)
    if outputs := [compare(*result, tolerances) for result in results]:
        summary["Relative error, worst output"] = describe(max(outputs, key=_badness))
    times = {timed.op.name: timed for timed in measured.ops}
    return replace(report, times=times, errors=_errors(lowered.program, inputs, build, tolerances))


def _errors(
    fused: Program,
    inputs: Mapping[str, Array],
    build: Callable[[Program], Executable],
    tolerances: Tolerances,
) -> dict[Instruction, Comparison]:
    """Makes every group's result an output. The groups are formed, so that changes none of them."""
    instructions = body(fused.get_main_module())
    cut = Cut(instructions, [found for found in instructions if found.modules])
    if not cut.results:
        return {}
    worst: dict[Instruction, Comparison] = {}
    results = zip(build(cut.program).run(inputs), cut.program.eval(inputs), strict=True)
    for found, (got, want) in zip(cut.results, results, strict=True):
        compared = compare("", *without_masks(got, want), tolerances)
        worst[found] = max(worst.get(found, compared), compared, key=_badness)
    return worst


def _badness(compared: Comparison) -> tuple[bool, float]:
    return not compared.passed, compared.relative_error
