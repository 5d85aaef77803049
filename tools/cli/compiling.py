"""What the flags for the target and the precision ask for."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from dotfuse.dialects.errors import DeviceError, InputError
from dotfuse.dialects.ir.arguments import bind_arguments
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.program import Program
from dotfuse.tools.arrays import TENSOR_SUFFIXES, fit_inputs, read_arrays
from dotfuse.tools.cli.console import Console

if TYPE_CHECKING:  # Running a .vmfb must not need the compiler.
    from dotfuse.pipelines.quantization import Precision
    from dotfuse.pipelines.targets import DeviceTarget, ReferenceTarget
    from dotfuse.runtime.executable import Executable

TARGET_FLAGS = ("arch", "portable", "tf32", "plain_f32", "tuning")
PRECISION_FLAGS = ("fp16", "bf16", "int8", "fp8", "int4_weights")
PRECISION_OPTIONS = ("calibration", "percentile", "block_size", "keep_float", "max_error")


class Compiling:
    def __init__(self, options: Namespace, console: Console) -> None:
        self.options, self.console = options, console

    def quantized(self, program: Program) -> Program:
        """A copy at the precision that the flags ask for."""
        from dotfuse.pipelines.quantization import quantize

        copy, precision = program.copy(), self.precision(program)
        if precision:
            self.console.phase("quantizing")
            target = self.target if precision.fp8 else None
            if report := str(quantize(copy, precision, target)):
                self.console.note(report)
        return copy

    def precision(self, program: Program) -> Precision:
        from dotfuse.pipelines.quantization import Precision

        options, files = self.options, sample_files(self.options.calibration)
        flags = {name: getattr(options, name) for name in PRECISION_FLAGS}
        if not any(flags.values()):
            self._refuse(PRECISION_OPTIONS, "needs --fp16, --bf16, --int8, --fp8 or --int4-weights")
        if options.block_size is not None:
            flags["block_size"] = options.block_size
        return Precision(
            **flags,
            calibration=_Samples(files, program.get_parameter_shapes()) if files else None,
            percentile=options.percentile,
            keep_float=options.keep_float,
            max_error=options.max_error,
        )

    @cached_property
    def target(self) -> DeviceTarget | ReferenceTarget:
        from dotfuse.pipelines.targets import get_target, known_devices

        options, name = self.options, self.options.target
        if options.gpu and not options.arch:
            name = next((device.api for device in known_devices() if device.api != "cpu"), None)
            if name is None:
                raise DeviceError(
                    "no GPU was found; `dotfuse devices` says why, and --cpu needs none"
                )
        limit = {} if options.time_limit is None else {"time_limit": options.time_limit}
        given = {flag: getattr(options, flag) for flag in TARGET_FLAGS}
        target = get_target(name, **given, **limit)
        self.console.note(f"target: {target}")
        return target

    def compile(self, programs: Sequence[Program], dump: Path | None = None) -> Executable:
        from dotfuse.pipelines.compiler import compile

        cache, progress = not self.options.no_cache, self.console.phase
        return compile(programs, self.target, dump=dump, cache=cache, progress=progress)

    def compile_quantized(self, program: Program) -> Executable:
        """A hit in the cache spares the quantization too, unless that depends on samples."""
        from dotfuse.pipelines.targets import DeviceTarget, Preparation

        precision, target = self.precision(program), self.target
        is_sampled = precision.int8 or precision.fp8 or precision.max_error or precision.calibration
        if is_sampled or not isinstance(target, DeviceTarget):
            return self.compile([self.quantized(program)])
        return target.compile(
            [program],
            cache=not self.options.no_cache,
            progress=self.console.phase,
            preparation=Preparation(self.quantized, repr(precision)) if precision else None,
        )

    def _refuse(self, flags: Sequence[str], reason: str) -> None:
        for flag in flags:
            if getattr(self.options, flag):
                raise InputError(f"--{flag.replace('_', '-')} {reason}")


@dataclass(frozen=True)
class _Samples:
    """Reads one file at a time, and can be read again."""

    files: Sequence[Path]
    shapes: Mapping[str, Shape]

    def __iter__(self) -> Iterator[dict[str, Array]]:
        for file in self.files:
            arrays = read_arrays(file)
            try:
                yield bind_arguments(self.shapes, fit_inputs(arrays, self.shapes))
            except InputError as error:
                raise InputError(f"{file}: {error}") from error


def sample_files(paths: Sequence[Path]) -> list[Path]:
    files: list[Path] = []
    for path in paths:
        inside = sorted(p for p in path.glob("[!.]*") if p.suffix.lower() in TENSOR_SUFFIXES)
        if path.is_dir() and not inside:
            raise InputError(f"the folder {path} holds no {', '.join(TENSOR_SUFFIXES)} file")
        files += inside or [path]
    return files
