"""Running one program on a target and on the reference."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from dotfuse.dialects.errors import DeviceError, DotfuseError, InputError
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.protocols import Target
from dotfuse.dialects.program import Program, parse_text
from dotfuse.pipelines.compiler import compile
from dotfuse.pipelines.lowered import mlir_ops
from dotfuse.pipelines.passes import PASSES
from dotfuse.pipelines.quantization import Precision, quantize
from dotfuse.pipelines.quantization.layers import mark_matches
from dotfuse.pipelines.targets import DeviceTarget
from dotfuse.tools.verification.compare import Tolerances, compare, without_masks
from dotfuse.tools.verification.results import Check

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
        self, program: Program, quantized: Program, inputs: Mapping[str, Any], *, catch: bool
    ) -> Check:
        """With `catch`, an error in compiling or running is a failed check."""
        want = self.reference(program, inputs)
        try:
            got = self._run(quantized, inputs, cache=self.cache, progress=self.progress)
        except Exception as error:  # A user's pass may raise anything.
            if not catch:
                raise
            return self._failure(WHOLE, error)
        return self.compare(WHOLE, program.get_output_names(), got, want)

    def part(
        self, label: str, program: Program, inputs: Mapping[str, Any], names: Sequence[str]
    ) -> Check:
        """A part is quantized by itself, and calibrated on the values that it is checked with."""
        self.progress(f"checking {label}")
        want = self.reference(program, inputs)
        try:
            quantized, kept = program.copy(), matching_patterns(program, self.precision.keep_float)
            precision = replace(self.precision, calibration=[inputs], keep_float=kept)
            quantize(quantized, precision, self.target)
            got = self._run(quantized, inputs, cache=False)
        except Exception as error:
            return self._failure(label, error)
        if len(got) == len(want):
            narrowed = self.precision.fp16 or self.precision.bf16
            pairs = [without_masks(a, b, narrowed=narrowed) for a, b in zip(got, want, strict=True)]
            got, want = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        return self.compare(label, names, got, want)

    def reference(self, program: Program, inputs: Mapping[str, Any]) -> list[Array]:
        if not self.ref_use_double:
            return program.eval(inputs)
        wide = program.copy()
        wide.apply([PASSES["fp_to_double"]()])
        return wide.eval(inputs)

    def compare(
        self, label: str, names: Sequence[str], got: Sequence[Array], want: Sequence[Array]
    ) -> Check:
        if len(got) != len(want):
            return Check(label, error=f"it gives {len(got)} output(s), and should give {len(want)}")
        triples = zip(names, got, want, strict=True)
        return Check(label, tuple(compare(*triple, self.tolerances) for triple in triples))

    def holders(self, quantized: Program, nodes: Sequence[str]) -> tuple[str, ...]:
        """The `mlir_op`s that these nodes are in when the whole program is compiled."""
        target, fused = self.target, quantized.copy()
        with suppress(Exception):  # That failure has been reported as a check.
            fused.apply(target.graph_passes if isinstance(target, DeviceTarget) else target.passes)
        return tuple(op.modules[0].name for op in mlir_ops(fused) if set(nodes) & set(op.origin))

    def _run(self, program: Program, inputs: Mapping[str, Any], **options: Any) -> list[Array]:
        if isinstance(self.target, DeviceTarget):
            return compile(program, self.target, **options).run(inputs)
        compiled = program.copy()
        compiled.compile(self.target)
        return compiled.eval(inputs)

    def _failure(self, label: str, error: Exception) -> Check:
        if isinstance(error, DeviceError):  # If nothing runs, this program is not at fault.
            self._run(parse_text("x = @param:x -> i32[1]\ny = add(x, x)"), {"x": [1]})
        return Check(label, error=str(error) if isinstance(error, DotfuseError) else repr(error))


def matching_patterns(part: Program, keep_float: Sequence[str]) -> list[str]:
    """Quantization refuses a pattern that matches nothing, as most do in a part of a program."""
    matching = []
    for pattern in keep_float:
        with suppress(InputError):
            mark_matches(part.copy(), [pattern])
            matching.append(pattern)
    return matching
