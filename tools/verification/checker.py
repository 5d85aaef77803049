"""Running one program on a target and on the reference."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dotfuse.dialects.errors import DeviceError, DotfuseError, InputError
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.protocols import Target
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.program import Program, parse_text
from dotfuse.pipelines.compiler import compile
from dotfuse.pipelines.lowered import mlir_ops
from dotfuse.pipelines.passes import PASSES
from dotfuse.pipelines.quantization import Precision, quantize
from dotfuse.pipelines.quantization.layers import mark_matches
from dotfuse.pipelines.targets import DeviceTarget
from dotfuse.runtime.executable import Executable
from dotfuse.runtime.signature import Specialization
from dotfuse.tools.verification.compare import compare_results
from dotfuse.tools.verification.results import Check
from dotfuse.tools.verification.tolerances import Tolerances

WHOLE = "the whole program"


@dataclass(frozen=True)
class Checker:
    target: Target
    tolerances: Tolerances
    precision: Precision
    ref_use_double: bool
    cache: bool
    progress: Callable[[str], None]

    def whole(
        self,
        program: Program,
        quantized: Program,
        inputs: Mapping[str, Any],
        expected: Sequence[Array] | None,
        *,
        catch: bool,
    ) -> list[Check]:
        """As `judge`. With `catch`, an error in compiling or running is a failed check."""
        want = self.reference(program, inputs) if expected is None else expected
        try:
            names, got = self._run(quantized, inputs, cache=self.cache, progress=self.progress)
        except Exception as error:  # A user's pass may raise anything.
            if not catch:
                raise
            return [self._failure(WHOLE, error)]
        right = program.get_output_names()
        if names != right and sorted(names) == sorted(right):
            return [Check(WHOLE, error=_mismatch("outputs", names, right))]
        return self.judge(program, inputs, got, want, lambda: quantized, outside=want is expected)

    def file(
        self,
        program: Program,
        executable: Executable,
        inputs: Mapping[str, Any],
        expected: Sequence[Array] | None,
    ) -> list[Check]:
        """As `judge`, for a compiled file. Its callers use both names and positions."""
        entry = matching_entry(executable, program)
        shapes = {name: shape.standard() for name, shape in program.get_parameter_shapes().items()}
        taken = (
            [f"{name} {shape}" for name, shape in x.items()] for x in (entry.input_shapes, shapes)
        )
        given = [output.name for output in entry.outputs], program.get_output_names()
        for kind, (found, right) in (("inputs", taken), ("outputs", given)):
            if found != right:
                return [Check(WHOLE, error=_mismatch(kind, found, right))]

        @functools.cache  # The calibration samples may be an iterator.
        def quantized() -> Program:
            samples = self.precision.calibration
            return self._quantize(program, [inputs] if samples is None else samples)

        want = self.reference(program, inputs) if expected is None else expected
        got = executable.run(inputs)
        return self.judge(program, inputs, got, want, quantized, outside=want is expected)

    def judge(
        self,
        program: Program,
        inputs: Mapping[str, Any],
        got: Sequence[Array],
        want: Sequence[Array],
        quantized: Callable[[], Program],
        *,
        outside: bool,
    ) -> list[Check]:
        """The check against `want`. If that is from `outside` and the target differs from it, the
        check against the reference follows, which tells whose fault it is."""
        checks = [self._compare(WHOLE, program, inputs, got, want, quantized)]
        if outside and checks[0].differs:
            own = self.reference(program, inputs)
            checks.append(self._compare(WHOLE, program, inputs, got, own, quantized))
        return checks

    def part(
        self, label: str, program: Program, inputs: Mapping[str, Any], names: Sequence[str]
    ) -> Check:
        """A part is quantized by itself, and calibrated on the values that it is checked with."""
        self.progress(f"checking {label}")
        want = self.reference(program, inputs)
        try:
            quantized = self._quantize(program, [inputs])
            _, got = self._run(quantized, inputs, cache=False)
        except Exception as error:
            return self._failure(label, error)
        if len(got) == len(want) and (self.precision.fp16 or self.precision.bf16):
            got = list(map(_with_wide_masks, got, want))
        check = self._compare(label, program, inputs, got, want, lambda: quantized)
        named = zip(check.outputs, names, strict=False)
        return replace(check, outputs=tuple(replace(output, name=name) for output, name in named))

    def reference(self, program: Program, inputs: Mapping[str, Any]) -> list[Array]:
        if not self.ref_use_double:
            return program.eval(inputs)
        wide = program.copy()
        wide.apply([PASSES["fp_to_double"]()])
        return wide.eval(inputs)

    def holders(self, quantized: Program, nodes: Sequence[str]) -> tuple[str, ...]:
        """The `mlir_op`s that these nodes are in when the whole program is compiled."""
        target, fused = self.target, quantized.copy()
        with suppress(Exception):  # That failure has been reported as a check.
            fused.apply(target.graph_passes if isinstance(target, DeviceTarget) else target.passes)
        return tuple(op.modules[0].name for op in mlir_ops(fused) if set(nodes) & set(op.origin))

    def _compare(
        self,
        label: str,
        program: Program,
        inputs: Mapping[str, Any],
        got: Sequence[Array],
        want: Sequence[Array],
        quantized: Callable[[], Program],
    ) -> Check:
        if len(got) != len(want):
            return Check(label, error=f"it gives {len(got)} output(s), and should give {len(want)}")
        limits = self.tolerances, self.precision, quantized
        outputs = compare_results(program, inputs, got, want, *limits, intermediate=label != WHOLE)
        return Check(label, tuple(outputs))

    def _quantize(self, program: Program, samples: Iterable[Mapping[str, Any]]) -> Program:
        copy, kept = program.copy(), matching_patterns(program, self.precision.keep_float)
        precision = replace(self.precision, calibration=samples, keep_float=kept)
        quantize(copy, precision, self.target)
        return copy

    def _run(
        self, program: Program, inputs: Mapping[str, Any], **options: Any
    ) -> tuple[list[str], list[Array]]:
        """The names of the outputs on the target, and their values."""
        if isinstance(self.target, DeviceTarget):
            executable = compile(program, self.target, **options)
            return executable.get_output_names(), executable.run(inputs)
        compiled = program.copy()
        compiled.compile(self.target)
        return compiled.get_output_names(), compiled.eval(inputs)

    def _failure(self, label: str, error: Exception) -> Check:
        if isinstance(error, DeviceError):  # If nothing runs, this program is not at fault.
            self._run(parse_text("x = @param:x -> i32[1]\ny = add(x, x)"), {"x": [1]})
        return Check(label, error=str(error) if isinstance(error, DotfuseError) else repr(error))


def _mismatch(kind: str, found: Sequence[str], right: Sequence[str]) -> str:
    return f"its {kind} are {', '.join(found)}, and should be {', '.join(right)}"


def _with_wide_masks(got: Array, want: Array) -> Array:
    """Undoes the clamping of a mask's huge negative numbers to a 16-bit type."""
    if Shape.of(got) != Shape.of(want) or not DType.of(want.dtype).is_float:
        return got
    clamped = (want.astype(np.float64) <= -1e8) & (got.astype(np.float64) <= -1e4)
    return np.where(clamped, want, got)


def matching_entry(executable: Executable, program: Program) -> Specialization:
    """The file's function for the lengths of the program's inputs."""
    shapes, entries = program.get_parameter_shapes(), executable.signature.specializations
    lens = {name: shape.lens for name, shape in shapes.items()}
    for entry in entries:
        if {tensor.name: tensor.shape.lens for tensor in entry.inputs} == lens:
            return entry
    for entry in entries:  # Its inputs may carry each other's names.
        if entry.input_shapes.keys() == lens.keys() and [
            tensor.shape.lens for tensor in entry.inputs
        ] == list(lens.values()):
            return entry
    taken = ", ".join(f"{name} {shape}" for name, shape in shapes.items()) or "nothing"
    raise InputError(
        f"{executable!r} was not compiled from this model, which takes {taken}; "
        "give the model and the sizes that it was compiled from"
    )


def matching_patterns(part: Program, keep_float: Sequence[str]) -> list[str]:
    """Quantization refuses a pattern that matches nothing, as most do in a part of a program."""
    matching = []
    for pattern in keep_float:
        with suppress(InputError):
            mark_matches(part.copy(), [pattern])
            matching.append(pattern)
    return matching
