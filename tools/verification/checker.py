"""Running one program on a target and on the reference."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dotfuse.dialects.errors import DeviceError, DotfuseError, InputError
from dotfuse.dialects.ir.arguments import sizes_of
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
from dotfuse.tools.verification.compare import compare_results
from dotfuse.tools.verification.functions import Function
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

    def build(self, program: Program, **options: Any) -> Executable | Program:
        if isinstance(self.target, DeviceTarget):
            return compile(program, self.target, **options)
        compiled = program.copy()
        compiled.compile(self.target)
        return compiled

    def whole(
        self,
        program: Program,
        build: Callable[[], Executable | Program],
        quantized: Callable[[], Program],
        inputs: Mapping[str, Any],
        expected: Sequence[Array] | None,
        catch: bool,
    ) -> list[Check]:
        """Builds and runs the whole program, and gives the checks that `judge` makes of it.

        With `catch`, an error in compiling or running becomes a failed check.
        """
        want = self.reference(program, inputs) if expected is None else expected
        try:
            got = _run(built := build(), inputs)
        except Exception as error:  # A user's pass may raise anything.
            if not catch:
                raise
            return [self.failure(WHOLE, error)]
        names, right = built.get_output_names(), program.get_output_names()
        if names != right and sorted(names) == sorted(right):
            return [Check(WHOLE, error=_mismatch("outputs", names, right))]
        return self.judge(program, inputs, got, want, quantized, outside=want is expected)

    def file(
        self,
        function: Function,
        quantized: Callable[[], Program],
        inputs: Mapping[str, Any],
        expected: Sequence[Array] | None,
        catch: bool,
    ) -> list[Check]:
        """Does what `whole` does for a compiled file, after checking its inputs and outputs.

        Both their names and their order must match, since the file's callers may use either.
        """
        entry, program = function.entry, function.program
        sizes = sizes_of(entry.input_shapes, inputs).by_name if entry.dims else {}
        taken = (
            [f"{x.name} {x.shape.with_dims(sizes)}" for x in entry.inputs],
            [f"{name} {Shape.of(array)}" for name, array in inputs.items()],
        )
        given = [output.name for output in entry.outputs], program.get_output_names()
        for kind, (found, right) in (("inputs", taken), ("outputs", given)):
            if found != right:
                return [Check(WHOLE, error=_mismatch(kind, found, right))]
        return self.whole(program, lambda: function.executable, quantized, inputs, expected, catch)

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
        checks = [self.compare(WHOLE, program, inputs, got, want, quantized)]
        if outside and checks[0].differs:
            own = self.reference(program, inputs)
            checks.append(self.compare(WHOLE, program, inputs, got, own, quantized))
        return checks

    def part(
        self, label: str, program: Program, inputs: Mapping[str, Any], names: Sequence[str]
    ) -> Check:
        """A part is quantized by itself, and calibrated on the values that it is checked with."""
        self.progress(f"checking {label}")
        want = self.reference(program, inputs)
        try:
            quantized = self.quantized(program, [inputs])
            got = _run(self.build(quantized, cache=False), inputs)
        except Exception as error:
            return self.failure(label, error)
        if len(got) == len(want) and (self.precision.fp16 or self.precision.bf16):
            got = list(map(_with_wide_masks, got, want))
        check = self.compare(label, program, inputs, got, want, lambda: quantized)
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

    def compare(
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

    def quantized(self, program: Program, samples: Iterable[Mapping[str, Any]]) -> Program:
        copy, kept = program.copy(), matching_patterns(program, self.precision.keep_float)
        # 4-bit weights are fitted to any samples, so a compile that had none is given none.
        needs_none = self.precision.int4_weights and self.precision.calibration is None
        precision = replace(
            self.precision, calibration=None if needs_none else samples, keep_float=kept
        )
        quantize(copy, precision, self.target)
        return copy

    def failure(self, label: str, error: Exception) -> Check:
        if isinstance(error, DeviceError):  # If nothing runs, this program is not at fault.
            _run(self.build(parse_text("x = @param:x -> i32[1]\ny = add(x, x)")), {"x": [1]})
        return Check(label, error=str(error) if isinstance(error, DotfuseError) else repr(error))


def _run(built: Executable | Program, inputs: Mapping[str, Any]) -> list[Array]:
    return built.eval(inputs) if isinstance(built, Program) else built.run(inputs)


def _mismatch(kind: str, found: Sequence[str], right: Sequence[str]) -> str:
    return f"its {kind} are {', '.join(found)}, and should be {', '.join(right)}"


def _with_wide_masks(got: Array, want: Array) -> Array:
    """Undoes the clamping of a mask's huge negative numbers to a 16-bit type."""
    if Shape.of(got) != Shape.of(want) or not DType.of(want.dtype).is_float:
        return got
    clamped = (want.astype(np.float64) <= -1e8) & (got.astype(np.float64) <= -1e4)
    return np.where(clamped, want, got)


def matching_patterns(part: Program, keep_float: Sequence[str]) -> list[str]:
    """Quantization refuses a pattern that matches nothing, as most do in a part of a program."""
    matching = []
    for pattern in keep_float:
        with suppress(InputError):
            mark_matches(part.copy(), [pattern])
            matching.append(pattern)
    return matching
