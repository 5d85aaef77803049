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
from dotfuse.pipelines.quantization import Precision
from dotfuse.pipelines.targets import uses_tf32
from dotfuse.runtime import devices
from dotfuse.runtime.executable import Executable
from dotfuse.tools.cuts import Cut, body
from dotfuse.tools.profile import format_seconds, profile
from dotfuse.tools.report.page import Report, describe
from dotfuse.tools.sizes import describe_sizes, sizes_for
from dotfuse.tools.verification.compare import Comparison, compare_results
from dotfuse.tools.verification.tolerances import Tolerances, default_tolerances


def measure(
    title: str,
    original: Program,
    quantized: Program,
    target: Target,
    inputs: Mapping[str, Array],
    *,
    build: Callable[[Program], Executable],
    precision: Precision,
    seconds: float,
    progress: Callable[[str], None],
) -> Report:
    """For a device that is absent, the report has no times and no errors."""
    progress("lowering to MLIR")
    lowered = lower(quantized, target)
    summary = {"Target": str(target), "mlir_ops": str(len(lowered.modules))}
    if fallbacks := lowered.fallbacks:
        summary["mlir_ops with no scheduled kernel"] = str(len(fallbacks))
    report = Report(title, lowered.program, summary, lowered.modules, fallbacks)
    try:
        devices.choose(lowered.settings.devices)
    except (DeviceError, InputError):
        warnings.warn(f"{target} is not here, so the report has no times or errors", stacklevel=2)
        return report
    executable = build(quantized)
    progress("measuring")
    measured = profile(executable, inputs, seconds)
    if measured.sizes:
        summary["Measured at"] = describe_sizes(measured.sizes)
    summary["Latency, data on the device"] = format_seconds(measured.latency.median)
    summary["Host to host"] = format_seconds(measured.host_to_host.median)
    tolerances = default_tolerances(original, precision, tf32=uses_tf32(executable))
    sides = executable.run(inputs), original.eval(inputs)
    if outputs := compare_results(
        original, inputs, *sides, tolerances, precision, lambda: quantized
    ):
        summary["Relative error, worst output"] = describe(max(outputs, key=_badness))
    times = {timed.op.name: timed for timed in measured.ops}
    errors = _errors(lowered.program, inputs, build, tolerances)
    fallbacks = {op.name: op.fallback for op in executable.signature.fallbacks}
    return replace(report, times=times, errors=errors, fallbacks=fallbacks)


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
    part, parameters = cut.program, fused.get_main_module().bound_parameters
    values = dict(zip(parameters, (inputs[name] for name in sorted(inputs)), strict=True))
    inputs = cut.inputs(values, sizes_for(fused, inputs))
    sides = build(part).run(inputs), part.eval(inputs)
    results = compare_results(
        part, inputs, *sides, tolerances, Precision(), lambda: part, intermediate=True
    )
    for found, compared in zip(cut.results, results, strict=True):
        worst[found] = max(worst.get(found, compared), compared, key=_badness)
    return worst


def _badness(compared: Comparison) -> tuple[bool, float]:
    return not compared.passed, compared.relative_error
